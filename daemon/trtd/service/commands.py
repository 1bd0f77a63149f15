"""What the daemon does for each command that reaches it through the control socket."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from trtd import disk
from trtd.control import messages
from trtd.errors import TrtdError
from trtd.logs import log
from trtd.service import demands, rollback
from trtd.service.audit import Auditor
from trtd.service.board import Forced, SlotState
from trtd.service.decide import Build, Check, LoadTest, Publish
from trtd.service.housekeeping import Housekeeper
from trtd.service.parts import Parts
from trtd.service.reconciler import Reconciler
from trtd.service.reporting import Reporter
from trtd.service.wants import Unread
from trtd.status.report import Report
from trtd.status.selection import select

POLL = 0.02


@dataclass
class Commands:
    parts: Parts
    reconciler: Reconciler
    auditor: Auditor
    housekeeper: Housekeeper
    reporter: Reporter
    reload: Callable[[], Awaitable[None]]

    async def handle(self, request: messages.Request) -> object:
        """Commands that act on slots answer with a report of the slots that they changed."""
        await self.reconciler.catch_up()
        match request:
            case messages.Status():
                if request.refresh:
                    await self.auditor.look()
                    await self.reconciler.catch_up()
                return self.reporter.report(self.select(request.selection))
            case messages.Audit():
                await self.auditor.audit(request.deep)
                await self._until(lambda s: not isinstance(s.action, LoadTest) and _is_read(s))
                return await self._report(list(self.parts.board))
            case messages.Rebuild():
                return await self._changed(await self._rebuild(request))
            case messages.Cancel():
                return await self._changed(self._cancel(request.selection))
            case messages.Rollback():
                return await self._changed(await self._rollback(request))
            case messages.Unpin():
                return await self._changed(self._unpin(request.selection))
            case messages.Pause():
                self._pause(request.paused)
            case messages.Reload():
                await self.reload()
            case messages.Collect():
                await self.parts.catalogue.scan()
                await self.until_read()
                return await self.housekeeper.collect(request.dry_run, request.retire)
            case messages.Demand():
                await demands.await_reading(self.parts.catalogue, request)
                await self.reconciler.catch_up()
                return demands.answer(self.parts, request)
            case messages.Used():
                self.parts.learned.note_use(request.target, request.model, request.profile)
                return None
        return await self._report([])

    def select(self, selection: messages.Selection) -> list[SlotState]:
        states = {state.slot: state for state in self.parts.board}
        return [states[slot] for slot in select(states, selection.selectors, selection.target)]

    async def until_read(self) -> None:
        await self._until(_is_read)

    async def _changed(self, states: list[SlotState]) -> Report:
        for state in states:
            self.parts.mark(state.slot.model)
        await self.reconciler.catch_up()
        return await self._report(states)

    async def _report(self, states: list[SlotState]) -> Report:
        await self.reporter.save()  # So that no reader of the stored report sees an older one.
        return self.reporter.report(states)

    async def _until(
        self, holds: Callable[[SlotState], bool], states: list[SlotState] | None = None
    ) -> None:
        await self.reconciler.catch_up()
        while not all(map(holds, self.parts.board if states is None else states)):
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
        ]
        if pinned := [state for state in chosen if state.record.pin]:
            if request.selection.selectors:
                label = pinned[0].slot.label
                raise TrtdError(f"{label} is pinned. Run `trtd unpin {label}` first.")
            chosen = [state for state in chosen if state not in pinned]
        for state in _with_pieces(chosen):
            if order := state.order:
                past = {*self.parts.entries.ids(order.key), *filter(None, [state.candidate])}
                state.forced = Forced(order.key, frozenset(past), request.retune)
                state.cancelled = None
                state.action = Build(order.key)  # So that failing again is news.
                self.parts.failures.forget(order.key)
        return chosen

    def _cancel(self, selection: messages.Selection) -> list[SlotState]:
        chosen = [state for state in self.select(selection) if self._has_work(state)]
        for state in _with_pieces(chosen):
            if state.order and self._has_work(state):
                state.cancelled, state.forced = state.order.key, None
        for state in chosen:  # While a model waits to be cut again, it lists no pieces.
            for slot, piece in self.parts.board.pieces_of(state.slot.model).items():
                if slot.target == state.slot.target:
                    piece.forced = None
        return chosen

    def _has_work(self, state: SlotState) -> bool:
        if not state.order:
            return False
        retrying = state.order.key in self.parts.failures.by_step
        waiting = retrying and state.row and state.row.state == "waiting"
        at_work = bool(waiting) or isinstance(state.action, Build | Check)
        return at_work or any(map(self._has_work, state.pieces))

    async def _rollback(self, request: messages.Rollback) -> list[SlotState]:
        chosen = self.select(request.selection)
        await self._until(lambda state: not state.publishing, chosen)
        chosen = rollback.pin_earlier(self.parts, chosen, request.force)
        await self._until(lambda state: not isinstance(state.action, Publish), chosen)
        return chosen

    def _unpin(self, selection: messages.Selection) -> list[SlotState]:
        pinned = [state for state in self.select(selection) if state.record.pin]
        for state in pinned:
            self.parts.board.record(state, pin=None)
            log.info("unpinned", slot=str(state.slot))
        return pinned

    def _pause(self, paused: bool) -> None:
        marker = self.parts.layout.paused
        if paused:
            disk.replace_file(marker, b"", marker.parent)
        else:
            marker.unlink(missing_ok=True)
        self.parts.queue.paused = paused
        self.parts.queue.reconsider()
        log.info("paused" if paused else "resumed")


def _with_pieces(states: list[SlotState]) -> list[SlotState]:
    return [*states, *(piece for state in states for piece in state.pieces)]


def _is_read(state: SlotState) -> bool:
    return not isinstance(state.want, Unread) or state.want.stuck
