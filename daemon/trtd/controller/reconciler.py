"""The one loop. Everything else only marks models dirty; this looks again, decides and acts."""

import asyncio
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from msgspec import structs

from trtd.base.audience import HOW_TO_OPEN
from trtd.base.logs import report_bug
from trtd.builds.spec import ChoosingShapes, Unbuildable
from trtd.controller import pieces
from trtd.controller.audiences import Audiences
from trtd.controller.decide import (
    Action,
    Build,
    Fail,
    Hold,
    NoOp,
    Observation,
    Publish,
    Step,
    Wait,
    decide,
)
from trtd.controller.desired import DesiredState, Unread
from trtd.controller.dirty import DirtyModels
from trtd.controller.failures import Failures
from trtd.controller.holds import Holds
from trtd.controller.jobs import Jobs, Work
from trtd.controller.ledger import Ledger
from trtd.controller.observer import ASKED_FOR, Assessment, Observer
from trtd.controller.parts import Parts
from trtd.controller.planner import Planner
from trtd.controller.publisher import Publisher
from trtd.controller.recorder import EventRecorder
from trtd.controller.rows import RowBuilder, placement_of
from trtd.controller.served import ServedVersions
from trtd.controller.served_rows import kept_back, with_served
from trtd.controller.shape_jobs import ShapeJobs
from trtd.controller.slot_table import SlotState, SlotTable
from trtd.controller.timings import Timings
from trtd.models.results import BeingWritten, ReadResult
from trtd.store.layout import Slot
from trtd.watch.catalogue import Catalogue

# How long the loop may work before it lets commands be answered.
SLICE = 0.02
IDLE_TICK = 10.0
WINDOW_POLL = 30.0
NOT_ASKED_FOR = Wait("this run was not asked for it")


