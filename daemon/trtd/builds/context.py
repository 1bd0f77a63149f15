"""A job's folder, and the things that several steps do in it."""

import asyncio
import contextlib
import shutil
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from trtd.backends.readings import Gpu
from trtd.base import disk
from trtd.base.concurrency import in_thread
from trtd.builds import capacity
from trtd.builds.capacity import ResourceRequest
from trtd.builds.job_status import JobStatus
from trtd.builds.queue import Queue
from trtd.builds.spec import BuildSpec
from trtd.launcher.child import Child, Interpreter
from trtd.launcher.errors import Superseded, TryLater
from trtd.launcher.time_limits import TimeLimits
from trtd.models import snapshots
from trtd.models.results import SourceFile
from trtd.runtime import protocol
from trtd.store.entries import Entry

LARGEST_LOG = 4 << 20
_SNAPSHOT = "model"


@dataclass
class JobContext:
    spec: BuildSpec
    status: JobStatus
    folder: Path
    log: Path
    queue: Queue
    gpu: Gpu | None
    deadline: asyncio.Timeout
    timeout: float
    _has_snapshot: bool = False

    def heading(self, text: str) -> None:
        """Start a section of the key's log, dropping older ones once they are many."""
        too_long = self.log.exists() and self.log.stat().st_size > LARGEST_LOG
        with self.log.open("w" if too_long else "a", errors="replace") as file:
            file.write(f"== {time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")

    def own_child(self) -> Child:
        limits = TimeLimits.for_step(self.spec.model, self.timeout)
        return Child(self.folder, Interpreter(), None, self.log, self.status.report, limits)

    def target_child(self) -> Child:
        target = self.spec.target
        # Without a turn on a GPU, a child is still shown none but the target's own.
        fallback = "" if target.config.gpus == () else next(iter(target.gpu_ids), None)
        gpu = self.gpu.id if self.gpu else fallback
        limits = TimeLimits.for_runs(self.spec.model.size, self.timeout)
        if self.spec.backend.compiles_on_load:  # The first run at each shape compiles its kernels.
            limits = TimeLimits(run=TimeLimits.for_step(self.spec.model, self.timeout).step)
        interpreter = Interpreter.of(target.config)
        return Child(self.folder, interpreter, gpu, self.log, self.status.report, limits)

    def plugins(self) -> list[protocol.Plugin]:
        pairs = zip(self.spec.plugins, self.spec.recipe.plugins, strict=True)
        return [protocol.Plugin(path=str(path), sha256=sha256) for path, sha256 in pairs]

    def empty_folder(self, name: str) -> Path:
        shutil.rmtree(self.folder / name, ignore_errors=True)
        (self.folder / name).mkdir()
        return self.folder / name

    def keep_output(self, name: str) -> str:
        """Rename the `out` folder, which the next step would empty."""
        shutil.rmtree(self.folder / name, ignore_errors=True)
        (self.folder / protocol.OUT).rename(self.folder / name)
        return name

    @property
    def snapshot_path(self) -> str:
        return f"{_SNAPSHOT}/{snapshots.graph_name(self.spec.model)}"

    def path_of(self, entry: Entry) -> str:
        """Where `copy_in` puts its main file."""
        return f"{entry.folder.name}/{entry.manifest.main}"

    async def snapshot(self) -> str:
        if not self._has_snapshot:
            self.status.report("copying the model")
            with _unless_changed():
                await in_thread(snapshots.copy_model, self.spec.model, self.folder / _SNAPSHOT)
            self._has_snapshot = True
        return self.snapshot_path

    async def snapshot_data(self, source: SourceFile | None) -> str | None:
        if source is None:
            return None
        name = f"{source.sha256}.samples"
        with _unless_changed():
            await in_thread(
                snapshots.copy_samples, source, self.spec.model.allowed, self.folder / name
            )
        return name

    async def copy_in(self, entry: Entry) -> str:
        """Copy an entry in, since a container sees nothing else, and return its main file."""
        if not (copy := self.folder / entry.folder.name).exists():
            await in_thread(disk.copy_folder, entry.folder, copy)
        return self.path_of(entry)

    async def run_engine(
        self, engine: str, run: Literal["nothing", "bounds", "samples"]
    ) -> protocol.RunResult:
        spec = self.spec
        assert spec.target.library
        request = {
            "recipe": spec.recipe.with_defaults(),
            "library": spec.target.library.version,
            "engine": engine,
            "plugins": self.plugins(),
            "run": run,
            "runtime_cache": protocol.RUNTIME_CACHE,
        }
        async with self._on_a_gpu():
            return await self.target_child().run("run_engine", request, protocol.RunResult)

    @contextlib.asynccontextmanager
    async def _on_a_gpu(self) -> AsyncIterator[None]:
        """Checks count as a GPU's one job, so that they never spoil another build's timings."""
        if self.gpu or not self.spec.backend.uses_gpu:
            yield
            return
        target = self.spec.target
        if problem := self.spec.gpu_problem:
            raise TryLater(problem)
        memory = capacity.gpu_memory(self.spec.model.size, workspace=0)
        resources = ResourceRequest(gpus=target.gpu_ids, gpu_memory=memory, is_build=False)
        self.status.report("waiting for the GPU")
        async with contextlib.AsyncExitStack() as stack:
            with _paused(self.deadline):  # A GPU that is full for hours is not the job's fault.
                self.gpu = await stack.enter_async_context(
                    self.queue.allocate(self.status, resources)
                )
            try:
                yield
            finally:
                self.gpu = None


@contextlib.contextmanager
def _paused(deadline: asyncio.Timeout) -> Iterator[None]:
    now, due = asyncio.get_running_loop().time, deadline.when()
    assert due is not None
    left = due - now()
    deadline.reschedule(None)
    try:
        yield
    finally:
        deadline.reschedule(now() + left)


@contextlib.contextmanager
def _unless_changed() -> Iterator[None]:
    try:
        yield
    except snapshots.SourceChanged as changed:
        raise Superseded(f"{changed} changed") from None
