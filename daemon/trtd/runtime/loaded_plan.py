"""Loads a plan on a GPU, and runs it.

TensorRT ties an engine to the device that is current when it loads. So it is loaded, run and freed
in one context, whichever the calling thread has.
"""

from __future__ import annotations

import contextlib
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtd.runtime import protocol
from trtd.runtime.bindings import IS_RTX, dtype_name, trt
from trtd.runtime.checks import CannotRunEngine
from trtd.runtime.cuda_driver import OUT_OF_MEMORY, CudaError
from trtd.runtime.device import Device
from trtd.runtime.failures import Refused, Unavailable
from trtd.runtime.messages import CRASH_HINT, LOGGER, lack_of_memory
from trtd.runtime.plugins import load_plugins
from trtd.runtime.selection import require_selected_gpu

if TYPE_CHECKING:
    from trtd.runtime.checks import Arrays

# Freeing a runtime that failed to start can crash the process before it has reported why.
_NEVER_FREED: list[trt.Runtime] = []
_SHAPES_HINT = "Check the profile's shapes."


class _Handles:
    """The only references to TensorRT's objects, so that they can be freed at a chosen time."""

    runtime: trt.Runtime
    engine: trt.ICudaEngine
    kernels: Kernels | None = None
    context: trt.IExecutionContext

    def free(self) -> None:
        for name in ("context", "kernels", "engine", "runtime"):
            vars(self).pop(name, None)


class LoadedPlan:
    def __init__(self, request: protocol.RunRequest, serving_on: Device | None = None) -> None:
        """With no `serving_on` it is loaded to be checked, on the job's GPU."""
        require_selected_gpu()
        self._handles = _Handles()
        self._is_check, self._runtime_cache = not serving_on, request["runtime_cache"]
        self._device = serving_on or Device()
        self._device.release_with(self, self._handles.free)
        with self._device.current():
            self._load(request)
        self._names = [self._engine.get_tensor_name(i) for i in range(self._engine.num_io_tensors)]

    def _load(self, request: protocol.RunRequest) -> None:
        LOGGER.forget()
        load_plugins(request["plugins"])
        handles = self._handles
        handles.runtime = _new_runtime()
        if request["recipe"]["settings"]["version_compatible"]:
            handles.runtime.engine_host_code_allowed = True
        engine = handles.runtime.deserialize_cuda_engine(Path(request["engine"]).read_bytes())
        if engine is None:
            raise LOGGER.failure("the engine does not load", protocol.SEE_LOGS)
        handles.engine = engine

    @property
    def _engine(self) -> trt.ICudaEngine:
        return self._handles.engine

    @property
    def _context(self) -> trt.IExecutionContext:
        return self._handles.context

    def inputs(self) -> list[protocol.Binding]:
        return [
            {
                "name": name,
                "dtype": self._dtype(name),
                "shape": _axes(self._engine.get_tensor_shape(name)),
                "is_shape_tensor": self._engine.is_shape_inference_io(name),
            }
            for name in self._names
            if self._engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
        ]

    def numpy_type(self, binding: protocol.Binding) -> Any:
        return self._numpy_dtype(binding["name"])

    def prepare(self) -> None:
        LOGGER.forget()
        with self._device.current():
            context = self._new_context()
        if context is None:
            raise LOGGER.run_failure("TensorRT could not prepare to run the engine", _SHAPES_HINT)
        self._handles.context, self._profile = context, 0
        # Only ever one: the context keeps alive every allocator that it is ever given.
        self._allocator = _Allocator(self._device)

    def _new_context(self) -> trt.IExecutionContext | None:
        if not IS_RTX:
            return self._engine.create_execution_context()
        # A check must run the kernels that will serve, and leave them in the cache.
        kernels = Kernels(self._engine, self._runtime_cache, eager=self._is_check)
        self._handles.kernels = kernels
        return self._engine.create_execution_context(kernels.config)

    def save_kernels(self, file: Path) -> bool:
        if kernels := self._handles.kernels:
            with self._device.current():
                kernels.save(file)
        return bool(kernels and kernels.were_cached)

    def select(self, profile: int) -> None:
        if profile == self._profile:
            return
        LOGGER.forget()
        with self._device.current():
            # Runs use the same stream, so they wait for the change.
            if not self._context.set_optimization_profile_async(profile, self._device.stream):
                raise LOGGER.run_failure(f"the engine cannot use profile {profile}", _SHAPES_HINT)
        self._profile = profile

    def run(self, inputs: Arrays, case: str) -> Arrays:
        LOGGER.forget()
        failure = f"the engine does not run on {case}"
        try:
            with self._device.current():
                return self._execute(inputs, failure)
        except CudaError as error:
            if error.code == OUT_OF_MEMORY:
                raise lack_of_memory(failure, str(error)) from None
            raise Refused(f"{failure}: {error}. {CRASH_HINT}") from None

    def _execute(self, inputs: Arrays, failure: str) -> Arrays:
        import numpy as np

        # Held until the end, since TensorRT points into those that stay on the host.
        arrays = {n: np.asarray(a, self._numpy_dtype(n), order="C") for n, a in inputs.items()}
        for name, array in arrays.items():
            self._bind_input(name, array, failure)
        outputs = {name: self._bind_output(name) for name in self._names if name not in inputs}
        if not self._context.execute_async_v3(self._device.stream):
            raise self._allocator.take_failure() or LOGGER.run_failure(failure, _SHAPES_HINT)
        self._device.synchronize()  # A shape that depends on the data is known only now.
        outputs = {name: self._collect(name, array) for name, array in outputs.items()}
        self._device.synchronize()
        return outputs

    def _bind_input(self, name: str, array: Any, failure: str) -> None:
        if not self._context.set_input_shape(name, array.shape):
            raise LOGGER.run_failure(failure, _SHAPES_HINT)
        address = array.ctypes.data if self._is_on_host(name) else self._device.upload(name, array)
        self._context.set_tensor_address(name, address)

    def _bind_output(self, name: str) -> Any:
        """The array that will hold it, or None if its shape depends on the data."""
        shape = _axes(self._context.get_tensor_shape(name))
        if min(shape, default=0) < 0 and name not in self._allocator.shapes:
            self._allocator.shapes[name] = []
            self._context.set_output_allocator(name, self._allocator)
        if name in self._allocator.shapes:
            return None
        array = self._empty(name, shape)
        if self._is_on_host(name):
            self._context.set_tensor_address(name, array.ctypes.data)
        else:
            self._context.set_tensor_address(name, self._device.reserve(name, array.nbytes))
        return array

    def _collect(self, name: str, array: Any) -> Any:
        if array is None:
            array = self._empty(name, self._allocator.shapes[name])
        elif self._is_on_host(name):
            return array
        self._device.download(name, array)
        return array

    def _empty(self, name: str, shape: list[int]) -> Any:
        import numpy as np

        return np.empty(shape, self._numpy_dtype(name))

    def _is_on_host(self, name: str) -> bool:
        """Shape tensors are, as a rule."""
        return bool(self._engine.get_tensor_location(name) == trt.TensorLocation.HOST)

    def _dtype(self, name: str) -> str:
        return dtype_name(self._engine.get_tensor_dtype(name))

    def _numpy_dtype(self, name: str) -> Any:
        import numpy as np

        try:
            return np.dtype(self._dtype(name))
        except TypeError:
            if self._is_check:  # Zeros need only the right size.
                return np.dtype(f"V{math.ceil(self._engine.get_tensor_dtype(name).itemsize)}")
            raise CannotRunEngine(
                f'NumPy has no {self._dtype(name)}, the type of "{name}". Import ml_dtypes first'
            ) from None


