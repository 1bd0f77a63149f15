"""Sets up a builder: a recipe's settings, its timing cache, and the reports of its progress."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtd.runtime import parent_link, protocol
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


def apply_settings(config: trt.IBuilderConfig, recipe: protocol.Recipe) -> None:
    """By name, since the numbers of enums move between versions."""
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


@dataclass
class _Phase:
    steps: int
    done: int = 0


class Monitor(trt.IProgressMonitor):
    def __init__(self) -> None:
        trt.IProgressMonitor.__init__(self)
        self._phases: dict[str, _Phase] = {}
        self._furthest = 0.0

    def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
        self._phases[phase_name] = _Phase(max(num_steps, 1))
        self._report()

    def step_complete(self, phase_name: str, step: int) -> bool:
        if phase := self._phases.get(phase_name):
            phase.done = min(step + 1, phase.steps)
            self._report()
        return True

    def phase_finish(self, phase_name: str) -> None:
        self._phases.pop(phase_name, None)

    def _report(self) -> None:
        fraction, share = 0.0, 1.0
        for phase in list(self._phases.values()):
            share /= phase.steps
            fraction += share * phase.done
        # Inner phases repeat within a step, and a bar should not move backwards.
        self._furthest = min(1.0, max(self._furthest, fraction))
        parent_link.report(list(self._phases)[:3][-1].lower(), round(self._furthest, 3))


class Timings:
    """Keep this alive until the build ends: the builder holds a bare pointer to the cache."""

    def __init__(self, config: trt.IBuilderConfig) -> None:
        self._config = config
        stored = self._read(protocol.TIMINGS_IN)
        self.refused = stored is None or not config.set_timing_cache(stored, False)
        cache = config.create_timing_cache(b"") if self.refused else stored
        assert cache is not None
        if self.refused:
            config.set_timing_cache(cache, False)
        self._cache = cache
        # Its complaints about a damaged cache must not be reported as the cause of a later failure.
        LOGGER.errors.clear()

    def absorb(self, name: str) -> bool:
        more = self._read(name)
        return more is not None and self._cache.combine(more, False)

    def save(self) -> None:
        Path(protocol.TIMINGS_OUT).write_bytes(self._cache.serialize())

    def _read(self, name: str) -> trt.ITimingCache | None:
        LOGGER.errors.clear()
        cache = self._config.create_timing_cache(Path(name).read_bytes())
        return None if LOGGER.errors else cache


def merge_timings(hardware_compatibility: str) -> protocol.MergeResult:
    builder = new_builder()
    config = builder.create_builder_config()
    set_hardware_compatibility(config, hardware_compatibility)
    timings = Timings(config)
    refused = [protocol.TIMINGS_IN] if timings.refused else []
    if not timings.absorb(protocol.TIMINGS_MORE):
        refused.append(protocol.TIMINGS_MORE)
    timings.save()
    return {"refused": refused}
