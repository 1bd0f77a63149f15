"""What the user is told of a check, and the check of an engine's outputs. Needs only NumPy.

The gate's two checks meet in a folder. `check_graph` writes `N.inputs.npz` and `N.expected.npz`,
whoever runs the engine adds `N.actual.npz`, and `check_outputs` compares the last two.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trtd.base.precisions import PRECISIONS, Precision
from trtd.compiler.verify.comparison import Comparison, Outputs, UnstableOutputs, compare
from trtd.runtime.arrays import load_arrays, save_arrays

_UNSTABLE = "unstable.json"


@dataclass(frozen=True)
class GateResult:
    error: str | None  # set if the check failed
    notes: list[str]
    cosine: float | None  # the lowest of any whole output; None if none was compared
    cure: list[str] = field(default_factory=list)  # nodes to keep in a higher precision
    is_inaccurate: bool = False  # the error is of outputs that differ, so a search may cure it


def threshold(precision: Precision, min_cosine: float | None) -> float:
    return PRECISIONS[precision].min_cosine if min_cosine is None else min_cosine


def acceptance(comparison: Comparison) -> str | None:
    """How to let a fault through, if any `min_cosine` does."""
    if comparison.passes_at is None or comparison.passes_at <= 0:
        return None
    lowered = math.floor(comparison.passes_at * 1e4) / 1e4
    return f"To accept it as it is, set verify.min_cosine = {lowered:g}"


def result_of(
    comparison: Comparison, subject: str, precision: Precision, notes: Sequence[str]
) -> GateResult:
    error = None
    if comparison.fault:
        hint = PRECISIONS[precision].hint
        error = f"{subject} differs from the original: {comparison.fault}. {hint}."
        if advice := acceptance(comparison):
            error += f" {advice}."
    return GateResult(error, [*notes, *comparison.notes], comparison.cosine, [], bool(error))


def write_cases(
    samples: Path, cases: Iterable[tuple[Outputs, Outputs]], unstable: UnstableOutputs
) -> None:
    """Each case is its inputs, and the outputs expected of them."""
    unstable.save(samples / _UNSTABLE)
    for index, (inputs, expected) in enumerate(cases):
        save_arrays(samples / f"{index}.inputs.npz", inputs)
        save_arrays(samples / f"{index}.expected.npz", expected)


def check_outputs(samples: Path, *, precision: Precision, min_cosine: float | None) -> GateResult:
    """Compare what the engine gave with the reference."""
    expected, actual = [], []
    for path in sorted(samples.glob("*.actual.npz")):
        actual.append(load_arrays(path))
        expected.append(load_arrays(path.with_name(path.name.replace("actual", "expected"))))
    if not actual:
        return GateResult(None, ["the engine's outputs were not compared: it ran no case"], None)
    unstable = UnstableOutputs.load(samples / _UNSTABLE)
    comparison = compare(expected, actual, threshold(precision, min_cosine), unstable)
    return result_of(comparison, f"the {precision} engine", precision, [])
