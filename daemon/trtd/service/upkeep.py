"""Keeps the watches, the host's readings and trtd's own folders from going bad unnoticed."""

import asyncio
from collections.abc import Iterable
from functools import partial

from trtd.concurrency import in_thread
from trtd.control.server import ControlServer
from trtd.errors import ConfigError, TrtdError
from trtd.logs import log
from trtd.models.watching import Watcher
from trtd.service.audit import Auditor
from trtd.service.parts import Parts
from trtd.store import slots
from trtd.store.locks import Locks

FIRST_RETRY = 1.0


class Upkeep:
    def __init__(
        self, parts: Parts, auditor: Auditor, locks: Locks, control: ControlServer
    ) -> None:
        self._parts = parts
        self._auditor = auditor
        self._locks = locks
        self._control = control
        self._watching = asyncio.Lock()
        loop = asyncio.get_running_loop()
        self._watcher = Watcher(partial(loop.call_soon_threadsafe, parts.catalogue.hurry))

    def notes(self) -> Iterable[str]:
        return filter(None, [self._watcher.problem])

    async def watch(self) -> None:
        async with self._watching:
            config = self._parts.config
            await in_thread(self._watcher.watch, [config.models_dir, *config.watch.allowed_roots])

    async def close(self) -> None:
        await in_thread(self._watcher.stop)

    async def rescan(self) -> None:
        parts = self._parts
        while True:
            await parts.rescan_bell.wait(parts.config.watch.rescan)
            try:
                await self._repair()
            except (ConfigError, OSError) as error:
                log.warning("cannot restore trtd's folders", error=str(error))
            await self.watch()
            parts.catalogue.hurry()
            parts.host_bell.ring()

    async def probe_on_demand(self) -> None:
        """Apart from the rescan, so that a probe that hangs does not stop the scans."""
        survey, delay = self._parts.survey, FIRST_RETRY
        while True:
            # Most problems pass in seconds, as an upgrade does; a rescan may be far off.
            troubled = any(target.problem for target in survey.targets.values())
            await self._parts.host_bell.wait(delay if troubled else None)
            delay = min(2 * delay, self._parts.config.watch.rescan) if troubled else FIRST_RETRY
            await survey.probe_if_changed()

    async def _repair(self) -> None:
        parts = self._parts
        await in_thread(parts.layout.prepare)
        await in_thread(parts.history.reopen_if_lost)
        if self._locks.are_intact:
            await self._notice_changed_links()
            return
        log.warning("trtd's folders were deleted; making them again")
        if holder := self._locks.acquire():
            raise TrtdError(f"Another trtd (pid {holder.pid}) has taken over {holder.folder}.")
        await self._control.listen()
        parts.board.save_all_records()
        parts.learned.save_all()
        await self._auditor.audit()

    async def _notice_changed_links(self) -> None:
        """Reading links is cheap enough for every rescan; reading entries is the audit's job."""
        parts = self._parts
        on_disk = await in_thread(slots.published, parts.layout)
        states = parts.board.everything()
        if on_disk != {state.slot: state.published.id for state in states if state.published}:
            await self._auditor.read_slots()
            parts.mark()
