"""A folder for each version of a model, which all of its profiles and targets share.

It has one private copy of the model, and whatever steps have made from that. It stays for a moment
after its last job, since the next is often about to begin, and for as long as that one is queued.
"""

import asyncio
import contextlib
import math
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from trtd.base.concurrency import Wakeup, in_thread, stop_task
from trtd.builds.workers import Customer, WorkerPool
from trtd.launcher.errors import Crashed, JobError, TryLater
from trtd.launcher.folders import job_folder
from trtd.models.results import SourceModel
from trtd.models.spool import MOST_FILES, Spool
from trtd.store.sources import Sources

LINGER = 2.0  # Seconds.
MOST_UNUSED = 2
_TICK = 0.25
_LOST = "trtd's folders have been moved or deleted"


class Workspace:
    def __init__(
        self,
        jobs_dir: Path,
        model: SourceModel,
        pool: WorkerPool,
        spool: Spool,
        sources: Sources | None,
    ) -> None:
        self.files = {file.sha256 for file in model.files}
        self.outcomes: dict[str, object] = {}  # By key. The runner's.
        self.is_building = asyncio.Event()
        self.users = 0
        self.left_at = math.inf
        self._jobs_dir = jobs_dir
        self._sources = sources
        self._moved: list[Path] = []  # Links to the copies that are now in the store.
        self.pool, self.spool = pool, spool
        self.customer = Customer(model.digest, model.size, model.audience_in(Path("/")))
        self._locks = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._done: set[str] = set()
        self._cleanup = contextlib.AsyncExitStack()

    async def open(self) -> None:
        async def make() -> None:
            self.folder = await self._cleanup.enter_async_context(job_folder(self._jobs_dir))

        await self.once("", make)

    def offer(self, name: str, kept_as: str) -> None:
        """Let the store have a new copy, before any step has opened it, in case it is served."""
        if not (sources := self._sources):
            return
        use = contextlib.ExitStack()
        self._cleanup.push_async_callback(in_thread, use.close)
        use.enter_context(sources.using(kept_as))
        if sources.take_in(kept_as, self.folder / name):
            self._moved.append(self.folder / name)
            flushing = asyncio.ensure_future(self._flush(sources, kept_as))
            self._cleanup.push_async_callback(stop_task, flushing)

    async def _flush(self, sources: Sources, name: str) -> None:
        """While the build runs, so that neither its start nor its publish waits for the disk."""
        await self.is_building.wait()
        await in_thread(sources.flush, name)

    @property
    def is_whole(self) -> bool:
        """False if `engines_dir` was moved or deleted, with a copy in it."""
        return all(path.exists() for path in self._moved)

    def lock(self, name: str) -> asyncio.Lock:
        return self._locks[name]

    async def once(self, name: str, work: Callable[[], Awaitable[object]]) -> None:
        """If the first caller fails or is cancelled, the next does the work."""
        async with self.lock(name):
            if name not in self._done:
                await work()
                self._done.add(name)

    async def close(self) -> None:
        async with self._cleanup:
            await self.pool.release(self.customer.digest)


class Workspaces:
    def __init__(self, jobs_dir: Path, pool: WorkerPool) -> None:
        self._jobs_dir = jobs_dir
        self._pool = pool
        self.spool = Spool(jobs_dir)
        self.sources: Sources | None = None  # Only for whoever holds the store's lock.
        self._open: dict[object, Workspace] = {}
        self._awaited = Counter[str]()  # By a file's digest: the jobs that will need it.
        self._may_linger = False
        self._wakeup = Wakeup()

    @contextlib.asynccontextmanager
    async def awaiting(self, model: SourceModel) -> AsyncIterator[None]:
        """Keeps the model's copy, if there is one, while a job waits for its turn."""
        self._awaited.update(files := [file.sha256 for file in model.files])
        try:
            yield
        finally:
            for sha256 in files:
                self._awaited[sha256] -= 1
                if not self._awaited[sha256]:
                    del self._awaited[sha256]

    @contextlib.asynccontextmanager
    async def of(self, model: SourceModel) -> AsyncIterator[Workspace]:
        if (version := model.digest) not in self._open:
            self._open[version] = Workspace(
                self._jobs_dir, model, self._pool, self.spool, self.sources
            )
        workspace, has_ended_well = self._open[version], False
        workspace.users, workspace.left_at = workspace.users + 1, math.inf
        try:
            await workspace.open()
            if not workspace.is_whole:
                raise TryLater(_LOST)
            yield workspace
            has_ended_well = True
        except (Crashed, TryLater, OSError):  # Its files may be gone, so a retry gets a new one.
            self._retire(version, workspace)
            raise
        except JobError as error:
            if workspace.is_whole:
                raise
            self._retire(version, workspace)
            raise TryLater(_LOST) from error
        finally:
            workspace.users -= 1
            may_linger = self._may_linger and self._open.get(version) is workspace
            if not workspace.users and has_ended_well and may_linger:
                workspace.left_at = time.monotonic()
            elif not workspace.users:
                self._retire(version, workspace)
                await workspace.close()
            if not self._may_linger:
                await self._pool.dismiss()
            self._wakeup.set()

    async def run(self) -> None:
        """Unless this runs, a workspace and its workers end with their last job."""
        self._may_linger = True
        try:
            while True:
                if not self._open and not self._pool and self.spool.is_empty:
                    await self._wakeup.wait()
                await asyncio.sleep(_TICK)
                await self._tidy(time.monotonic() - LINGER)
        finally:
            self._may_linger = False
            await self._tidy(math.inf)
            await self._pool.dismiss()

    def tidy_soon(self) -> None:
        """The spool may have a new copy, which no job will take."""
        self._wakeup.set()

    def _retire(self, version: object, workspace: Workspace) -> None:
        if self._open.get(version) is workspace:
            del self._open[version]

    def _worth_keeping(self) -> set[Workspace]:
        """Of the unused ones that queued jobs need. The queue takes small models first."""
        unused = (each for each in self._open.values() if not each.users)
        needed = [each for each in unused if each.files <= self._awaited.keys()]
        room, kept = self.spool.room() if needed else 0, set()
        for each in sorted(needed, key=lambda each: each.customer.size)[:MOST_FILES]:
            if (room := room - each.customer.size) >= 0:
                kept.add(each)
        return kept

    async def _tidy(self, before: float) -> None:
        kept = self._worth_keeping() if self._may_linger else ()
        self.spool.expire(before, self._awaited if self._may_linger else ())
        unused = [v for v, each in self._open.items() if not each.users and each not in kept]
        unused.sort(key=lambda version: -self._open[version].left_at)
        ended = [
            self._open.pop(version)
            for rank, version in enumerate(unused)
            if rank >= MOST_UNUSED or self._open[version].left_at < before
        ]
        await asyncio.gather(*(each.close() for each in ended), self._pool.tidy())
