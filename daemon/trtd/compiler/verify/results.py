"""Turns a comparison into what the user is told: the figures, and the cure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from trtd.base.precisions import PRECISIONS, Precision
from trtd.compiler.verify.comparison import Comparison


@dataclass(frozen=True)
class GateResult:
    error: str | None  # set if the check failed
    notes: list[str]
    cosine: float | None  # the lowest of any whole output; None if none was compared
    cure: list[str] = field(default_factory=list)  # nodes to keep in a higher precision
    is_inaccurate: bool = False  # the error is of outputs that differ, so a search may cure it


def threshold(precision: Precision, min_cosine: float | None) -> float:
    return PRECISIONS[precision].min_cosine if min_cosine is None else min_cosine


def result_of(
    comparison: Comparison, subject: str, precision: Precision, notes: Sequence[str]
) -> GateResult:
    error = None
    if comparison.fault:
        hint = PRECISIONS[precision].hint
        error = f"{subject} differs from the original: {comparison.fault}. {hint}."
        if comparison.passes_at is not None and comparison.passes_at > 0:
            lowered = math.floor(comparison.passes_at * 1e4) / 1e4
            error += f" To accept it as it is, set verify.min_cosine = {lowered:g}."
    return GateResult(error, [*notes, *comparison.notes], comparison.cosine, [], bool(error))
