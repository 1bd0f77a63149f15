"""The builder checks what the real one checks, then wraps the ONNX model in a plan."""

import operator
import time

from ._callbacks import ILogger, IProgressMonitor, IStreamWriter, Refusal, call_back
from ._config import IBuilderConfig, IOptimizationProfile
from ._enums import NetworkDefinitionCreationFlag, names_in
from ._journal import misbehaves, recorded
from ._machine import IS_RTX, VERSION, Gpu, open_gpu
from ._network import INetworkDefinition, Tensor
from ._plan import Plan
from ._plugins import get_plugin_registry
from ._values import IHostMemory, expect

_PHASE = "Building engine"
_CHUNK = 1 << 16
_WEAK_TYPING_FLAGS = {"FP16", "BF16", "INT8", "FP8"}

_TACTICS_SKIPPED = (
    "Tactic Device request: 1000MB Available: 302MB. Device memory is insufficient to use tactic.",
    "UNSUPPORTED_STATE: Skipping tactic 0 due to insufficient memory on requested size of "
    "1048576000 detected for tactic 0x0000000000000000.",
)
_TACTIC_FAILED = "Skipping tactic 0x0000000000000000 due to exception Cask convolution execution"
_NO_MEMORY = "[defaultAllocator.cpp::allocate::31] Error Code 1: Cuda Runtime (out of memory)"
_NOT_ALLOCATED = (
    "Requested amount of GPU memory (1048576000 bytes) could not be allocated. "
    "There may not be enough free memory for allocation to succeed."
)


