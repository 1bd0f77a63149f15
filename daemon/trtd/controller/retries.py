"""What a subscriber has failed to do and when to try again, and the loop that does so."""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from typing import NamedTuple

from trtd.base.concurrency import Wakeup
from trtd.base.errors import TrtdError
from trtd.base.logs import log, report_bug
from trtd.controller import failures
from trtd.controller.decide import Failure
from trtd.controller.subscriber import Subscriber
from trtd.launcher.errors import TryLater

WHOLE_ROUND = object()  # The task for errors outside any other.
# Debounces a burst of publishes.
PAUSE = 0.05


class _Failed(NamedTuple):
    subject: str
    failure: Failure


class RetryTracker:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._failed: dict[Hashable, _Failed] = {}

    def __contains__(self, task: Hashable) -> bool:
        return task in self._failed

    def is_due(self, task: Hashable) -> bool:
        return task not in self or (self._failed[task].failure.retry_at or 0) <= time.monotonic()

    def next_after(self, moment: float) -> float | None:
        times = (failure.retry_at for _, failure in self._failed.values())
        return min((at for at in times if at and at > moment), default=None)

    @contextlib.contextmanager
    def attempt(self, task: Hashable, subject: str) -> Iterator[None]:
        """A fault barrier: any error in the block is recorded for the task. Success clears it."""
        try:
            yield
        except TrtdError as error:
            self._note(task, subject, str(error))
        except OSError as error:
            where = error.filename2 or error.filename
            self._note(task, subject, f"{where}: {error.strerror}." if where else f"{error}.")
        except Exception as error:
            self._note(task, subject, report_bug(error, subject, is_repeat=task in self))
        else:
            self.forget(task)

    def forget(self, task: Hashable) -> None:
        if self._failed.pop(task, None):
            self._on_change()

    def keep_only(self, tasks: Container[Hashable]) -> None:
        for task in [
            task for task in self._failed if task not in tasks and task is not WHOLE_ROUND
        ]:
            self.forget(task)

    def problem_of(self, task: Hashable) -> str | None:
        failed = self._failed.get(task)
        return f"{failed.subject}: {failed.failure.message}" if failed else None

    def summary(self) -> Iterable[str]:
        return summarise((subject, failure.message) for subject, failure in self._failed.values())

    def _note(self, task: Hashable, subject: str, message: str) -> None:
        before = self._failed[task].failure if task in self else None
        failure = failures.after(TryLater(message), before, time.monotonic())
        self._failed[task] = _Failed(subject, failure)
        if not before or before.message != message:
            log.warning("will retry", subject=subject, error=message)
            self._on_change()


def summarise(warnings: Iterable[tuple[str, str]]) -> list[str]:
    """One line for each cause, however many subjects it has."""
    subjects = defaultdict(list)
    for subject, cause in warnings:
        subjects[cause].append(subject)
    return [
        f"{first} and {len(others)} more: {cause}" if others else f"{first}: {cause}"
        for cause, (first, *others) in subjects.items()
    ]


class RetryLoop(Subscriber, ABC):
    """A subscriber that works in rounds: it does all that is pending, and retries what fails."""

    def __init__(self, label: str, on_change: Callable[[], None]) -> None:
        """`on_change` is called when the problems or notes change."""
        self.label = label
        self.on_change = on_change
        self.retries = RetryTracker(on_change)
        self._wakeup = Wakeup()
        self._in_round = asyncio.Lock()

    @abstractmethod
    async def round(self) -> None:
        """Try once all that is pending and due."""

    def longest_pause(self) -> float | None:
        return None

    def notify(self) -> None:
        self._wakeup.set()

    async def run(self) -> None:
        while True:
            began = time.monotonic()
            await self.finish()
            await asyncio.sleep(PAUSE)
            await self._wakeup.wait(self._pause_after(began))

    async def finish(self) -> None:
        async with self._in_round:
            with self.retries.attempt(WHOLE_ROUND, self.label):
                await self.round()

    def problems(self) -> Iterable[str]:
        return self.retries.summary()

    def _pause_after(self, began: float) -> float | None:
        """Ignores retries that were due when the round began, since it has dealt with them."""
        longest, retry_at = self.longest_pause(), self.retries.next_after(began)
        if retry_at is None:
            return longest
        until_retry = retry_at - time.monotonic()
        return until_retry if longest is None else min(until_retry, longest)
