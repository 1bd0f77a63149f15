"""What the user is told of a check, and the check of an engine's outputs. Needs only NumPy.

The gate's two checks meet in a folder. `check_graph` writes `N.inputs.npz` and `N.expected.npz`,
whoever runs the engine adds `N.actual.npz`, and `check_outputs` compares the last two.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from trtd.base.accuracy import Accuracy, Criteria
from trtd.base.precisions import PRECISIONS
from trtd.compiler.verify.comparison import (
    LEAST_VARIATION,
    Answers,
    Comparison,
    Outputs,
    acceptance,
    compare,
    size_of,
)
from trtd.compiler.verify.measures import Purpose
from trtd.runtime.arrays import load_arrays, save_arrays

_INDEX = "cases.json"
_MOST_BYTES = 512 << 20  # Of the cases that an engine runs.


@dataclass(frozen=True)
class GateResult:
    error: str | None  # set if the check failed
    notes: list[str]
    cosine: float | None  # the lowest of any whole output; None if none was compared
    cure: list[str] = field(default_factory=list)  # nodes to keep in a higher precision
    is_inaccurate: bool = False  # the error is of outputs that differ, so a search may cure it
    accuracy: Accuracy | None = None
    fails_here: bool = False  # the error is of an engine that misses even the usual limits


def result_of(
    comparison: Comparison,
    subject: str,
    criteria: Criteria,
    are_generated: bool,
    count: int,
    notes: Sequence[str] = (),
) -> GateResult:
    error, accuracy = None, None
    if comparison.fault:
        hint = PRECISIONS[criteria.precision].hint
        error = f"the {criteria.precision} {subject} differs from the original: {comparison.fault}."
        error += f" {hint}."
        if are_generated and subject == "graph":
            error += " That was on generated inputs; real ones in verify.data may lose less."
        if advice := acceptance(comparison, criteria.limits(are_generated)):
            error += f" {advice}."
    if comparison.agreement is not None:
        figures = comparison.cosine, comparison.agreement, comparison.summary
        accuracy = Accuracy("generated" if are_generated else "samples", count, *figures)
    notes = [*notes, *comparison.notes]
    return GateResult(error, notes, comparison.cosine, [], bool(error), accuracy)


class _Index(msgspec.Struct):
    purposes: dict[str, Purpose]
    are_generated: bool
    count: int


class EngineCases:
    """Writes cases for an engine to run, until they fill their share of the disk."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._size = folder, 0
        self.cases = self.samples = 0

    def add(self, inputs: Outputs, expected: Outputs, scores: Outputs, samples: int) -> None:
        if self._size < _MOST_BYTES:
            save_arrays(self._folder / f"{self.cases}.inputs.npz", inputs)
            save_arrays(self._folder / f"{self.cases}.expected.npz", {**scores, **expected})
            self._size += size_of(inputs, expected, scores)
            self.cases, self.samples = self.cases + 1, self.samples + samples

    def finish(self, purposes: Mapping[str, Purpose], are_generated: bool, most: int) -> None:
        if self.cases:
            index = _Index(dict(purposes), are_generated, min(self.samples, most))
            (self._folder / _INDEX).write_bytes(msgspec.json.encode(index))


def check_outputs(samples: Path, criteria: Criteria) -> GateResult:
    """Compare what the engine gave with the reference."""
    if not (count := len(list(samples.glob("*.actual.npz")))):
        return GateResult(None, ["the engine's outputs were not compared: it ran no case"], None)
    index = msgspec.json.decode((samples / _INDEX).read_bytes(), type=_Index)
    purposes = {name: each for name, each in index.purposes.items() if not each.is_random}
    notes = [
        f'the engine draws its own random numbers, so its output "{name}" was not compared'
        for name in index.purposes
        if name not in purposes
    ]

    def cases() -> Iterator[Answers]:
        for number in range(count):
            found = load_arrays(samples / f"{number}.expected.npz")
            expected = {name: found[name] for name in purposes}
            yield Answers(expected, load_arrays(samples / f"{number}.actual.npz"), found)

    limits = criteria.limits(index.are_generated)
    comparison = compare(cases(), limits, purposes, LEAST_VARIATION * index.are_generated)
    result = result_of(comparison, "engine", criteria, index.are_generated, index.count, notes)
    # To ask for more than is usual must not take a serving engine away.
    usual = Criteria(criteria.precision).limits(index.are_generated)
    is_wrong = bool(result.error) and comparison.strain(usual) > 1
    # No search can cure an engine whose graph passes.
    return replace(result, is_inaccurate=False, fails_here=is_wrong)
