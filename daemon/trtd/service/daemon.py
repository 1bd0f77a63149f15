"""The daemon's loops: starting them, reloading their configuration, and stopping them."""

import asyncio
import contextlib
import signal
from collections.abc import Coroutine
from typing import Any

from trtd.config.loading import Origin, load
from trtd.config.schema import Config
from trtd.control.messages import Request
from trtd.control.server import ControlServer
from trtd.errors import ConfigError, TrtdError
from trtd.exports.followers import export_followers
from trtd.fleet.extra import require_extra
from trtd.fleet.follower import Fleet
from trtd.logs import log
from trtd.metrics.endpoint import Endpoint
from trtd.metrics.sources import Sources
from trtd.service.audit import Auditor
from trtd.service.commands import Commands
from trtd.service.housekeeping import Housekeeper
from trtd.service.parts import Parts
from trtd.service.pulse import Pulse
from trtd.service.reconciler import Reconciler
from trtd.service.reporting import Reporter
from trtd.service.schedule import Schedule
from trtd.service.upkeep import Upkeep
from trtd.signals import on_signal
from trtd.store.locks import Locks


class Daemon:
    def __init__(
        self, origin: Origin, parts: Parts, tasks: asyncio.TaskGroup, locks: Locks, once: bool
    ) -> None:
        self.parts = parts
        self.reconciler = Reconciler(parts, tasks, once)
        self.auditor = Auditor(parts, self.reconciler)
        self.housekeeper = Housekeeper(parts)
        self.reporter = Reporter(parts, self.reconciler, self.auditor, self.housekeeper)
        self.commands = Commands(
            parts, self.reconciler, self.auditor, self.housekeeper, self.reporter, self.reload
        )
        self.pulse = Pulse(parts, self.reconciler)
        self._metrics = Endpoint(Sources(parts, self.reporter, self.housekeeper, self.pulse))
        fleet = Fleet(parts)
        self.reconciler.jobs.obtain = fleet.obtain
        self._followers = [*export_followers(parts), fleet]
        self._origin = origin
        self._tasks = tasks
        self._once = once
        self._started = asyncio.Event()
        self._reloading = asyncio.Lock()
        self._refused_reload: str | None = None
        self._schedule = Schedule(lambda: self._spawn(self.auditor.scheduled(), "audit failed"))
        self._control = ControlServer(parts.config.state_dir, self._answer)
        self._upkeep = Upkeep(parts, self.auditor, locks, self._control)

    async def start(self) -> None:
        parts = self.parts
        parts.queue.paused = parts.layout.paused.exists() and not self._once
        self.reconciler.on_pass += [parts.report_bell.ring, self.housekeeper.notice]
        self.reporter.note_sources.append(self._upkeep.notes)
        self.reporter.problem_sources.append(lambda: filter(None, [self._refused_reload]))
        self.reporter.problem_sources.append(self._metrics.problems)
        for follower in self._followers:
            self.reconciler.on_pass.append(follower.notice)
            self.reporter.problem_sources.append(follower.problems)
            self.reporter.note_sources.append(follower.notes)
        await self._control.listen()
        await self._upkeep.watch()
        await self.auditor.look()
        self.reporter.recall()
        await self.auditor.conclude()
        for loop in (
            *(self.reconciler.run, parts.queue.run, self.housekeeper.run, self.reporter.run),
            *(parts.catalogue.scan_when_hurried, parts.catalogue.admit_arrivals),
            *(self._upkeep.rescan, self._upkeep.probe_on_demand),
            *(follower.run for follower in self._followers),
        ):
            self._tasks.create_task(loop())
        if not self._once:
            self._schedule.follow(parts.config.audit.schedule)
            await self._metrics.follow()
            self._tasks.create_task(self._metrics.run())
        self._started.set()

    async def finish(self) -> None:
        """What `run --once` does last, since nothing runs in the background after it."""
        with contextlib.suppress(OSError):
            await self.housekeeper.collect()
        await self.reconciler.catch_up()
        for follower in self._followers:
            await follower.finish()

    def stop_timers(self) -> None:
        """Before the task group closes, after which nothing may start a task in it."""
        self._schedule.stop()
        self.parts.catalogue.stop()
        on_signal(signal.SIGHUP, lambda: None)

    async def close(self) -> None:
        await self._control.close()
        await self._metrics.close()
        await self._upkeep.close()
        if self._started.is_set():
            await self.reporter.save()

    async def reload(self) -> None:
        async with self._reloading:
            try:
                config = self._reread()
            except ConfigError as error:
                self._refused_reload = f"The last reload was refused. {error}"
                self.parts.report_bell.ring()
                self.parts.dirty.bell.ring()  # Its tick renews the line in `systemctl status`.
                raise ConfigError(f"{error} The daemon keeps its old configuration.") from None
            # The host first: no model may be planned against a target that has not been probed.
            self.parts.survey.config = config
            await self.parts.survey.probe()
            self.parts.reconfigure(config)
            self._refused_reload = None
            self._schedule.follow(config.audit.schedule)
            if not self._once:
                await self._metrics.follow()
            await self._upkeep.watch()
            await self.parts.catalogue.scan()
            self.parts.mark()
            self.parts.rescan_bell.ring()
            for follower in self._followers:
                follower.notice()
            log.info("reloaded the configuration")

    def reload_on_hangup(self) -> None:
        on_signal(signal.SIGHUP, lambda: self._spawn(self.reload(), "reload refused"))

    def _reread(self) -> Config:
        config = load(self._origin)
        require_extra(config)
        for key in ("engines_dir", "state_dir"):
            if getattr(config, key) != getattr(self.parts.config, key):
                raise ConfigError(f"{key} cannot change while trtd runs. Restart it instead.")
        return config

    def _spawn(self, work: Coroutine[Any, Any, None], failure: str) -> None:
        async def reporting_errors() -> None:
            try:
                await work
            except (TrtdError, OSError) as error:
                log.error(failure, error=str(error))

        self._tasks.create_task(reporting_errors())

    async def _answer(self, request: Request) -> object:
        await self._started.wait()
        return await self.commands.handle(request)
