"""Runs in the background the analyses of shapes that slots ask for, for as long as any does."""

import asyncio
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

from trtd.base.errors import ModelError
from trtd.base.logs import log, report_bug
from trtd.builds.job_status import JobStatus
from trtd.builds.shape_analysis import UNANALYSED, ShapeAnalyser
from trtd.builds.spec import BuildSpec, ChoosingShapes
from trtd.controller.desired import DesiredState, Unread
from trtd.controller.dirty import DirtyModels
from trtd.controller.failures import Failures
from trtd.controller.planner import Planner
from trtd.launcher.errors import Crashed, JobError, Superseded
from trtd.models.results import BeingWritten, SourceModel
from trtd.shapes.queries import ShapeAnswer, ShapeQuery, is_outdated
from trtd.store.layout import Slot


@dataclass(eq=False)
class _Running:
    status: JobStatus
    task: asyncio.Task[None]


@dataclass
class _Claim:
    """A slot's unanswered questions, as the steps that their failures are remembered against."""

    steps: set[str]
    is_cancelled: bool = False


@dataclass
class ShapeJobs:
    analyser: ShapeAnalyser
    planner: Planner
    failures: Failures
    dirty: DirtyModels
    tasks: asyncio.TaskGroup
    _running: dict[str, _Running] = field(default_factory=dict)  # By step.
    _claims: dict[str, dict[Slot, _Claim]] = field(default_factory=dict)  # By model.
    _outdated: dict[Slot, set[str]] = field(
        default_factory=dict
    )  # The ids of earlier rules' answers.

    def plan(self, name: str) -> dict[Slot, DesiredState]:
        """Starts the analyses that the plan lacks. The model is marked dirty as each one ends."""
        before, claims = self._claims.pop(name, {}), dict[Slot, _Claim]()

        def ask(slot: Slot, query: ShapeQuery, model: SourceModel) -> ShapeAnswer | None:
            if answer := self.analyser.known(query):
                if is_outdated(answer):
                    self._outdated.setdefault(slot, set()).add(query.id)
                return answer
            step, claim = f"shapes {query.id}", claims.setdefault(slot, _Claim(set()))
            claim.steps.add(step)
            if (earlier := before.get(slot)) and earlier.is_cancelled and step in earlier.steps:
                claim.is_cancelled, claim.steps = True, earlier.steps
                raise ModelError(f"cancelled. Run `trtd rebuild {slot.label}` to build it.")
            if (failure := self.failures.by_step.get(step)) and failure.retry_at is None:
                raise ModelError(f"{UNANALYSED}: {failure.message}")
            if step not in self._running:
                status = JobStatus()
                task = self.tasks.create_task(self._run(step, query, model, status))
                self._running[step] = _Running(status, task)
            return None

        plan = self.planner.plan_slots(name, lambda slot: partial(ask, slot))
        # A model that is being read again may well come out the same, so its analysis goes on.
        claims |= {slot: claim for slot, claim in before.items() if _may_return(plan.get(slot))}
        if claims:
            self._claims[name] = claims
        return plan | self._held_up(plan, claims)

    def status_of(self, slot: Slot) -> JobStatus | None:
        statuses = (self._running[s].status for s in self._awaited(slot) if s in self._running)
        return min(statuses, key=lambda status: status.sort_key, default=None)

    def cancel(self, slot: Slot) -> bool:
        """Whether the slot had an analysis under way."""
        if has_work := self.status_of(slot) is not None:
            self._claims[slot.model][slot].is_cancelled = True
        return has_work

    def retry(self, slot: Slot) -> None:
        """For a rebuild, which also gets the ranges that today's rules choose."""
        for id in self._outdated.pop(slot, ()):
            self.analyser.set_aside(id)
        if claim := self._claims.get(slot.model, {}).get(slot):
            claim.is_cancelled = False
            for step in claim.steps:
                self.failures.forget(step)
                self._mark_waiting(step)

    def cancel_unclaimed(self) -> None:
        if self._running:
            claimed = {step for slot in self._slots() for step in self._awaited(slot)}
            for step in self._running.keys() - claimed:
                self._running.pop(step).task.cancel()

    def _slots(self) -> Iterable[Slot]:
        return (slot for claims in self._claims.values() for slot in claims)

    def _awaited(self, slot: Slot) -> set[str]:
        claim = self._claims.get(slot.model, {}).get(slot)
        return claim.steps if claim and not claim.is_cancelled else set()

    def _waiting_for(self, step: str) -> set[str]:
        return {slot.model for slot in self._slots() if step in self._awaited(slot)}

    def _mark_waiting(self, step: str) -> None:
        for name in self._waiting_for(step):
            self.dirty.mark(name)

    def _held_up(
        self, plan: Mapping[Slot, DesiredState], claims: Mapping[Slot, _Claim]
    ) -> dict[Slot, DesiredState]:
        """The slots whose analysis has failed, and will be tried again."""
        return {
            slot: ChoosingShapes(f"{UNANALYSED}: {failure.message}; trying again", failure.stuck)
            for slot, claim in claims.items()
            if isinstance(plan.get(slot), BuildSpec | ChoosingShapes)
            for step in claim.steps
            if (failure := self.failures.by_step.get(step))
        }

    async def _run(
        self, step: str, query: ShapeQuery, model: SourceModel, status: JobStatus
    ) -> None:
        if (before := self.failures.by_step.get(step)) and before.retry_at:
            await asyncio.sleep(before.retry_at - time.monotonic())
        try:
            await self.analyser.analyse(query, model, status)
            self.failures.forget(step)
        except Superseded:
            for name in self._waiting_for(step):
                self.planner.catalogue.invalidate(name)
        except Exception as error:
            cause = error if isinstance(error, JobError) else Crashed(report_bug(error, step))
            failure = self.failures.note(step, cause, time.monotonic())
            if failure.retry_at is None:
                self.failures.keep(step)
            for name in self._waiting_for(step) if failure.retry_at else ():
                log.warning("will retry", subject=name, error=failure.message)
        if (running := self._running.get(step)) and running.status is status:
            del self._running[step]
        self._mark_waiting(step)


def _may_return(desired: DesiredState | None) -> bool:
    return isinstance(desired, BeingWritten) or (isinstance(desired, Unread) and not desired.stuck)
