"""Where an entry comes from: the remote, else the pool, else a build on this host."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from trtd.base import disk
from trtd.base.audience import Audience
from trtd.base.concurrency import in_thread, stop_task
from trtd.builds.environment import BuildEnvironment
from trtd.builds.job_status import JobStatus
from trtd.builds.runner import Job
from trtd.config.schema import CurrentConfig
from trtd.controller.jobs import BuildHere
from trtd.fleet.errors import KEYS, NO_KEYS, POOL, STAYS_HERE, FleetUnavailable, FleetWarnings
from trtd.fleet.pool.client import PoolClient
from trtd.fleet.remote import Download, RemoteClient, RemoteProgress
from trtd.fleet.validation import NO_DRIVER
from trtd.launcher.errors import TryLater
from trtd.store.entries import Entry

T = TypeVar("T")
UntilSettled = Callable[[], Awaitable[None]]

# How long the remote may hold up a build.
TIMEOUT = 9.0


class EngineResolver:
    def __init__(
        self,
        config: CurrentConfig,
        builds: BuildEnvironment,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self.warnings = FleetWarnings(on_change)
        self.pool = PoolClient(config, builds.layout, self.warnings)
        self._config = config
        self._builds = builds
        self._on_change = on_change
        self._link: RemoteClient | None = None
        self._key_stamp: disk.Stamp | None = None  # A key may be replaced in its file.

    def link(self) -> RemoteClient | None:
        """To the remote that is configured now. Warnings about an earlier one are dropped."""
        if not (remote := self._config().shared_remote):
            self.warnings.keep_only(())
            self._link = None
            return None
        key_stamp = disk.stamp(remote.signing_key) if remote.signing_key else None
        if not self._link or (self._link.remote, self._key_stamp) != (remote, key_stamp):
            self._key_stamp = key_stamp
            self.warnings.keep_only({POOL})
            self._link = RemoteClient(remote, self._builds, self.warnings)
            if self._link.keyring.takes_nothing:
                self.warnings.note(KEYS, NO_KEYS)
        return self._link

    def may_leave(self, readers: Audience | None) -> bool:
        """trtd cannot tell who reads a remote, so by default it gets only what all may read."""
        remote = self._config().shared_remote
        return bool(remote and (remote.share_private or (readers and readers.is_everyone)))

    async def may_share(self, job: Job) -> bool:
        """For a command with no daemon, which would know its model's audience already."""
        place = self._builds.layout.engines_dir
        return self.may_leave(await in_thread(job.spec.model.audience_in, place))

    async def share_now(self, entry: Entry, status: JobStatus) -> None:
        """For a command with no daemon, which cannot retry in the background."""
        if (link := self.link()) and link.is_pending(entry):
            status.report("uploading")
            with contextlib.suppress(FleetUnavailable):  # It is logged, and the engine is good.
                await link.share(entry)

    async def obtain(
        self,
        job: Job,
        build_here: BuildHere,
        needs_this_driver: bool = False,
        until_settled: UntilSettled | None = None,  # None for a file named by a user.
        may_leave: bool | None = None,  # Whether the model may be sent to the pool, if known.
    ) -> Entry:
        if may_leave is None:
            may_leave = await self.may_share(job)
        if job.spec.recipe.partition:  # Only cut here. Its pieces are jobs of their own.
            return await build_here()
        lack = "no other host has supplied the engine"
        if self._config().pool and not may_leave:
            lack = f"its model is private, so it {STAYS_HERE}".rstrip(".")
        if (link := self.link()) and link.keyring.takes_nothing:
            lack = NO_KEYS.rstrip(".")
        elif link:
            progress = RemoteProgress(job.status, self._on_change)
            driver = self._driver_for(job, needs_this_driver)
            fetch = _Fetch(
                job,
                build_here,
                driver,
                until_settled,
                may_leave,
                self._config,
                link,
                self.pool,
                progress,
            )
            try:
                if entry := await fetch.run():
                    return entry
            except FleetUnavailable as error:
                lack = str(error).rstrip(".")
            progress.queued()
            build_here = fetch.build_here
        if not self._config().workers.local_builds:
            raise TryLater(f"workers.local_builds is false, and {lack[0].lower()}{lack[1:]}")
        return await build_here()

    def _driver_for(self, job: Job, needs_this_driver: bool) -> str | None:
        # A stored entry was rejected, so fetching the same one again would loop.
        passed_over = not job.afresh and any(self._builds.entries.good(job.spec.key))
        if needs_this_driver or passed_over:
            return job.spec.target.driver or NO_DRIVER
        return None


@dataclass
class _Fetch:
    """One job's attempt to get its entry from other hosts: from the remote, then the pool."""

    job: Job
    build: BuildHere
    driver: str | None  # If set, only an entry built with this one will do.
    until_settled: UntilSettled | None
    may_leave: bool
    config: CurrentConfig
    link: RemoteClient
    pool: PoolClient
    progress: RemoteProgress
    is_racing: bool = False  # The local build then reports the job's progress.

    async def run(self) -> Entry | None:
        entry = None if self.job.afresh else await self._from_the_remote()
        if not entry and self.config().pool and self.may_leave:
            return await self._from_the_pool()
        return entry

    async def build_here(self) -> Entry:
        entry = await self.build()
        if self.job.afresh or self.driver:
            await self.link.mark_as_replacement(entry)
        return entry

    async def _from_the_remote(self) -> Entry | None:
        self.progress.queued("looking in the remote")
        async with contextlib.AsyncExitStack() as files, contextlib.AsyncExitStack() as tasks:
            download = _start(tasks, self._download(files))
            await asyncio.wait([download], timeout=TIMEOUT)
            is_slow = not download.done() and self.config().workers.local_builds
            if is_slow and (built := await self._build_beside(download)):
                return built
            found = await download
            # A rebuild may have been asked for meanwhile.
            if not found or self.job.afresh:
                return None
            return await self.link.adopt(self.job, found)

    async def _build_beside(self, download: asyncio.Task[Download | None]) -> Entry | None:
        """Build while the download goes on. Returns None if the download ends first."""
        self.link.note_slowness()
        self.progress.queued()
        self.is_racing = True
        async with contextlib.AsyncExitStack() as tasks:
            build = _start(tasks, self.build_here())
            await asyncio.wait([download, build], return_when=asyncio.FIRST_COMPLETED)
            if build.done() and not build.exception():
                return build.result()
            await asyncio.wait([download])  # A host that cannot build can still download.
            if download.exception() or not download.result():
                return await build
        self.is_racing = False
        return None

    async def _from_the_pool(self) -> Entry:
        if self.until_settled:
            self.progress.queued("waiting for its files to settle")
            await self.until_settled()
        answers = self.pool.ask(self.link, self.job, self.driver, self.progress)
        async with contextlib.aclosing(answers):
            async for _ in answers:
                async with contextlib.AsyncExitStack() as files:
                    found = await self._download(files)
                    if found and (entry := await self.link.adopt(self.job, found)):
                        return entry
        raise FleetUnavailable(
            "The pool's engine is not in the remote, or failed this host's checks."
        )

    async def _download(self, files: contextlib.AsyncExitStack) -> Download | None:
        def on_progress(fraction: float) -> None:
            if not self.is_racing:
                self.progress.doing("downloading", fraction)

        return await self.link.download(self.job, self.driver, files, on_progress)


def _start(stack: contextlib.AsyncExitStack, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    task = asyncio.create_task(work)
    stack.push_async_callback(stop_task, task)
    return task
