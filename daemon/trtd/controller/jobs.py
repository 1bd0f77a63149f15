"""The jobs under way. Slots claim the step they need; a job that nobody claims is cancelled."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine
from dataclasses import dataclass, field
from typing import Any

from trtd.base.logs import report_bug
from trtd.builds.job_status import JobStatus, Phase, Priority
from trtd.builds.pipeline import Pipeline
from trtd.builds.queue import Queue
from trtd.builds.runner import Job
from trtd.builds.stopwatch import forecast
from trtd.controller.decide import Action, Build, Check, LoadTest, Trial
from trtd.controller.failures import Failures
from trtd.controller.load_tests import LoadTests
from trtd.controller.outcomes import OnEnd, Outcome
from trtd.controller.recorder import EventRecorder
from trtd.controller.slot_table import SlotState
from trtd.controller.trials import Trials
from trtd.launcher.errors import Crashed, JobError, Rejected, Superseded
from trtd.store.entries import Damaged, Entry

Work = Build | Check | LoadTest | Trial
BuildHere = Callable[[], Coroutine[Any, Any, Entry]]
# Stores the job's entry, by building it here or otherwise. The slots are those that claim it.
Obtain = Callable[[Job, Collection[SlotState], BuildHere], Awaitable[Entry]]


@dataclass(eq=False)
class _Running:
    work: Work
    job: Job
    claims: dict[SlotState, Priority] = field(default_factory=dict)
    task: asyncio.Task[None] | None = None


@dataclass
class Jobs:
    pipeline: Pipeline
    queue: Queue
    load_tests: LoadTests
    trials: Trials
    failures: Failures
    recorder: EventRecorder
    tasks: asyncio.TaskGroup
    on_end: OnEnd
    obtain: Obtain
    _running: dict[str, _Running] = field(default_factory=dict)
    _claims: dict[SlotState, _Running] = field(default_factory=dict)
    _unclaimed: set[_Running] = field(default_factory=set)

    def status_of(self, state: SlotState) -> JobStatus | None:
        """Of this very state, and not of its served version."""
        if not isinstance(state.action, Work) and not state.is_served:
            return state.analysis
        return self.claimed_by(state)

    def claimed_by(self, state: SlotState) -> JobStatus | None:
        return self._claims[state].job.status if state in self._claims else None

    def forecast(self) -> dict[JobStatus, float]:
        builds = {
            running.job.status: state.stopwatch
            for state, running in self._claims.items()
            if state.stopwatch and isinstance(running.work, Build | Check)
        }
        return forecast(builds, self.queue.paused)

    def has_started(self, step: str) -> bool:
        return step in self._running and self._running[step].job.status.started_at is not None

    def claim(self, state: SlotState, work: Work) -> None:
        spec, priority, running = state.spec, _priority(state), self._running.get(work.id)
        assert spec
        if not running:
            running = self._running[work.id] = _Running(
                work, Job(spec, JobStatus(priority, spec.model.size, state.slot.owner))
            )
            running.task = self.tasks.create_task(self._run(running))
        if self._claims.get(state) is not running:
            self.release(state)
        self._claims[state], running.claims[state] = running, priority
        self._unclaimed.discard(running)
        running.job.spec = spec
        running.job.retune |= bool(state.forced and state.forced.retune)
        running.job.afresh |= bool(state.forced)
        if running.job.status.priority != (most := min(running.claims.values())):
            running.job.status.priority = most
            self.queue.reconsider()

    def is_finishing(self, state: SlotState, key: str, action: Action) -> bool:
        """Whether `action` only follows from the slot's own build, which has yet to end.

        A build's entry shows in the store while it is still storing it, or checking its accuracy.
        """
        running = self._claims.get(state)
        if not running or running.work != Build(key):
            return False
        is_storing = running.job.status.phase is Phase.STORING and not state.pin
        return is_storing or isinstance(action, Check)

    def release(self, state: SlotState) -> None:
        if running := self._claims.pop(state, None):
            del running.claims[state]
            if not running.claims:
                self._unclaimed.add(running)

    def cancel_unclaimed(self) -> None:
        while self._unclaimed:
            running = self._unclaimed.pop()
            del self._running[running.work.id]
            assert running.task
            running.task.cancel()
            if running.job.status.started_at is not None:
                self.recorder.abandoned(running.job.spec)

    async def _run(self, running: _Running) -> None:
        outcome: Outcome
        try:
            outcome = await self._do(running)
            self.failures.forget(running.work.id)
        except Exception as error:
            label = running.job.spec.label
            outcome = error if isinstance(error, JobError) else Crashed(report_bug(error, label))
            failure = self.failures.note(running.work.id, outcome, time.monotonic())
            if failure.retry_at and not isinstance(error, Rejected | Superseded):
                self.recorder.will_retry(list(running.claims), failure)
        finally:
            running.job.status.end()
        states = list(running.claims)
        for state in states:
            self.release(state)
        self._unclaimed.discard(running)
        if self._running.get(running.work.id) is running:
            del self._running[running.work.id]
        self.on_end(states, outcome)

    async def _do(self, running: _Running) -> Damaged | None:
        work, job = running.work, running.job
        if isinstance(work, LoadTest) and work.is_pin:
            await self.load_tests.try_out(job, work.entry, "run")
        elif isinstance(work, LoadTest):
            waits = not work.is_published
            found = await self.load_tests.run(job, work.entry, "compare", may_wait=waits)
            return found if isinstance(found, Damaged) else None
        elif isinstance(work, Trial):
            await self.trials.run(job, work.review)
        elif isinstance(work, Check):
            await self.pipeline.check(job, work.entry, lambda: self._build_here(running))
        else:
            await self.obtain(job, running.claims, lambda: self._build_here(running))
        return None

    async def _build_here(self, running: _Running) -> Entry:
        job, claims = running.job, running.claims
        entry = await self.pipeline.build(job, lambda: self.recorder.started(list(claims)))
        self.recorder.built(list(claims), entry)
        return entry


def _priority(state: SlotState) -> Priority:
    if state.forced:
        return Priority.ASKED_FOR
    if state.served and isinstance(state.served.action, Work):
        return Priority.STALE
    if state.is_served and state.record.pin and state.row and state.row.serving != "current":
        return Priority.ASKED_FOR  # A rollback.
    return Priority.STALE if state.row and state.row.loadable else Priority.NOTHING_LOADABLE
