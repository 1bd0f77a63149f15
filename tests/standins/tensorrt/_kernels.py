"""TensorRT-RTX compiles kernels on the GPU. Here each is only a name, which a cache can hold."""

import json

from ._callbacks import ILogger, Refusal
from ._enums import DynamicShapesKernelSpecializationStrategy as Strategy
from ._journal import misbehaves, recorded
from ._machine import VERSION, Gpu, has_context
from ._values import IHostMemory, expect


class IRuntimeCache:
    __slots__ = ("_gpu", "_kernels", "_logger")

    def __init__(self, logger: ILogger, gpu: Gpu) -> None:
        self._logger, self._gpu, self._kernels = logger, gpu, set()

    def serialize(self) -> IHostMemory | None:
        if not has_context():
            text = "[Runtime Cache]: Failed to capture device fingerprint for serialization."
            return self._logger._say(ILogger.ERROR, text)
        return IHostMemory(json.dumps([self._fingerprint(), sorted(self._kernels)]).encode())

    def deserialize(self, blob) -> bool:
        try:
            fingerprint, kernels = json.loads(bytes(blob))
        except ValueError:
            fingerprint = None
        if fingerprint != self._fingerprint() or not has_context():
            text = "[Runtime Cache]: Fingerprint check failed; rejecting cache."
            self._logger._say(ILogger.ERROR, text)
            return False
        self._kernels |= set(kernels)
        return True

    def _fingerprint(self) -> list:
        return [list(VERSION), self._gpu.name, self._gpu.driver.partition(".")[0]]


class IRuntimeConfig:
    __slots__ = ("_cache", "_gpu", "_logger", "dynamic_shapes_kernel_specialization_strategy")

    def __init__(self, logger: ILogger, gpu: Gpu) -> None:
        self._logger, self._gpu, self._cache = logger, gpu, IRuntimeCache(logger, gpu)
        self.dynamic_shapes_kernel_specialization_strategy = Strategy.LAZY

    def create_runtime_cache(self) -> IRuntimeCache:
        return IRuntimeCache(self._logger, self._gpu)

    def set_runtime_cache(self, cache: IRuntimeCache) -> bool:
        self._cache = expect(cache, IRuntimeCache)
        return True

    def _compile(self, model: str, shapes: dict | None = None) -> None:
        """The general kernels, or those for these shapes."""
        if (name := json.dumps([model, shapes])) not in self._cache._kernels:
            with recorded(
                "compile", self._gpu, model=model, shapes=shapes and dict(shapes)
            ) as call:
                if misbehaves("fail_compilation"):
                    raise Refusal(1, "Myelin (JIT compilation failed)")
                self._cache._kernels.add(name)
                call["ok"] = True

    def _specialise(self, model: str, shapes: dict) -> bool:
        """Whether a run uses its shapes' own kernels. Here a lazy compilation never ends."""
        if self.dynamic_shapes_kernel_specialization_strategy is Strategy.EAGER:
            self._compile(model, shapes)
        return json.dumps([model, shapes]) in self._cache._kernels
