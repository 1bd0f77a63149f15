"""Periodically renews the watches, the host's readings and trtd's own folders."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from trtd.app import heap
from trtd.base import disk
from trtd.base.concurrency import Wakeup, in_thread
from trtd.base.errors import ConfigError, TrtdError
from trtd.base.logs import log
from trtd.config.schema import CurrentConfig
from trtd.control.server import ControlServer
from trtd.controller.audit import Auditor
from trtd.controller.dirty import DirtyModels
from trtd.controller.slot_table import SlotTable
from trtd.host.prober import HostProber
from trtd.launcher.folders import is_full
from trtd.store import manifest, slots
from trtd.store.entries import Damaged, Entry
from trtd.store.eviction import remove_leftovers
from trtd.store.history import History
from trtd.store.layout import Layout, Slot
from trtd.store.locks import Locks
from trtd.store.records import LearnedProfiles
from trtd.watch.catalogue import Catalogue
from trtd.watch.watcher import Watcher

FIRST_RETRY = 1.0
LOCK_CHECK = 2.0


@dataclass
class Resync:
    config: CurrentConfig
    layout: Layout
    history: History
    locks: Locks
    control: ControlServer
    dirty: DirtyModels
    table: SlotTable
    catalogue: Catalogue
    prober: HostProber
    learned: LearnedProfiles
    auditor: Auditor
    rescan_due: Wakeup
    probe_due: Wakeup
    on_rescan: Callable[[], None]

    def __post_init__(self) -> None:
        self._watching = asyncio.Lock()
        self._looking = asyncio.Lock()
        self._has_lost_folders = self._is_full = False
        loop = asyncio.get_running_loop()
        self._watcher = Watcher(partial(loop.call_soon_threadsafe, self.catalogue.request_scan))

    def notes(self) -> Iterable[str]:
        return filter(None, [self._watcher.problem])

    def problems(self) -> Iterable[str]:
        if self._is_full:
            yield f"The disk under {self.layout.state_dir} is full, so builds wait. Make room."

    async def notice_losses(self) -> None:
        """Links and sizes are cheap enough to check often; reading entries is the audit's job."""
        async with self._looking:
            held = {s.slot: s.published for s in self.table.everything() if s.published}
            if not await in_thread(_are_on_disk, self.layout, held):
                await self.auditor.read_slots()
                self.dirty.mark()

    async def watch(self) -> None:
        async with self._watching:
            config = self.config()
            await in_thread(self._watcher.watch, [config.models_dir, *config.watch.allowed_roots])

    async def close(self) -> None:
        await in_thread(self._watcher.stop)

    async def rescan(self) -> None:
        has_failed = False
        while True:
            await self._until_due(has_failed)
            try:
                await self._repair()
                has_failed = False
            except (ConfigError, OSError) as error:
                has_failed = True
                log.warning("cannot restore trtd's folders", error=str(error))
            await self.watch()
            self.catalogue.request_scan()
            self.probe_due.set()
            self.on_rescan()
            heap.trim()

    async def reprobe(self) -> None:
        """Apart from the rescan, so that a probe that hangs does not stop the scans."""
        delay = FIRST_RETRY
        while True:
            # Most problems pass in seconds, as an upgrade does; a rescan may be far off.
            failing = self.prober.has_problem
            await self.probe_due.wait(delay if failing else None)
            delay = min(2 * delay, self.config().watch.rescan) if failing else FIRST_RETRY
            await self.prober.probe_if_changed()

    async def _until_due(self, has_failed: bool) -> None:
        """Lost locks or a lost socket do not wait for the rescan. A repair that failed does."""
        due_at = time.monotonic() + self.config().watch.rescan
        while (left := due_at - time.monotonic()) > 0:
            if await self.rescan_due.wait(min(left, LOCK_CHECK)):
                return
            if not (has_failed or (self.locks.are_intact and self.control.is_reachable)):
                return

    async def _repair(self) -> None:
        await in_thread(self.layout.prepare)
        if not self.locks.are_intact and not self._lock_again():
            return
        if not self.control.is_reachable:
            log.warning("the control socket was lost; listening again")
            await self.control.listen()
        await in_thread(self.history.recover)
        if self._has_lost_folders:
            self.table.save_all_records()
            self.learned.save_all()
            self._has_lost_folders = False
            await self.auditor.audit()
        await self.notice_losses()
        self._is_full = await in_thread(is_full, self.layout.jobs)
        await in_thread(remove_leftovers, self.layout)

    def _lock_again(self) -> bool:
        if not self._has_lost_folders:
            log.warning("trtd's folders were moved or deleted; taking them again")
        self._has_lost_folders = True
        holder = self.locks.acquire()
        if holder and holder.role == "daemon":
            raise TrtdError(
                f"Another trtd (pid {holder.pid}) has taken over {holder.folder}. This one stops."
            )
        return not holder  # Any other holder is a single command, which will let go.


def _are_on_disk(layout: Layout, held: Mapping[Slot, Entry | Damaged]) -> bool:
    if slots.published(layout) != {slot: entry.id for slot, entry in held.items()}:
        return False
    entries = {entry.id: entry for entry in held.values() if isinstance(entry, Entry)}
    return all(map(_has_its_files, entries.values()))


def _has_its_files(entry: Entry) -> bool:
    stamps = {name: disk.stamp(f"{entry.folder}/{name}") for name in entry.manifest.files}
    sizes = {name: stamp.size for name, stamp in stamps.items() if stamp}
    is_whole = sizes == {name: stored.size for name, stored in entry.manifest.files.items()}
    return is_whole and bool(disk.stamp(f"{entry.folder}/{manifest.NAME}"))
