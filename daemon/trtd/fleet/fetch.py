"""One job's attempt to get its entry from other hosts: from the remote, then through the pool."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NamedTuple, TypeVar

from trtd.builds.runner import Job
from trtd.config.schema import Config
from trtd.fleet.errors import FleetUnavailable
from trtd.fleet.pool.client import PoolClient
from trtd.fleet.remote import Download, RemoteClient, RemoteProgress
from trtd.store.entries import Entry

T = TypeVar("T")

# How long the remote may hold up a build.
TIMEOUT = 9.0


class EngineRequest(NamedTuple):
    job: Job
    build_here: Callable[[], Coroutine[Any, Any, Entry]]
    needs_this_driver: bool = False
    until_settled: Callable[[], Awaitable[None]] | None = None  # None for a file named by a user.
    may_leave: bool = False  # The model may be sent to the pool.


class Fetch:
    """With `driver`, only an entry built with that one will do."""

    def __init__(
        self,
        request: EngineRequest,
        driver: str | None,
        config: Callable[[], Config],
        link: RemoteClient,
        pool: PoolClient,
        progress: RemoteProgress,
    ) -> None:
        self._request = request
        self._job = request.job
        self._driver = driver
        self._config = config
        self._link = link
        self._pool = pool
        self._progress = progress
        self._is_racing = False  # The local build then reports the job's progress.

    async def run(self) -> Entry | None:
        entry = None if self._job.afresh else await self._from_the_remote()
        if not entry and self._config().pool and self._request.may_leave:
            return await self._from_the_pool()
        return entry

    async def build_here(self) -> Entry:
        entry = await self._request.build_here()
        if self._job.afresh or self._driver:
            await self._link.mark_as_replacement(entry)
        return entry

    async def _from_the_remote(self) -> Entry | None:
        self._progress.queued("looking in the remote")
        async with contextlib.AsyncExitStack() as files, contextlib.AsyncExitStack() as tasks:
            download = _start(tasks, self._download(files))
            await asyncio.wait([download], timeout=TIMEOUT)
            is_slow = not download.done() and self._config().workers.local_builds
            if is_slow and (built := await self._build_beside(download)):
                return built
            found = await download
            # A rebuild may have been asked for meanwhile.
            if not found or self._job.afresh:
                return None
            return await self._link.adopt(self._job, found)

    async def _build_beside(self, download: asyncio.Task[Download | None]) -> Entry | None:
        """Build while the download goes on. Returns None if the download ends first."""
        self._link.note_slowness()
        self._progress.queued()
        self._is_racing = True
        async with contextlib.AsyncExitStack() as tasks:
            build = _start(tasks, self.build_here())
            await asyncio.wait([download, build], return_when=asyncio.FIRST_COMPLETED)
            if build.done() and not build.exception():
                return build.result()
            await asyncio.wait([download])  # A host that cannot build can still download.
            if download.exception() or not download.result():
                return await build
        self._is_racing = False
        return None

    async def _from_the_pool(self) -> Entry:
        if self._request.until_settled:
            self._progress.queued("waiting for its files to settle")
            await self._request.until_settled()
        answers = self._pool.ask(self._link, self._job, self._driver, self._progress)
        async with contextlib.aclosing(answers):
            async for _ in answers:
                async with contextlib.AsyncExitStack() as files:
                    found = await self._download(files)
                    if found and (entry := await self._link.adopt(self._job, found)):
                        return entry
        raise FleetUnavailable(
            "The pool's engine is not in the remote, or failed this host's checks."
        )

    async def _download(self, files: contextlib.AsyncExitStack) -> Download | None:
        def on_progress(fraction: float) -> None:
            if not self._is_racing:
                self._progress.doing("downloading", fraction)

        return await self._link.download(self._job, self._driver, files, on_progress)


def _start(stack: contextlib.AsyncExitStack, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    task = asyncio.create_task(work)
    stack.push_async_callback(_stop, task)
    return task


async def _stop(task: asyncio.Task[Any]) -> None:
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
