"""Where an entry comes from: the remote, else the pool, else a build on this host."""

import contextlib
from collections.abc import Callable
from typing import Any

from trtd.base import disk
from trtd.base.audience import Audience
from trtd.base.concurrency import in_thread
from trtd.builds.environment import BuildEnvironment
from trtd.builds.job_status import JobStatus
from trtd.builds.runner import Job
from trtd.config.schema import CurrentConfig
from trtd.controller.jobs import BuildHere
from trtd.fleet.errors import KEYS, NO_KEYS, POOL, STAYS_HERE, FleetUnavailable, FleetWarnings
from trtd.fleet.fetch import EngineRequest, Fetch
from trtd.fleet.pool.client import PoolClient
from trtd.fleet.remote import RemoteClient, RemoteProgress
from trtd.fleet.validation import NO_DRIVER
from trtd.launcher.errors import TryLater
from trtd.store.entries import Entry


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

    async def obtain(self, job: Job, build_here: BuildHere, **options: Any) -> Entry:
        """`options` are the other fields of `EngineRequest`."""
        if "may_leave" not in options:
            options["may_leave"] = await self.may_share(job)
        request = EngineRequest(job, build_here, **options)
        if request.job.spec.recipe.partition:  # Only cut here. Its pieces are jobs of their own.
            return await request.build_here()
        lack = "no other host has supplied the engine"
        if self._config().pool and not request.may_leave:
            lack = f"its model is private, so it {STAYS_HERE}".rstrip(".")
        if (link := self.link()) and link.keyring.takes_nothing:
            lack = NO_KEYS.rstrip(".")
        elif link:
            progress = RemoteProgress(request.job.status, self._on_change)
            fetch = Fetch(
                request, self._driver_for(request), self._config, link, self.pool, progress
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

    def _driver_for(self, request: EngineRequest) -> str | None:
        job = request.job
        # A stored entry was rejected, so fetching the same one again would loop.
        passed_over = not job.afresh and any(self._builds.entries.good(job.spec.key))
        if request.needs_this_driver or passed_over:
            return job.spec.target.driver or NO_DRIVER
        return None
