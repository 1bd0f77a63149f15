"""A build's settings and shape ranges."""

import operator
from collections.abc import Sequence

from ._callbacks import ILogger, IProgressMonitor
from ._enums import (
    BuilderFlag,
    ComputeCapability,
    HardwareCompatibilityLevel,
    MemoryPoolType,
    TacticSource,
    names_in,
)
from ._machine import Gpu
from ._timing_cache import ITimingCache, empty_cache, read_cache
from ._values import expect

Range = list[list[int]]  # min, opt and max


def _as_range(*bounds: Sequence[int]) -> Range:
    if len({len(bound) for bound in bounds}) > 1:
        raise RuntimeError("Shape provided is inconsistent with other shapes.")
    return [list(map(operator.index, bound)) for bound in bounds]


class IOptimizationProfile:
    __slots__ = ("_shapes", "_values")

    def __init__(self) -> None:
        self._shapes: dict[str, Range] = {}
        self._values: dict[str, Range] = {}

    def set_shape(self, input: str, min, opt, max) -> None:
        self._shapes[expect(input, str)] = _as_range(min, opt, max)

    def set_shape_input(self, input: str, min, opt, max) -> None:
        self._values[expect(input, str)] = _as_range(min, opt, max)

    def __bool__(self) -> bool:
        ranges = [*self._shapes.values(), *self._values.values()]
        return all(a <= b <= c for bounds in ranges for a, b, c in zip(*bounds, strict=True))


class IBuilderConfig:
    __slots__ = (
        "_cache",
        "_capabilities",
        "_gpu",
        "_logger",
        "_profiles",
        "_tactic_sources",
        "_workspace",
        "builder_optimization_level",
        "flags",
        "hardware_compatibility_level",
        "progress_monitor",
    )

    def __init__(self, logger: ILogger, gpu: Gpu) -> None:
        self._logger, self._gpu = logger, gpu
        self._cache: ITimingCache | None = None
        self._profiles: list[IOptimizationProfile] = []
        self._workspace: int | None = None
        default_sources = (TacticSource.EDGE_MASK_CONVOLUTIONS, TacticSource.JIT_CONVOLUTIONS)
        self._tactic_sources = sum(1 << int(source) for source in default_sources)
        self.builder_optimization_level = 3
        self.flags = 1 << int(BuilderFlag.TF32)
        self.hardware_compatibility_level = HardwareCompatibilityLevel.NONE
        self._capabilities: list[str | None] = []
        self.progress_monitor: IProgressMonitor | None = None

    def add_optimization_profile(self, profile: IOptimizationProfile) -> int:
        if not expect(profile, IOptimizationProfile):
            text = "Invalid optimization profiles, please ensure that they satisfy MIN<=OPT<=MAX."
            self._logger._error("IOptimizationProfile::isValid", 4, text)
            return -1
        self._profiles.append(profile)
        return len(self._profiles) - 1

    def set_memory_pool_limit(self, pool: MemoryPoolType, pool_size: int) -> None:
        expect(pool, MemoryPoolType)
        self._workspace = operator.index(pool_size)

    @property
    def num_compute_capabilities(self) -> int:
        return len(self._capabilities)

    @num_compute_capabilities.setter
    def num_compute_capabilities(self, count: int) -> None:
        self._capabilities = [None] * count

    def set_compute_capability(self, compute_capability: ComputeCapability, index: int) -> bool:
        self._capabilities[index] = expect(compute_capability, ComputeCapability).name
        return True

    def get_flag(self, flag: BuilderFlag) -> bool:
        return bool(self.flags >> int(expect(flag, BuilderFlag)) & 1)

    def set_flag(self, flag: BuilderFlag) -> None:
        self.flags |= 1 << int(expect(flag, BuilderFlag))

    def clear_flag(self, flag: BuilderFlag) -> None:
        self.flags &= ~(1 << int(expect(flag, BuilderFlag)))

    def get_tactic_sources(self) -> int:
        return self._tactic_sources

    def set_tactic_sources(self, tactic_sources: int) -> bool:
        known = operator.index(tactic_sources) < 1 << len(TacticSource.__members__)
        if known:
            self._tactic_sources = int(tactic_sources)
        return known

    def create_timing_cache(self, serialized_timing_cache) -> ITimingCache | None:
        if serialized := memoryview(serialized_timing_cache).tobytes():
            return read_cache(self._logger, serialized)
        return empty_cache(self._logger, self._gpu)

    def set_timing_cache(self, cache: ITimingCache, ignore_mismatch: bool) -> bool:
        here = empty_cache(self._logger, self._gpu)
        accepted = here._accepts(expect(cache, ITimingCache), ignore_mismatch)
        if accepted:
            self._cache = cache
        return accepted

    def get_timing_cache(self) -> ITimingCache | None:
        return self._cache

    def _settings(self) -> dict:
        """By name, since numbers differ between versions."""
        more = [{"shapes": p._shapes, "shape_values": p._values} for p in self._profiles[1:]]
        profile = self._profiles[0] if self._profiles else IOptimizationProfile()
        compatibility = expect(self.hardware_compatibility_level, HardwareCompatibilityLevel)
        return {
            "flags": names_in(self.flags, BuilderFlag),
            "tactic_sources": names_in(self._tactic_sources, TacticSource),
            "level": operator.index(self.builder_optimization_level),
            "workspace": self._workspace,
            "hardware_compatibility": compatibility.name,
            "shapes": profile._shapes,
            "shape_values": profile._values,
            **({"capabilities": self._capabilities} if self._capabilities else {}),
            **({"more_profiles": more} if more else {}),
        }
