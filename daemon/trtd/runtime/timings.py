"""Classic TensorRT's timing cache, which saves a build from timing a kernel twice."""

from __future__ import annotations

from pathlib import Path

from trtd.runtime import protocol
from trtd.runtime.bindings import trt
from trtd.runtime.messages import LOGGER
from trtd.runtime.settings import new_builder, set_hardware_compatibility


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


def merge(hardware_compatibility: str) -> protocol.MergeResult:
    builder = new_builder()
    config = builder.create_builder_config()
    set_hardware_compatibility(config, hardware_compatibility)
    timings = Timings(config)
    refused = [protocol.TIMINGS_IN] if timings.refused else []
    if not timings.absorb(protocol.TIMINGS_MORE):
        refused.append(protocol.TIMINGS_MORE)
    timings.save()
    return {"refused": refused}