@dataclass
class Reconciler:
    dirty: DirtyModels
    table: SlotTable
    catalogue: Catalogue
    planner: Planner
    piece_planner: pieces.PiecePlanner
    observer: Observer
    holds: Holds
    ledger: Ledger
    served: ServedVersions
    rows: RowBuilder
    jobs: Jobs
    shape_jobs: ShapeJobs
    publisher: Publisher
    failures: Failures
    recorder: EventRecorder
    timings: Timings
    scope: Collection[Slot] | None  # The slots that may take a step. None means all.

    def __post_init__(self) -> None:
        self.on_pass: list[Callable[[], None]] = []  # After each pass that looked at a slot.
        self.on_tick: list[Callable[[], None]] = []  # At least every IDLE_TICK.
        self._ticked = asyncio.Event()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        layout, entries = self.publisher.layout, self.publisher.entries
        self._audiences = Audiences(layout, entries, self.table, self.catalogue, self.ledger)
        self._parts = Parts(self.table, self.ledger, self.holds, self._is_in_scope)

    def work_on(self, slots: Collection[Slot] | None) -> None:
        """For `run --once`, which starts with an empty scope until it knows its slots."""
        self.scope = slots
        for state in (lane for each in self.table.everything() for lane in each.lanes):
            state.action = NoOp()  # Reset, so that an earlier failure is logged.
        self.dirty.mark()

    async def run(self) -> None:
        while True:
            await self.catch_up()
            for tick in (self._ticked.set, *self.on_tick):
                tick()
            await self.dirty.wakeup.wait(IDLE_TICK)

    async def check_liveness(self) -> None:
        """Wake the loop, and return once it has finished a pass. A stuck loop never does."""
        self._ticked.clear()
        self.dirty.wakeup.set()
        await self._ticked.wait()

    async def catch_up(self) -> None:
        """Return once every row reflects all that is known."""
        self._audiences.start_once()
        had_work, yielded_at = bool(self.dirty.models), time.monotonic()
        while self.dirty.models:
            name = self.dirty.take()
            before = self._actions_of(name)
            try:
                self._reconcile(name)
            except Exception as error:
                self._fail(name, error)
            if self._actions_of(name) != before:
                for other in self._parts.waiting_beside(name):
                    self.dirty.mark(other)
            if time.monotonic() - yielded_at > SLICE:
                await asyncio.sleep(0)
                yielded_at = time.monotonic()
        # A renamed model's build is unclaimed until its new name has been read.
        if not self.catalogue.is_catching_up:
            self.jobs.cancel_unclaimed()
            self.shape_jobs.cancel_unclaimed()
        for listener in self.on_pass if had_work else ():
            listener()

    def _actions_of(self, name: str) -> list[Action]:
        return [state.action for state in self.table.of_model(name).values()]

    def _reconcile(self, name: str) -> None:
        tracked = self.catalogue.models.get(name)
        reading, settles_at = (tracked.reading, tracked.settles_at) if tracked else (None, 0.0)
        self._audiences.follow(name)
        own = self._set_desired(self.table.of_model(name), self.shape_jobs.plan(name))
        self.ledger.note_served(name, reading)
        for state, entry, key in self.served.inherit(name):
            self.table.try_to_record(state, pin=entry, pinned_key=key)
            self.recorder.history.note_pin(state.slot, entry)
        wake_at = self._pass(name, own, reading, settles_at)
        # Whether a slot needs its served version kept up depends on its own step.
        own = [state for state in own if not state.publishing]
        if any(self.served.is_needed(state) != bool(state.served) for state in own):
            wake_at = self._pass(name, own, reading, settles_at)
        if timer := self._timers.pop(name, None):
            timer.cancel()
        if at := min(filter(None, wake_at), default=None):
            self._timers[name] = asyncio.get_running_loop().call_at(at, self.dirty.mark, name)

    def _pass(
        self, name: str, own: list[SlotState], reading: ReadResult | None, settles_at: float
    ) -> list[float | None]:
        """Returns the times at which to look again."""
        for state in own:
            if self.served.is_needed(state):
                self.served.plan(state)
            elif state.served:
                self.jobs.release(state.served)
                state.served = None
        desired_pieces, needed_by = self.piece_planner.plan(name)
        hidden = self._set_desired(self.table.pieces_of(name), desired_pieces)
        for state in (lane for each in own for lane in each.lanes):
            state.pieces = tuple(map(self.table.state, needed_by.get(state, ())))
        # The pieces of a served version depend on no file in `models_dir`.
        owed = {piece for state in own if state.served for piece in state.served.pieces}
        # Pieces first, since their model's next step depends on how far they have got.
        return [
            *self._steps([piece for piece in hidden if piece in owed], None, 0.0),
            *self._steps([piece for piece in hidden if piece not in owed], reading, settles_at),
            *[self._serve(state) for state in own if state.served],
            *self._steps(own, reading, settles_at),
            settles_at if settles_at > time.monotonic() else None,
        ]

    def _serve(self, state: SlotState) -> float | None:
        """Take the next step for the version that the slot must go on serving."""
        served, now = state.served, time.monotonic()
        assert served
        spec, before = served.spec, served.action
        try:
            is_building = bool(spec and self.jobs.has_started(spec.key))
            assessment, action = self.served.decide(state, now, is_building)
        except OSError as error:
            assessment = Assessment(Observation(state.slot))
            action = Wait(f"cannot read the store: {error.strerror}", now + IDLE_TICK, stuck=True)
        if spec and self.jobs.is_finishing(served, spec.key, action):
            action = Build(spec.key)
        if isinstance(action, Step) and not self._is_in_scope(state.slot):
            action = NOT_ASKED_FOR
        candidate, verdict = assessment.observed.candidate, assessment.observed.verdict
        served.action, served.cause = action, assessment.stale
        served.candidate = candidate.id if candidate and not served.pin else None
        served.row = self.rows.build(served, assessment, None, None)
        if candidate and verdict and not served.pin:
            self.ledger.note_check(state.slot, candidate, verdict)
        if isinstance(action, Publish):
            self.jobs.release(served)
            self.publisher.start(state, action, None, self._audiences)
        else:
            self._act(served, None)
        is_news = action not in (before, state.action) and self._is_in_scope(state.slot)
        if isinstance(action, Fail) and is_news:
            self.recorder.failed(served, action.message)
        if isinstance(action, Wait) and not action.until and self.observer.window:
            return now + WINDOW_POLL
        return action.until if isinstance(action, Wait) else None

    def _fail(self, name: str, error: Exception) -> None:
        """Fail a model that met a bug. Its slots keep their engines, and the next pass retries."""
        message = f"{name}: {report_bug(error, name)}"
        for slot in self.planner.known_slots(name, self.table.of_model(name)):
            state = self.table.state(slot)
            is_new, state.action = state.action != Fail(message), Fail(message)
            state.desired, state.row = Unbuildable(message), self.rows.failed(state, message)
            self.jobs.release(state)
            if is_new:
                self.recorder.failed(state, message)

    def _set_desired(
        self, states: dict[Slot, SlotState], desired: dict[Slot, DesiredState]
    ) -> list[SlotState]:
        """Returns the slots that are free to take a step."""
        for slot in states.keys() - desired.keys():
            if not states[slot].publishing:
                spec, is_split = states[slot].spec, any(each.whole == slot for each in desired)
                if spec and is_split and self.failures.is_final(spec.key):
                    self.failures.keep(spec.key)
                for lane in states[slot].lanes:
                    self.jobs.release(lane)
                self.table.drop(states[slot])
        free = [state for state in map(self.table.state, desired) if not state.publishing]
        for state in free:
            self.table.set_desired(state, desired[state.slot])
        return free

    def _steps(
        self, states: list[SlotState], reading: ReadResult | None, settles_at: float
    ) -> list[float | None]:
        assessments, actions = {}, {}
        for state in states:
            assessments[state], action = self._decide(state, settles_at, time.monotonic())
            is_unasked = isinstance(action, Step) and not self._is_in_scope(state.slot)
            actions[state] = NOT_ASKED_FOR if is_unasked else action
        together = self.holds.together(actions)
        actions = {state: self._parts.beside(state, each) for state, each in together.items()}
        wake_at = [self._step(s, assessments[s], actions[s], reading) for s in states]
        if reading and time.monotonic() >= settles_at:
            seen = {s: assessments[s].observed for s in states if not s.slot.is_piece}
            self.ledger.note_wanted(seen, reading)
        return wake_at

    def _step(
        self, state: SlotState, assessment: Assessment, action: Action, reading: ReadResult | None
    ) -> float | None:
        """Take one slot's next step, and return when to look at it again."""
        now, before, in_scope = time.monotonic(), state.action, self._is_in_scope(state.slot)
        candidate, state.action = assessment.observed.candidate, action
        state.analysis = self.shape_jobs.status_of(state.slot)
        state.candidate = candidate.id if candidate else None
        state.cause = ASKED_FOR if state.forced else assessment.stale
        placement = placement_of(state, self.table)
        if placement and placement.warning:
            self.recorder.warn_once(state, placement.warning)
        state.row = self.rows.build(state, assessment, reading, placement)
        if self.served.is_pinned(state):
            state.row = kept_back(state.row, action)
        if state.served and state.served.row:
            version = self.ledger.owed_version(state)
            called = f"version {version.id}" if version else "an earlier version"
            is_in_place = self.served.is_in_place(state)
            state.row = with_served(state.row, state, state.served.row, called, is_in_place)
        if state.entry and state.audience and not state.audience.is_everyone:
            note = f"only {state.audience} may read it, as its model is private. {HOW_TO_OPEN}"
            state.row = structs.replace(state.row, notes=(*state.row.notes, note))
        self._audiences.prepare_log(state, will_write=isinstance(state.action, Work))
        self._act(state, reading)
        if isinstance(state.action, Hold) and state.action != before and in_scope:
            self.recorder.held(state, state.action)
        if isinstance(state.action, Fail) and state.action != before and in_scope:
            self.recorder.failed(state, state.action.message)
        if isinstance(state.action, Wait) and state.action.until:
            return state.action.until
        return now + WINDOW_POLL if self.observer.window and assessment.stale else None

    def _decide(self, state: SlotState, settles_at: float, now: float) -> tuple[Assessment, Action]:
        spec = state.spec
        is_building = bool(spec and self.jobs.has_started(spec.key))
        try:
            assessment = self.observer.look(state, settles_at, is_building)
        except OSError as error:  # An unreadable store does not make an engine stale.
            state.desired = Unread(f"cannot read the store: {error.strerror}", stuck=True)
            wait = Wait(state.desired.reason, now + IDLE_TICK, stuck=True)
            return Assessment(Observation(state.slot)), wait
        candidate = assessment.observed.candidate
        awaited = pieces.wait_for(state.pieces, candidate == state.published)
        for_pieces = awaited or pieces.lack_of_engines(state, candidate)
        reviewed = None if self.served.is_pinned(state) else candidate
        obstacle, state.drift = self.holds.standing(state, reviewed)
        action = decide(state.desired, assessment.observed, now, for_pieces, obstacle)
        action = self.served.own_step(state, action)
        if spec and self.jobs.is_finishing(state, spec.key, action):
            action = Build(spec.key)
        notes = (*assessment.notes, *pieces.failure_notes(state.pieces))
        return replace(assessment, notes=notes), action

    def _is_in_scope(self, slot: Slot) -> bool:
        if self.scope is None or slot in self.scope or slot.whole in self.scope:
            return True
        parents = (s for own, s in self.table.of_model(slot.owner).items() if own in self.scope)
        lanes = (lane for parent in parents for lane in parent.lanes)
        return any(piece.slot == slot for lane in lanes for piece in lane.pieces)

    def _act(self, state: SlotState, reading: ReadResult | None) -> None:
        action = state.action
        if isinstance(action, Work):
            self.jobs.claim(state, action)
        # A model that is being rewritten may well come out the same, so its build goes on.
        elif not isinstance(state.desired, Unread | BeingWritten | ChoosingShapes):
            self.jobs.release(state)
        self.timings.follow(state, reading, self.jobs.claimed_by(state))
        if isinstance(action, Publish):
            self.publisher.start(state, action, reading, self._audiences)
        elif isinstance(action, Fail) and action.step:
            self.failures.keep(action.step)
        elif isinstance(action, NoOp):
            state.forced = state.cancelled = None
