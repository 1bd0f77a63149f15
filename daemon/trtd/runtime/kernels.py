"""TensorRT-RTX compiles a plan's kernels on the GPU that loads it, and keeps them in a cache."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from trtd.runtime.bindings import trt
from trtd.runtime.messages import LOGGER


class Kernels:
    """Holds what an execution context points into, so it must outlive that context.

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
