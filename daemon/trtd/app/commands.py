"""What the daemon does for each command that reaches it through the control socket."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from trtd.base import disk
from trtd.base.concurrency import in_thread
from trtd.base.errors import TrtdError
from trtd.base.logs import log
from trtd.builds.queue import Queue
from trtd.control import messages
from trtd.controller.audit import Auditor
from trtd.controller.decide import Build, Check, Fail, LoadTest, Publish
from trtd.controller.desired import Unread
from trtd.controller.dirty import DirtyModels
from trtd.controller.failures import Failures
from trtd.controller.garbage_collector import GarbageCollector
from trtd.controller.on_demand import OnDemand
from trtd.controller.reconciler import Reconciler
from trtd.controller.reporter import Reporter
from trtd.controller.rollback import Rollback
from trtd.controller.slot_table import ForcedRebuild, SlotState, SlotTable
from trtd.sources.poller import SourcePoller
from trtd.status.report import Report
from trtd.status.selection import select
from trtd.status.versions import summarise
from trtd.store.entries import Entries
from trtd.store.layout import Layout
from trtd.store.records import LearnedProfiles
from trtd.watch.catalogue import Catalogue

POLL = 0.02


@dataclass
class Commands:
    layout: Layout
    entries: Entries
    queue: Queue
    dirty: DirtyModels
    table: SlotTable
    catalogue: Catalogue
    failures: Failures
    learned: LearnedProfiles
    reconciler: Reconciler
    auditor: Auditor
    collector: GarbageCollector
    reporter: Reporter
    rollback: Rollback
    on_demand: OnDemand
    sources: SourcePoller
    reload: Callable[[], Awaitable[None]]

    def __post_init__(self) -> None:
        self.started = asyncio.Event()  # Until then the table is incomplete, so commands wait.

    async def handle(self, request: messages.Request) -> object:
        """Commands that act on slots answer with a report of the slots that they changed."""
        await self.started.wait()
        await self.reconciler.catch_up()
        match request:
            case messages.Status():
                if request.refresh:
                    await self.auditor.look()
                    await self.reconciler.catch_up()
                    if not self._names_known_models(request.selection):
                        await self.sources.until_fetched(request.selection.selectors)
                        await self.reconciler.catch_up()
                return self.reporter.report(self.select(request.selection))
            case messages.Audit():
                await self.sources.poll_all()
                await self.auditor.audit(request.deep)
                await self._until(lambda s: not _is_doing(s, LoadTest) and _is_read(s))
                return await self._report(list(self.table))
            case messages.Rebuild():
                return await self._changed(await self._rebuild(request))
            case messages.Cancel():
                return await self._changed(self._cancel(request.selection))
            case messages.Rollback():
                return await self._rollback(request)
            case messages.Unpin():
                return await self._unpin(request.selection)
            case messages.History():
                versions = self.rollback.ledger.by_model.get(request.model)
                return summarise(versions, request.target) if versions else []
            case messages.Accept():
                return await self._changed(await self.accept(request))
            case messages.Pause():
                self._pause(request.paused)
            case messages.Reload():
                await self.reload()
            case messages.Collect():
                return await self.collect(request)
            case messages.ShapeRequest():
                await self.on_demand.await_reading(request)
                await self.reconciler.catch_up()
                return self.on_demand.answer(request)
            case messages.Used():
                self.learned.note_use(request.target, request.model, request.profile)
                return None
        return await self._report([])

    def select(self, selection: messages.Selection) -> list[SlotState]:
        states = {state.slot: state for state in self.table}
        return [states[slot] for slot in select(states, selection.selectors, selection.target)]

    async def until_read(self) -> None:
        await self._until(_is_read)

    async def collect(self, request: messages.Collect) -> messages.Collected:
        await self.catalogue.scan()
        await self.until_read()
        return await self.collector.collect(request.dry_run, request.retire)

    async def accept(self, request: messages.Accept) -> list[SlotState]:
        """Takes in the slots that are still building that version, so that all change together."""
        chosen = [
            state
            for state in self.select(request.selection)
            if state.slot.model in request.versions and not state.record.pin
            if not (state.row and state.row.is_good)
        ]
        for state in chosen:
            version, kinds = request.versions[state.slot.model], request.kinds[state.slot.model]
            before = state.record.accepted_for if state.record.accepted == version else ()
            self.table.record(state, accepted=version, accepted_for=(*before, *kinds))
            self.dirty.mark(state.slot.model)
            log.info("accepted", slot=str(state.slot))
        for model in {state.slot.model for state in chosen}:
            if "rejected" in request.kinds[model]:
                self.rollback.note_accepted(model, request.versions[model])
        await self._until(lambda state: not isinstance(state.action, Publish), chosen)
        return [state for state in chosen if not state.is_retiring]

    def _names_known_models(self, selection: messages.Selection) -> bool:
        """Waiting for these need not wait for another model's download."""
        known = {name for s in self.table for name in (s.slot.model, s.slot.label)}
        return bool(selection.selectors) and known.issuperset(selection.selectors)

    async def _changed(self, states: list[SlotState]) -> Report:
        for state in states:
            self.dirty.mark(state.slot.model)
        await self.reconciler.catch_up()
        return await self._report(states)

    async def _report(self, states: list[SlotState]) -> Report:
        await self.reporter.save()  # So that no reader of the stored report sees an older one.
        return self.reporter.report(states)

    async def _until(
        self, holds: Callable[[SlotState], bool], states: list[SlotState] | None = None
    ) -> None:
        await self.reconciler.catch_up()
        while not all(map(holds, self.table if states is None else states)):
            await asyncio.sleep(POLL)
            await self.reconciler.catch_up()

    async def _rebuild(self, request: messages.Rebuild) -> list[SlotState]:
        await self.auditor.look()
        await self._until(lambda s: _is_read(s) and not s.publishing)
        chosen = [
            state
            for state in self.select(request.selection)
            if state.row and not state.row.retiring
            if request.only in (None, state.row.state, state.row.serving)
            or (request.only == "failed" and _is_doing(state, Fail))
        ]
        # What a slot must go on serving is built again only if it has no engine that works.
        owed = [s.served for s in chosen if s.served and isinstance(s.served.action, Fail)]
        owed = [served for served in owed if served.source]
        resting = [s for s in chosen if s.record.pin and not isinstance(s.action, Fail)]
        if pinned := [state for state in resting if state.served not in owed]:
            if request.selection.selectors:
                label = pinned[0].slot.label
                raise TrtdError(f"{label} is pinned. Run `trtd unpin {label}` first.")
            chosen = [state for state in chosen if state not in pinned]
        following = [state for state in chosen if state not in resting]
        for state in _with_pieces([*following, *owed]):
            self.reconciler.shape_jobs.retry(state.slot)
            state.cancelled = None
            if spec := state.spec:
                past = {*self.entries.ids(spec.key), *filter(None, [state.candidate])}
                state.forced = ForcedRebuild(spec.key, frozenset(past), request.retune)
                state.action = Build(spec.key)  # Reset, so that a repeated failure is logged.
                self.failures.forget(spec.key)
        return chosen

    def _cancel(self, selection: messages.Selection) -> list[SlotState]:
        chosen = [
            state
            for state in self.select(selection)
            if self.reconciler.shape_jobs.cancel(state.slot)
            or any(map(self._has_work, state.lanes))
        ]
        for state in _with_pieces([lane for each in chosen for lane in each.lanes]):
            if state.spec and self._has_work(state):
                state.cancelled, state.forced = state.spec.key, None
        for state in chosen:  # While a model waits to be cut again, it lists no pieces.
            for slot, piece in self.table.pieces_of(state.slot.model).items():
                if slot.target == state.slot.target:
                    piece.forced = None
        return chosen

    def _has_work(self, state: SlotState) -> bool:
        if not state.spec:
            return False
        retrying = state.spec.key in self.failures.by_step
        waiting = retrying and state.row and state.row.state == "waiting"
        at_work = bool(waiting) or isinstance(state.action, Build | Check)
        return at_work or any(map(self._has_work, state.pieces))

    async def _rollback(self, request: messages.Rollback) -> messages.Moves:
        """Answers before any build that it needs has ended."""
        await in_thread(self.rollback.history.recover)
        chosen = self.select(request.selection)
        await self._changed(chosen)
        await self._until(lambda state: not state.publishing, chosen)
        destinations = self.rollback.plan(chosen, request.to, request.force)
        if not request.dry_run:
            self.rollback.carry_out(destinations)
            await self._changed(chosen)
            await self.collector.keeper.save_all()
        return messages.Moves([each.as_move() for each in destinations])

    async def _unpin(self, selection: messages.Selection) -> messages.Unpinned:
        await self.auditor.look()  # A fix may have been delivered a moment ago.
        await self.reconciler.catch_up()
        pinned = [state for state in self.select(selection) if state.record.pin]
        await self._until(lambda state: _is_read(state) and not state.publishing, pinned)
        for state in pinned:
            self.rollback.unpin(state)
            log.info("unpinned", slot=str(state.slot))
        await self._changed(pinned)
        await self.collector.keeper.save_all()
        return self.rollback.after_unpin(pinned)

    def _pause(self, paused: bool) -> None:
        marker = self.layout.paused
        if paused:
            disk.replace_file(marker, b"", marker.parent)
        else:
            marker.unlink(missing_ok=True)
        self.queue.paused = paused
        self.queue.reconsider()
        log.info("paused" if paused else "resumed")


def _with_pieces(states: list[SlotState]) -> list[SlotState]:
    return [*states, *(piece for state in states for piece in state.pieces)]


def _is_doing(state: SlotState, step: type) -> bool:
    return any(isinstance(lane.action, step) for lane in state.lanes)


def _is_read(state: SlotState) -> bool:
    return not isinstance(state.desired, Unread) or state.desired.stuck