class _Allocator(trt.IOutputAllocator):
    """For outputs whose size depends on the data, and is known only as the engine runs."""

    def __init__(self, device: Device) -> None:
        trt.IOutputAllocator.__init__(self)
        self._device = device
        self.shapes: dict[str, list[int]] = {}  # Of each output that it serves, in the last run.
        self._failure: Exception | None = None

    def take_failure(self) -> Exception | None:
        failure, self._failure = self._failure, None
        return failure

    def reallocate_output(self, tensor_name: str, memory: Any, size: Any, alignment: Any) -> int:
        try:
            return self._device.reserve(tensor_name, size)
        except CudaError as error:  # An exception cannot cross the library's frames.
            self._failure = error
            return 0

    def reallocate_output_async(
        self, tensor_name: str, memory: Any, size: Any, alignment: Any, stream: Any
    ) -> int:
        return self.reallocate_output(tensor_name, memory, size, alignment)

    def notify_shape(self, tensor_name: str, shape: Any) -> None:
        self.shapes[tensor_name] = _axes(shape)


def _new_runtime() -> trt.Runtime:
    # Without CUDA the constructor raises, or logs an error and returns an unusable object.
    with contextlib.suppress(TypeError):
        runtime = trt.Runtime(LOGGER)
        if not LOGGER.errors:
            return runtime
        _NEVER_FREED.append(runtime)
    raise Unavailable(f"CUDA failed to start: {(LOGGER.errors or ['no reason given'])[0]}")


def _axes(dims: Any) -> list[int]:
    return [int(axis) for axis in dims]


class Kernels:
    """What TensorRT-RTX compiles on this GPU, and its cache. It must outlive the execution context.

    Only TensorRT-RTX has these names, so the classic stubs cannot check them.
    """

    def __init__(self, engine: Any, cache_file: str | None, eager: bool) -> None:
        """Unless `eager`, a new shape runs on general kernels while its own are being compiled."""
        rtx: Any = trt
        self.config = engine.create_runtime_config()
        if eager:
            strategy = rtx.DynamicShapesKernelSpecializationStrategy.EAGER
            self.config.dynamic_shapes_kernel_specialization_strategy = strategy
        self._cache = self.config.create_runtime_cache()
        self.were_cached = False
        if cache_file:
            with contextlib.suppress(OSError):
                self.were_cached = self._cache.deserialize(Path(cache_file).read_bytes())
        self.config.set_runtime_cache(self._cache)
        # A cache for another GPU or driver is refused with an error, but it only costs time.
        LOGGER.forget()

    def save(self, file: Path) -> None:
        if (cache := self._cache.serialize()) is not None:
            file.write_bytes(cache)
