"""Keeps this host's report in the remote: written when it changes, and at an interval."""

import asyncio
import time
from collections.abc import Callable, Iterable

import msgspec

from trtd.base.concurrency import Wakeup, in_thread
from trtd.config.fleet import Remote
from trtd.config.schema import CurrentConfig
from trtd.controller.retries import RetryTracker
from trtd.controller.subscriber import Subscriber
from trtd.fleet import reports
from trtd.fleet.cache import open_bucket
from trtd.status.report import Report

SHORTEST_GAP = 5.0  # A thousand hosts that are all building must not swamp the remote.


class HostReporter(Subscriber):
    def __init__(
        self, config: CurrentConfig, report: Callable[[], Report], on_change: Callable[[], None]
    ) -> None:
        self._config = config
        self._report = report
        self._retries = RetryTracker(on_change)
        self._wakeup = Wakeup()
        self._writing = asyncio.Lock()
        self._written: tuple[Remote, bytes] | None = None
        self._due_at = 0.0

    def notify(self) -> None:
        self._wakeup.set()

    async def run(self) -> None:
        while True:
            await self.finish()
            if remote := self._remote():
                await asyncio.sleep(min(SHORTEST_GAP, remote.report_interval))
            await self._wakeup.wait(max(self._due_at - time.monotonic(), 0) if remote else None)

    async def finish(self) -> None:
        async with self._writing:
            with self._retries.attempt("report", "This host's report for `status --fleet`"):
                if remote := self._remote():
                    await self._write(remote)

    def notes(self) -> Iterable[str]:
        return self._retries.summary()

    def _remote(self) -> Remote | None:
        remote = self._config().remote
        return remote if remote and remote.report else None

    async def _write(self, remote: Remote) -> None:
        content = msgspec.json.encode(reports.summarise(self._report(), remote.report_interval))
        if (remote, content) == self._written and time.monotonic() < self._due_at:
            return
        self._written, self._due_at = None, time.monotonic() + remote.report_interval
        bucket = await in_thread(open_bucket, remote)
        name = f"{reports.FOLDER}/{reports.host_name(remote)}{reports.SUFFIX}"
        await bucket.write_small(name, content)
        self._written = (remote, content)
