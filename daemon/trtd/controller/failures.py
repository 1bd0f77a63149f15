"""Remembers how each step last failed, and when, if ever, to try it again."""

import time

from trtd.base.concurrency import retry_delay
from trtd.controller.decide import Failure
from trtd.launcher.errors import ATTEMPTS, Crashed, JobError, Overran
from trtd.recipes.passes import REPAIR_REVISION
from trtd.store.history import History
from trtd.store.upgrade import may_be_repaired

FIRST_DELAY = 1.0
LONGEST_DELAY = 600.0
REREAD_DELAY = 0.25


def after(error: JobError, before: Failure | None, now: float) -> Failure:
    attempts = before.attempts if before else 0
    if error.kind == "superseded":
        return Failure(str(error), attempts, now + REREAD_DELAY)
    attempts += 1
    if error.kind == "refused" or isinstance(error, Overran):
        return Failure(str(error), attempts)
    if isinstance(error, Crashed) and error.is_final(attempts):
        hint = (
            f"It failed {attempts} times. See `trtd logs`, then run `trtd rebuild --failed`, "
            "or `trtd run --once --retry-failed`."
        )
        return Failure(f"{str(error).rstrip('.')}. {hint}", attempts)
    delay = retry_delay(attempts, FIRST_DELAY, LONGEST_DELAY)
    return Failure(str(error), attempts, now + delay, stuck=attempts >= ATTEMPTS)


class Failures:
    def __init__(self, history: History, timeout: float) -> None:
        self._history = history
        stored = history.failures()
        self.by_step = {step: Failure(message) for step, message, _ in stored}
        self._kept = set(self.by_step)
        # For each step that crashed or ran out of time, how long it was allowed.
        self._allowed = {step: timeout for step, _, timeout in stored if timeout}
        self.allow(timeout)
        self._retry_if_repairs_are_new()

    def allow(self, timeout: float) -> None:
        """A longer time-out gives what ran out of time another chance."""
        self._timeout = timeout
        for step in [step for step, allowed in self._allowed.items() if allowed < timeout]:
            self.forget(step)

    def note(self, step: str, error: JobError, now: float) -> Failure:
        self.by_step[step] = after(error, self.by_step.get(step), now)
        if isinstance(error, Crashed):
            self._allowed[step] = self._timeout
        return self.by_step[step]

    def is_final(self, step: str) -> bool:
        return step in self.by_step and self.by_step[step].retry_at is None

    def keep(self, step: str) -> None:
        """Have a final failure outlive the daemon. Called once the model has settled."""
        if step not in self._kept:
            self._kept.add(step)
            self._history.remember_failure(
                step, self.by_step[step].message, self._allowed.get(step)
            )

    def forget(self, step: str) -> None:
        self.by_step.pop(step, None)
        self._allowed.pop(step, None)
        if step in self._kept:
            self._kept.remove(step)
            self._history.forget_failure(step)

    def forget_all(self) -> None:
        for step in list(self.by_step):
            self.forget(step)

    def forget_delays(self) -> None:
        """The host has changed, so what it was short of may be back."""
        self.by_step = {s: f for s, f in self.by_step.items() if f.retry_at is None or not f.stuck}

    def _retry_if_repairs_are_new(self) -> None:
        """Repairs are in no key, so a graph that an earlier trtd gave up on keeps its step."""
        marks = [f"repair revision {number}" for number in range(1, REPAIR_REVISION + 1)]
        seen = [mark for mark in marks if self._history.time_of(mark) is not None]
        if marks[-1] not in seen:
            for step, failure in list(self.by_step.items()):
                if seen or may_be_repaired(failure.message):
                    self.forget(step)
            self._history.note_time(marks[-1], time.time())
