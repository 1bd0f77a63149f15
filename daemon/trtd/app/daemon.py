"""Starts and stops the daemon's loops."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from trtd.app.commands import Commands
from trtd.app.resync import Resync
from trtd.app.schedule import Schedule
from trtd.base.errors import TrtdError
from trtd.base.logs import log
from trtd.config.schema import CurrentConfig
from trtd.control.server import ControlServer
from trtd.controller.audit import Auditor
from trtd.controller.failures import Failures
from trtd.controller.garbage_collector import GarbageCollector
from trtd.controller.reconciler import Reconciler
from trtd.controller.reporter import Reporter
from trtd.controller.subscriber import Subscriber
from trtd.metrics.endpoint import Endpoint
from trtd.watch.catalogue import Catalogue


@dataclass
class Daemon:
    config: CurrentConfig
    catalogue: Catalogue
    failures: Failures
    reconciler: Reconciler
    auditor: Auditor
    collector: GarbageCollector
    reporter: Reporter
    commands: Commands
    control: ControlServer
    resync: Resync
    schedule: Schedule
    metrics: Endpoint
    subscribers: Sequence[Subscriber]
    loops: Sequence[Callable[[], Coroutine[Any, Any, None]]]
    tasks: asyncio.TaskGroup
    once: bool

    async def start(self, with_loops: bool) -> None:
        await self.control.listen()
        await self.resync.watch()
        await self.auditor.look()
        await self.auditor.catalogue.read_unchanged()
        await self.commands.rollback.restore_lost_pins()
        self.reporter.restore_rows()
        await self.auditor.conclude()
        for loop in self.loops if with_loops else ():
            self.tasks.create_task(loop())
        if not self.once:
            self.schedule.follow(self.config().audit.schedule)
            await self.metrics.follow()
        self.commands.started.set()

    async def finish(self) -> None:
        """What `run --once` does last, since nothing runs in the background after it."""
        with contextlib.suppress(OSError):
            await self.commands.until_read()  # Until then, the collector would evict nothing.
            await self.collector.collect()
        await self.finish_subscribers()

    async def finish_subscribers(self) -> None:
        await self.reconciler.catch_up()
        for subscriber in self.subscribers:
            await subscriber.finish()

    def reload_on(self, asked: asyncio.Event) -> None:
        """It may have been asked for during the start, after the configuration was read."""

        async def reload_when_asked() -> None:
            while await asked.wait():
                asked.clear()
                try:
                    await self.commands.reload()
                except (TrtdError, OSError) as error:
                    log.error("reload refused", error=str(error))

        self.tasks.create_task(reload_when_asked())

    def stop_timers(self) -> None:
        """Before the task group closes, after which nothing may start a task in it."""
        self.schedule.stop()
        self.catalogue.stop()

    async def close(self) -> None:
        await self.control.close()
        await self.metrics.close()
        await self.resync.close()
        if self.commands.started.is_set():
            await self.collector.keeper.save_all()
            await self.reporter.save()
