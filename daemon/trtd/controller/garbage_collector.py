"""Retires the slots of removed models, and keeps the store and the logs within bounds."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from trtd.base import disk, scratch
from trtd.base.concurrency import Wakeup, in_thread
from trtd.base.errors import TrtdError
from trtd.base.logs import log
from trtd.config.schema import CurrentConfig
from trtd.control.messages import Collected
from trtd.controller.absences import Absences
from trtd.controller.decide import Build, Fail, NoOp
from trtd.controller.desired import Removed
from trtd.controller.dirty import DirtyModels
from trtd.controller.keeper import Keeper
from trtd.controller.recorder import EventRecorder
from trtd.controller.slot_table import SlotState, SlotTable
from trtd.store import eviction, slots
from trtd.store.build_times import BuildTimes
from trtd.store.entries import Entries
from trtd.store.eviction import remove_leftovers
from trtd.store.layout import Layout
from trtd.store.locks import Locks
from trtd.store.records import LearnedProfiles, Records
from trtd.watch.catalogue import Catalogue

SMALLEST_JUMP = 5.0
# Publishes come in bursts, and one pass after the burst will do.
PAUSE = 1.0
RETRY = 60.0
LOG_LIFE = 7 * 24 * 3600.0  # For a recipe that is neither stored nor wanted.


class Clock:
    """Notices when the wall clock is set forward, which makes every stored time look older."""

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()
        self._jumped_at: float | None = None  # On the monotonic clock.

    def steady_since(self) -> float:
        """The time of the last jump, or 0. The age of anything from before it is unknown."""
        before, self._offset = self._offset, time.time() - time.monotonic()
        if self._offset > before + SMALLEST_JUMP:
            self._jumped_at = time.monotonic()
        return 0.0 if self._jumped_at is None else self._jumped_at + self._offset


@dataclass
class GarbageCollector:
    config: CurrentConfig
    layout: Layout
    entries: Entries
    records: Records
    dirty: DirtyModels
    table: SlotTable
    catalogue: Catalogue
    learned: LearnedProfiles
    recorder: EventRecorder
    locks: Locks
    keeper: Keeper
    on_room_made: Callable[[], None]

    def __post_init__(self) -> None:
        self.store_bytes = 0
        self.absences = Absences(self.config, self.records, self.catalogue)
        self._wakeup = Wakeup()
        self._collecting = asyncio.Lock()
        self._clock = Clock()
        self._largest_entry = 0
        self._due_at: float | None = None  # On the monotonic clock.
        self._last_seen: object = None

    def notify(self) -> None:
        """Called after every pass, so it must cost little however many slots there are."""
        self.absences.notice()
        self._wakeup.set()

    def _has_work(self) -> bool:
        removed = [s.slot for s in self.table.everything() if isinstance(s.desired, Removed)]
        listing = self.catalogue.listing
        on_disk = (
            *map(disk.stamp, (self.layout.entries, self.keeper.sources.folder)),
            self._shortfall(),
        )
        models = (listing.mounts, listing.has_local_models)
        seen = (self._in_use(), removed, models, on_disk, self.config())
        before, self._last_seen = self._last_seen, seen
        return seen != before or (self._due_at is not None and self._due_at <= time.monotonic())

    async def run(self) -> None:
        while True:
            await self._wakeup.wait(self._due_at and max(0.0, self._due_at - time.monotonic()))
            await asyncio.sleep(PAUSE)
            try:
                if self.locks.are_intact and self._has_work():
                    await self.collect()
            except (OSError, TrtdError) as error:
                self._due_at = time.monotonic() + RETRY
                log.warning("cannot tidy the store", error=str(error))

    async def collect(self, dry_run: bool = False, retire_now: bool = False) -> Collected:
        async with self._collecting:
            if not dry_run:
                await in_thread(remove_leftovers, self.layout)
            self._require_locks()
            now, began = time.time(), time.monotonic()
            self.absences.review(self.table.models(), forget=retire_now and not dry_run)
            due = {
                state: now if retire_now else self._retires_at(state, now)
                for state in self._removed()
            }
            retired = [state for state, at in due.items() if at and at <= now]
            for state in [] if dry_run else retired:
                self._retire(state)
            if not dry_run:
                occupied = (s.slot.model for s in self.table if s not in retired)
                self.keeper.ledger.keep_only({*occupied, *self.catalogue.models})
                await self.keeper.save_all()

            stored = await in_thread(eviction.inventory, self.layout, self.entries)
            eviction.restart_future_graces(stored, self.entries, time.time())
            self._largest_entry = eviction.largest(stored)
            sources = await in_thread(eviction.kept_sources, self.keeper.sources)
            self.keeper.sources.touch(each.id for each in sources if each.used_at > time.time())
            stored += sources
            # Until every model is read, an entry that looks unused may be about to be wanted.
            unsure = self.catalogue.is_catching_up or bool(self.dirty.models)
            kept = {entry.id for entry in stored} if unsure else self._in_use()
            # A build stores its entry some time before a slot takes it.
            states = [lane for state in self.table.everything() for lane in state.lanes]
            building = {state.action.id for state in states if isinstance(state.action, Build)}
            kept |= {entry.id for entry in stored if entry.id.partition("/")[0] in building}
            shortfall, steady_since = self._shortfall(), self._clock.steady_since()
            limits = self.config().store
            reached = kept | self.keeper.reachable()
            unreached = [each for each in sources if each.id not in reached]
            rest = [each for each in stored if not each.is_source or each.id in reached]
            lack = shortfall - sum(each.size for each in unreached)
            choice = eviction.choose(rest, kept, limits, time.time(), max(lack, 0), steady_since)
            evicted = [*unreached, *choice.evict]
            evicted = evicted if dry_run else await self._evict(evicted)
            if evicted and shortfall and not dry_run:
                self.on_room_made()
            freed = sum(entry.size for entry in evicted)
            size = sum(entry.size for entry in stored) - freed
            if not dry_run:
                times = [choice.try_again_at, *(at for at in due.values() if at and at > now)]
                is_early = unsure or len(evicted) < len(unreached) + len(choice.evict)
                at = min(filter(None, [*times, now + PAUSE if is_early else None]), default=None)
                self._due_at = at and began + at - now
                self.store_bytes = size
                self._drop_leftovers({entry.id.partition("/")[0] for entry in stored})
            labels = sorted(str(state.slot) for state in retired if not state.slot.is_piece)
            engines = sum(not each.is_source for each in evicted)
            return Collected(labels, engines, freed, size, limits.max_size)

    def _require_locks(self) -> None:
        if not self.locks.are_intact:
            raise TrtdError("trtd's folders have been moved or deleted. Try again in a moment.")

    def _shortfall(self) -> int:
        too_large = self.entries.too_large
        sizes = [
            max(spec.model.size, s.entry.size if s.entry else 0, too_large.get(spec.key, 0))
            for state in self.table.everything()
            for s in state.lanes
            if (spec := s.spec) and not (s.candidate or s.pin or isinstance(s.action, Fail | NoOp))
        ]
        sizes += (size for size, _ in self.keeper.lacking.values())
        return eviction.shortfall(self.layout, max(sizes, default=0), self._largest_entry)

    def _removed(self) -> list[SlotState]:
        return [
            state
            for state in self.table.everything()
            if state.is_retiring and not state.publishing
            if state.slot.owner not in self.dirty.models
        ]

    def _retires_at(self, state: SlotState, now: float) -> float | None:
        assert isinstance(state.desired, Removed)
        if state.desired.at_once:
            return now
        # The timer restarts after a hold, so that a folder being restored has time to fill.
        since = None if self.absences.why_kept(state) else min(state.record.removed_at or now, now)
        self.table.try_to_record(state, removed_at=since)
        return since and max(since, self._clock.steady_since()) + self.config().watch.retire_after

    def _retire(self, state: SlotState) -> None:
        assert isinstance(state.desired, Removed)
        if state.published:
            self.entries.touch(state.published.id)
        slots.withdraw(self.layout, state.slot)
        self.recorder.retired(state, state.desired.reason)
        state.published = None
        self.table.try_to_record(state, only_exported=False)
        self.dirty.mark(state.slot.model)

    def _in_use(self) -> set[str]:
        """Entries that are published, pinned, about to be published, or that failed the gate.

        And the sources of those.
        """
        ids: set[str | None] = {*self.keeper.in_use()}
        for state in self.table.everything():
            ids |= {state.record.pin, state.published.id if state.published else None}
            ids.update(lane.candidate for lane in state.lanes)
        return set(filter(None, ids))

    async def _evict(self, chosen: list[eviction.StoredEntry]) -> list[eviction.StoredEntry]:
        if not chosen:
            return []
        self._require_locks()
        # No await between choosing and moving, so no slot can take an entry meanwhile. They go
        # straight into the scratch folder, since a full disk has no room for a new folder.
        trash = self.layout.scratch
        evicted = [entry for entry in chosen if self._take_out(entry, trash)]
        await in_thread(scratch.sweep, trash, files=False)
        if evicted:
            sources, size = sum(e.is_source for e in evicted), sum(e.size for e in evicted)
            log.info("evicted", entries=len(evicted) - sources, sources=sources, bytes=size)
        return evicted

    def _take_out(self, stored: eviction.StoredEntry, trash: Path) -> bool:
        if stored.is_source:
            return bool(self.keeper.sources.take_out(stored.id))
        if is_out := eviction.take_out(self.layout, stored, trash):
            self.entries.forget(stored.id)
        return is_out

    def _drop_leftovers(self, stored_keys: set[str]) -> None:
        self.catalogue.forget_unused_files()
        if self.catalogue.listing.models and not self.catalogue.listing.unseen:
            self.learned.keep_only({*self.table.models(), *self.catalogue.models})
            times = BuildTimes(self.layout, self.config().models_dir)
            times.keep_only(self.catalogue.models, LOG_LIFE)
        keys = stored_keys | {s.spec.key for s in self.table.everything() if s.spec}
        for path in self.layout.logs.glob("[0-9a-f]" * 64 + ".log"):
            if path.stem not in keys and time.time() - path.stat().st_mtime > LOG_LIFE:
                path.unlink()
