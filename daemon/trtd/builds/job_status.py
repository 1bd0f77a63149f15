"""What the queue and status know of a job."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum

from trtd.base.logs import log

_LONGEST_SILENCE = 60.0  # Seconds.


class Priority(IntEnum):
    ASKED_FOR = 0
    NOTHING_LOADABLE = 1
    STALE = 2
    ROUTINE = 3


class Phase(StrEnum):
    """The phases that code acts on. Any other is only text to show."""

    QUEUED = "queued"
    STORING = "storing"


@dataclass(eq=False)
class JobStatus:
    """A job's place in the queue, and what it is doing."""

    priority: Priority = Priority.ASKED_FOR
    size: int = 0
    model: str = ""  # Models take turns in the queue.
    started_at: float | None = None
    phase: str = Phase.QUEUED
    fraction: float | None = None
    held_by: str | None = None  # What it waits for, if not simply its turn.
    created_at: float = field(default_factory=time.monotonic)
    position: int | None = None  # Among the builds that wait, from 1.
    ended_at: float | None = None
    _waits: list[float] = field(default_factory=list)  # The start and end of each, in turn.

    @property
    def sort_key(self) -> tuple[bool, Priority, int, float]:
        """Lowest first. Small models go before large, which keeps the average wait short."""
        return (self.started_at is None, self.priority, self.size, self.created_at)

    @property
    def elapsed(self) -> float:
        return 0.0 if self.started_at is None else time.monotonic() - self.started_at

    @property
    def is_running(self) -> bool:
        return self.started_at is not None and self.ended_at is None and not self.position

    def spans(self) -> list[tuple[float, float]]:
        """When it was at work."""
        if (start := self.started_at) is None:
            return []
        edges = [start, *(max(at, start) for at in self._waits), self.ended_at or time.monotonic()]
        return list(zip(edges[::2], edges[1::2], strict=False))

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        self._waits.append(time.monotonic())
        try:
            yield
        finally:
            self._waits.append(time.monotonic())
            self.position = None

    def end(self) -> None:
        self.ended_at = time.monotonic()

    def report(self, phase: str, fraction: float | None = None) -> None:
        self.phase, self.fraction = phase, fraction

    @contextlib.contextmanager
    def logged(self, model: str) -> Iterator[None]:
        """A log has no progress bar, so long work says there that it goes on."""

        async def repeat() -> None:
            while True:
                await asyncio.sleep(_LONGEST_SILENCE)
                log.info(
                    "still working", model=model, phase=self.phase, seconds=round(self.elapsed)
                )

        task = asyncio.create_task(repeat())
        try:
            yield
        finally:
            task.cancel()
