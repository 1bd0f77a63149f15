"""TensorRT alone, in warm processes with trtd's allocator: the least that trtd could take."""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from benchmarks.speed.building import SHAPES
from benchmarks.speed.figures import Trial, rest
from trtd.launcher.processes import KEPT_HEAP

Build = tuple[Path, dict]  # A model, and its ranges as a manifest has them.


@contextlib.contextmanager
def warm_builds(builds: Sequence[Build], at_once: int | None = None) -> Iterator[Trial]:
    """It chooses, hashes, checks and syncs nothing. By default it uses every core."""
    processes = min(at_once or len(os.sched_getaffinity(0)), len(builds))
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:

        def trial(_: int) -> float:
            rest()
            began = time.perf_counter()
            list(pool.map(_build, builds))
            return time.perf_counter() - began

        with mock.patch.dict(os.environ, GLIBC_TUNABLES=KEPT_HEAP):
            trial(0)  # It starts the processes.
        yield trial


def _build(build: Build) -> None:
    from tests.harness import bare_build

    model, ranges = build
    shapes = {name: [each[bound] for bound in SHAPES] for name, each in ranges.items()}
    bare_build.build(model, plan := model.with_name(f"{os.getpid()}.engine"), shapes)
    plan.unlink()