class Builder:
    __slots__ = ("_gpu", "_logger")

    def __init__(self, logger: ILogger) -> None:
        self._logger = expect(logger, ILogger)
        self._gpu = Gpu("", "0", "") if IS_RTX else open_gpu(logger, "createInferBuilder")

    def create_network(self, flags: int = 0) -> INetworkDefinition:
        return INetworkDefinition(operator.index(flags))

    def create_optimization_profile(self) -> IOptimizationProfile:
        return IOptimizationProfile()

    def create_builder_config(self) -> IBuilderConfig:
        return IBuilderConfig(self._logger, self._gpu)

    def build_serialized_network(
        self, network: INetworkDefinition, config: IBuilderConfig
    ) -> IHostMemory | None:
        plan = self._build(network, config, streamed=False)
        return None if plan is None else IHostMemory(plan)

    def build_serialized_network_to_stream(
        self, network: INetworkDefinition, config: IBuilderConfig, writer: IStreamWriter
    ) -> bool:
        expect(writer, IStreamWriter)
        plan = self._build(network, config, streamed=True)
        if plan is None:
            return False
        chunks = (plan[start : start + _CHUNK] for start in range(0, len(plan), _CHUNK))
        return all(call_back(writer, "write", chunk) == len(chunk) for chunk in chunks)

    def _build(
        self, network: INetworkDefinition, config: IBuilderConfig, streamed: bool
    ) -> bytes | None:
        settings = expect(config, IBuilderConfig)._settings()
        if settings.get("capabilities") == ["CURRENT"]:
            self._gpu = open_gpu(self._logger, "IBuilder::buildSerializedNetwork")
        cache = config._cache
        with recorded(
            "build",
            self._gpu,
            model=expect(network, INetworkDefinition)._digest,
            network_flags=names_in(network._flags, NetworkDefinitionCreationFlag),
            timing_records=None if cache is None else sorted(cache._records),
            plugins=[creator.name for creator in get_plugin_registry().all_creators],
            streamed=streamed,
            **settings,
        ) as call:
            try:
                self._validate(network, settings, call["network_flags"])
                self._time_tactics(config.progress_monitor)
                self._try_tactics(settings["workspace"])
            except Refusal as refusal:
                self._logger._error("IBuilder::buildSerializedNetwork", *refusal.args)
                return None
            if cache is not None and settings["level"] > 0:
                cache._records.add(network._digest)
            call["ok"] = True
            tensors = network._inputs + network._outputs
            plan = Plan(VERSION, self._gpu, network._digest, settings, tensors, network._model)
            return plan.serialize()

    def _validate(self, network: INetworkDefinition, settings: dict, typing: list[str]) -> None:
        if not network._outputs:
            raise Refusal(4, "Network must have at least one output.")
        if "STRONGLY_TYPED" in typing and _WEAK_TYPING_FLAGS & set(settings["flags"]):
            raise Refusal(3, "Precision flags cannot be set on a strongly typed network.")
        if settings["hardware_compatibility"] == "AMPERE_PLUS" and not self._gpu.is_ampere_or_later:
            raise Refusal(3, "Hardware compatibility requires an Ampere or newer device.")
        for tensor in network._inputs:
            _check_covered(tensor, settings)

    def _time_tactics(self, monitor: IProgressMonitor | None) -> None:
        if monitor is None:
            monitor = _Unwatched()
        call_back(expect(monitor, IProgressMonitor), "phase_start", _PHASE, None, 1)
        try:
            # A held build goes on reporting, so that it can be cancelled.
            while call_back(monitor, "step_complete", _PHASE, 0):
                if not misbehaves("hold_builds"):
                    return self._claim_memory()
                time.sleep(0.02)
            raise Refusal(10, "The build was cancelled by the progress monitor.")
        finally:
            call_back(monitor, "phase_finish", _PHASE)

    def _try_tactics(self, workspace: int | None) -> None:
        for severity, text in misbehaves("builder_says"):
            self._logger._say(getattr(ILogger, severity), text)
        why = ""
        if workspace is not None and (scratch := misbehaves("tactic_scratch")) > workspace:
            text = f"Tactic: 0x1 skipped. Scratch requested: {scratch}, available: {workspace}"
            self._logger._say(ILogger.VERBOSE, text)
            why = " due to insufficient workspace. See verbose log for requested sizes"
        if misbehaves("no_implementation"):
            raise Refusal(10, f"Could not find any implementation for node Conv_0{why}.")

    def _claim_memory(self) -> None:
        if misbehaves("skip_tactics"):
            self._logger._say(ILogger.ERROR, _NO_MEMORY)
            for warning in _TACTICS_SKIPPED:
                self._logger._say(ILogger.WARNING, warning)
        if misbehaves("reject_graphs"):
            self._logger._error("IBuilder::buildSerializedNetwork", 9, _TACTIC_FAILED)
            raise Refusal(4, "reshape changes volume")
        if misbehaves("out_of_memory"):
            self._logger._say(ILogger.ERROR, _NO_MEMORY)
            self._logger._say(ILogger.WARNING, _NOT_ALLOCATED)
            # The real last word does not mention memory either.
            raise Refusal(10, "Could not find any implementation for node {ForeignNode[0]}.")


class _Unwatched(IProgressMonitor):
    def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
        pass

    def step_complete(self, phase_name: str, step: int) -> bool:
        return True

    def phase_finish(self, phase_name: str) -> None:
        pass


def _check_covered(tensor: Tensor, settings: dict) -> None:
    name, bounds = tensor.name, settings["shapes"].get(tensor.name)
    if tensor.is_shape_tensor and name not in settings["shape_values"]:
        raise Refusal(4, f"Input shape tensor {name} is missing values in profile 0.")
    if bounds is None:
        if -1 in tensor.shape:
            raise Refusal(4, f"Dynamic input tensor {name} is missing dimensions in profile 0.")
        return
    if len(bounds[0]) != len(tensor.shape):
        raise Refusal(
            4,
            f"Dynamic-shaped input tensor {name} has {len(tensor.shape)} dimensions "
            f"but profile 0 has {len(bounds[0])} dimensions.",
        )
    for axis, (size, low, opt, high) in enumerate(zip(tensor.shape, *bounds, strict=True)):
        if size != -1 and not size == low == high:
            raise Refusal(
                4,
                f"Dimension mismatch for tensor {name} and profile 0. At dimension axis {axis}, "
                f"profile has min={low}, opt={opt}, max={high} but tensor has {size}.",
            )
