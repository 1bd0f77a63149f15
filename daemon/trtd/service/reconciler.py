"""The one loop. Everything else only marks models dirty; this looks again, decides and acts."""

import asyncio
import time
from collections.abc import Callable, Collection
from dataclasses import replace

from trtd.builds.outcomes import Setback, Superseded, TryLater
from trtd.builds.ticket import Urgency
from trtd.models.reading import InFlux, Reading
from trtd.recipes.orders import Order
from trtd.service import pieces, rows, staleness
from trtd.service.board import SlotState
from trtd.service.decide import (
    Action,
    Build,
    Check,
    Fail,
    Leave,
    LoadTest,
    Publish,
    Step,
    View,
    Wait,
    decide,
)
from trtd.service.jobs import Jobs
from trtd.service.parts import Parts
from trtd.service.piece_slots import doubt_graphs, is_needed_by, piece_slots
from trtd.service.publishing import publish
from trtd.service.views import ASKED_FOR, Sight, Viewer
from trtd.service.wants import Removed, Unread, Want
from trtd.store.entries import Damaged
from trtd.store.layout import Slot

# How long the loop may work before it lets commands be answered.
SLICE = 0.02
IDLE_TICK = 10.0
WINDOW_POLL = 30.0
NOT_ASKED_FOR = Wait("this run was not asked for it")


