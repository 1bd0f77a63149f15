"""A measured figure beside its goal, and the way that pairs are taken."""

import mmap
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trtd.base import disk

_TOUCHED = 3 << 30

Trial = Callable[[int], float]  # Given the number of its round.


@dataclass(frozen=True)
class Unit:
    name: str
    scale: float = 1.0
    digits: int = 0

    def show(self, value: float) -> str:
        return f"{value * self.scale:.{self.digits}f}{self.name}"


SECONDS, MILLISECONDS = Unit(" s", digits=2), Unit(" ms", 1e3)
MICROSECONDS = Unit(" µs", 1e6)
MEGABYTES, PERCENT = Unit(" MB", 1e-6), Unit("%", 100, digits=2)
TIMES, COUNT = Unit("x", digits=2), Unit("")


@dataclass(frozen=True)
class Figure:
    """With a baseline, the goal is for the median of the ratios within each pair."""

    what: str
    unit: Unit
    samples: Sequence[float]
    goal: float | None = None
    baseline: str = ""
    baseline_samples: Sequence[float] = ()

    @property
    def results(self) -> Sequence[float]:
        if not self.baseline:
            return self.samples
        return [a / b for a, b in zip(self.samples, self.baseline_samples, strict=True)]

    @property
    def is_met(self) -> bool:
        return self.goal is None or statistics.median(self.results) <= self.goal

    def row(self) -> str:
        unit, results = TIMES if self.baseline else self.unit, self.results
        baseline = self.baseline and f"{self.baseline}: {self._median(self.baseline_samples)}"
        goal = "" if self.goal is None else unit.show(self.goal)
        cells = (
            self.what,
            self._median(self.samples),
            baseline,
            unit.show(statistics.median(results)) if self.baseline else "",
            f"{unit.show(min(results))} to {unit.show(max(results))}",
            goal if self.is_met else f"{goal}, **missed**",
        )
        return f"| {' | '.join(cells)} |"

    def _median(self, samples: Sequence[float]) -> str:
        return self.unit.show(statistics.median(samples))


HEADING = "| What | Median | Baseline | Ratio | Range | Goal, at most |\n|---|---|---|---|---|---|"


def interleaved(rounds: int, *trials: Trial) -> list[list[float]]:
    """The samples of each trial. They take turns at going first, so that drift favours none."""
    samples: list[list[float]] = [[] for _ in trials]
    for number in range(rounds):
        for offset in range(len(trials)):
            index = (number + offset) % len(trials)
            samples[index].append(trials[index](number))
    return samples


def flush() -> None:
    """So that a trial's fsync does not pay for what was written to set it up."""
    os.sync()


def rest() -> None:
    """Before a trial, so that it pays for nothing that came before it."""
    time.sleep(disk.RACY_SECONDS + 0.5)  # The daemon then takes its second look at a model.
    flush()
    # A virtual machine gives free pages back to its host, and their next use may double a trial.
    with mmap.mmap(-1, _TOUCHED, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = b"x" * (_TOUCHED // mmap.PAGESIZE)
