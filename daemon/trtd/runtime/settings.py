"""Applies a recipe's settings to a builder. Enum numbers move between versions; names do not."""

from __future__ import annotations

from typing import Any

from trtd.runtime import protocol
from trtd.runtime.bindings import IS_RTX, trt
from trtd.runtime.failures import Unavailable
from trtd.runtime.messages import LOGGER
from trtd.runtime.selection import require_selected_gpu
from trtd.runtime.shortages import Shortages


def new_builder(for_this_gpu: bool = False) -> trt.Builder:
    if for_this_gpu or not IS_RTX:  # Otherwise TensorRT-RTX builds without a GPU.
        require_selected_gpu()
    try:
        return trt.Builder(LOGGER)
    except TypeError:  # What pybind11 makes of the null that comes back when CUDA will not start.
        cause = LOGGER.errors[0] if LOGGER.errors else "it gave no reason"
        raise Unavailable(f"TensorRT could not start on the GPU: {cause}") from None


def apply(config: trt.IBuilderConfig, recipe: protocol.Recipe) -> None:
    settings = recipe["settings"]
    if settings["workspace"] is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings["workspace"])
    config.builder_optimization_level = settings["optimization_level"]
    if not settings["tf32"]:
        config.clear_flag(trt.BuilderFlag.TF32)
    if settings["sparse_weights"]:
        config.set_flag(trt.BuilderFlag.SPARSE_WEIGHTS)
    if settings["version_compatible"]:
        config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
    if settings["tactic_sources"]:
        _set_tactic_sources(config, settings["tactic_sources"])
    if (capabilities := recipe["host"].get("capabilities")) is None:
        set_hardware_compatibility(config, settings["hardware_compatibility"])
    elif capabilities != protocol.DEFAULT_CAPABILITIES:
        _set_capabilities(config, capabilities.split())


def limit_memory(config: trt.IBuilderConfig, memory: protocol.GpuMemory) -> None:
    if (workspace := memory["workspace"]) is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace)
    LOGGER.shortages = Shortages(memory["most"], is_capped=workspace is not None)


def set_hardware_compatibility(config: trt.IBuilderConfig, level: str) -> None:
    config.hardware_compatibility_level = getattr(trt.HardwareCompatibilityLevel, level.upper())


def _set_tactic_sources(config: trt.IBuilderConfig, changes: list[str]) -> None:
    mask = config.get_tactic_sources()
    for change in changes:
        bit = 1 << int(getattr(trt.TacticSource, change[1:].upper()))
        mask = mask | bit if change[0] == "+" else mask & ~bit
    if not config.set_tactic_sources(mask):
        raise LOGGER.failure("TensorRT refused tactic_sources", "Remove the setting.")


def _set_capabilities(config: Any, capabilities: list[str]) -> None:
    """Only TensorRT-RTX has these names, so the classic stubs cannot check them."""
    rtx: Any = trt
    config.num_compute_capabilities = len(capabilities)
    for index, number in enumerate(capabilities):
        name = f"SM{number}" if number.isdecimal() else number.upper()
        if not config.set_compute_capability(getattr(rtx.ComputeCapability, name), index):
            raise LOGGER.failure("TensorRT refused compute_capabilities", "Remove the setting.")
