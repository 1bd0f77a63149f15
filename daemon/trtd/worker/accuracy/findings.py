"""Turns a comparison into what the user is told: the figures, and the cure."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from .comparison import Verdict

Precision = Literal["fp32", "fp16", "int8"]

# fp32 allows for TF32, which multiplies with no more digits than fp16 has.
DEFAULT_MIN_COSINE: Mapping[Precision, float] = {"fp32": 0.999, "fp16": 0.99, "int8": 0.9}

CURES: Mapping[Precision, str] = {
    "fp32": "Try tf32 = false",
    "fp16": 'Name the sensitive nodes in keep_fp32, or use precision = "fp32"',
    "int8": (
        "Calibrate on more typical data or by another method, name the sensitive nodes in "
        'keep_fp32, or use precision = "fp16"'
    ),
}


@dataclass(frozen=True)
class Finding:
    error: str | None  # set if the check failed
    notes: list[str]
    cosine: float | None  # the lowest of any whole output; None if none was compared


def threshold(precision: Precision, min_cosine: float | None) -> float:
    return DEFAULT_MIN_COSINE[precision] if min_cosine is None else min_cosine


def finding_of(
    verdict: Verdict, subject: str, precision: Precision, notes: Sequence[str]
) -> Finding:
    error = None
    if verdict.fault:
        error = f"{subject} differs from the original: {verdict.fault}. {CURES[precision]}."
        if verdict.passes_at is not None and verdict.passes_at > 0:
            lowered = math.floor(verdict.passes_at * 1e4) / 1e4
            error += f" To accept it as it is, set verify.min_cosine = {lowered:g}."
    return Finding(error, [*notes, *verdict.notes], verdict.cosine)