class Reconciler:
    def __init__(self, parts: Parts, tasks: asyncio.TaskGroup, once: bool) -> None:
        self.jobs = Jobs(
            parts.pipeline,
            parts.queue,
            parts.load_tests,
            parts.failures,
            parts.journal,
            tasks,
            self._step_ended,
        )
        self.on_pass: list[Callable[[], None]] = []  # After each pass that looked at a slot.
        self.on_tick: list[Callable[[], None]] = []  # At least every IDLE_TICK.
        self._parts = parts
        self._tasks = tasks
        self._heeds_window = not once
        self._scope: Collection[Slot] | None = () if once else None
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def work_on(self, slots: Collection[Slot] | None) -> None:
        """For `run --once`, which acts on nothing until it knows its slots. None means all."""
        self._scope = slots
        for state in self._parts.board.everything():
            state.action = Leave()  # So that a failure is news.
        self._parts.mark()

    async def run(self) -> None:
        while True:
            await self.catch_up()
            for tick in self.on_tick:
                tick()
            await self._parts.dirty.bell.wait(IDLE_TICK)

    async def catch_up(self) -> None:
        """Return once every row reflects all that is known."""
        dirty = self._parts.dirty
        had_work, rested_at = bool(dirty.models), time.monotonic()
        while dirty.models:
            self._reconcile(dirty.take())
            if time.monotonic() - rested_at > SLICE:
                await asyncio.sleep(0)
                rested_at = time.monotonic()
        # A renamed model's build is unclaimed until its new name has been read.
        if self.jobs.has_unclaimed and not self._parts.catalogue.is_catching_up:
            self.jobs.cancel_unclaimed()
        if had_work:
            for listener in self.on_pass:
                listener()

    def _reconcile(self, name: str) -> None:
        parts = self._parts
        tracked = parts.catalogue.models.get(name)
        reading, settles_at = (tracked.reading, tracked.settles_at) if tracked else (None, 0.0)
        own = self._set_wants(parts.board.of_model(name), parts.wants(name))
        cut = piece_slots(parts, name, self._viewer())
        hidden = self._set_wants(parts.board.pieces_of(name), cut.wants)
        for state in own:
            state.pieces = tuple(map(parts.board.state, cut.needed_by.get(state, ())))
        # Pieces first, since what their model does next depends on how far they have got.
        wake_at = [self._settle(state, reading, settles_at) for state in (*hidden, *own)]
        self._wake(name, min(filter(None, wake_at), default=None))

    def _set_wants(self, states: dict[Slot, SlotState], wants: dict[Slot, Want]) -> list[SlotState]:
        """Returns the slots that are free to take a step."""
        board = self._parts.board
        for slot in states.keys() - wants.keys():
            if not states[slot].publishing:
                self.jobs.release(states[slot])
                board.drop(states[slot])
        free = [state for state in map(board.state, wants) if not state.publishing]
        for state in free:
            self._set_want(state, wants[state.slot])
        return free

    def _viewer(self) -> Viewer:
        parts = self._parts
        failures = parts.failures.by_step
        return Viewer(parts.config, parts.entries, parts.load_tests, failures, self._heeds_window)

    def _set_want(self, state: SlotState, want: Want) -> None:
        state.want = want
        if isinstance(want, Order):
            if state.forced and state.forced.key != want.key:
                state.forced = None
            if state.cancelled != want.key:
                state.cancelled = None
            entry, driver = state.entry, want.target.driver
            # A driver where there was none is no change, but the next one will be.
            if entry and driver and not staleness.driver_of(entry, state.record):
                self._parts.board.try_to_record(state, driver=(entry.id, driver))
        if not isinstance(want, Removed | Unread):
            self._parts.board.try_to_record(state, removed_at=None)

    def _settle(self, state: SlotState, reading: Reading | None, settles_at: float) -> float | None:
        """Take one slot's next step, and return when to look at it again."""
        parts, now, before = self._parts, time.monotonic(), state.action
        sight, action = self._decide(state, settles_at, now)
        in_scope = self._is_in_scope(state.slot)
        state.action = NOT_ASKED_FOR if isinstance(action, Step) and not in_scope else action
        state.candidate = sight.view.candidate.id if sight.view.candidate else None
        state.cause = ASKED_FOR if state.forced else sight.stale
        target = parts.survey.targets.get(state.slot.target)
        state.row = rows.row_for(state, sight, target, reading, parts.layout)
        self._act(state, reading)
        if isinstance(state.action, Fail) and state.action != before and in_scope:
            parts.journal.failed(state, state.action.message)
        if isinstance(state.action, Wait) and state.action.until:
            return state.action.until
        return now + WINDOW_POLL if parts.config.workers.window and sight.stale else None

    def _decide(self, state: SlotState, settles_at: float, now: float) -> tuple[Sight, Action]:
        order = state.order
        is_building = bool(order and self.jobs.has_started(order.key))
        try:
            sight = self._viewer().look(state, settles_at, is_building)
        except OSError as error:  # Not knowing is not staleness.
            state.want = Unread(f"cannot read the store: {error.strerror}", stuck=True)
            return Sight(View(state.slot)), Wait(state.want.reason, now + IDLE_TICK, stuck=True)
        progress = pieces.progress(state.pieces, sight.view.candidate == state.published)
        action = decide(state.want, sight.view, now, progress.wait)
        if order and self.jobs.is_finishing(state, order.key, action):
            action = Build(order.key)
        return replace(sight, notes=(*sight.notes, *progress.notes)), action

    def _is_in_scope(self, slot: Slot) -> bool:
        scope = self._scope
        return scope is None or slot in scope or is_needed_by(scope, slot, self._parts.board)

    def _act(self, state: SlotState, reading: Reading | None) -> None:
        action, order = state.action, state.order
        if isinstance(action, Build | Check | LoadTest):
            assert order
            self.jobs.claim(state, action, order, _urgency(state))
            return
        # A model that is being rewritten may well come out the same, so its build goes on.
        if not isinstance(state.want, Unread | InFlux):
            self.jobs.release(state)
        if isinstance(action, Publish):
            state.publishing = True
            model = None if state.record.pin else reading
            self._tasks.create_task(self._publish(state, action, model))
        elif isinstance(action, Fail) and action.step:
            self._parts.failures.keep(action.step)
        elif isinstance(action, Leave):
            state.forced = state.cancelled = None

    async def _publish(self, state: SlotState, step: Publish, reading: Reading | None) -> None:
        self._step_ended([state], await publish(self._parts, state, step, reading))

    def _step_ended(self, states: list[SlotState], outcome: Setback | Damaged | None) -> None:
        parts = self._parts
        if isinstance(outcome, Damaged):
            parts.mark_damaged(outcome)
        elif isinstance(outcome, TryLater):
            parts.survey.doubt()
            parts.rescan_bell.ring()
        for state in states:
            if isinstance(outcome, Superseded):
                parts.catalogue.distrust(state.slot.model)
                if state.slot.is_piece:
                    self._tasks.create_task(doubt_graphs(parts, state.slot.owner))
            parts.dirty.mark(state.slot.model)

    def _wake(self, name: str, at: float | None) -> None:
        if timer := self._timers.pop(name, None):
            timer.cancel()
        if at is not None:
            self._timers[name] = asyncio.get_running_loop().call_at(
                at, self._parts.dirty.mark, name
            )


def _urgency(state: SlotState) -> Urgency:
    if state.forced:
        return Urgency.ASKED_FOR
    return Urgency.STALE if state.row and state.row.loadable else Urgency.NOTHING_LOADABLE
