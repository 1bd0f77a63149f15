"""Judges outputs against the reference. Pure: arrays in, a verdict out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trtd.compiler.passes.fp16_range import MASK_BELOW
from trtd.compiler.verify.similarity import Pair, cosine, worst_channel
from trtd.compiler.verify.unstable import UnstableOutputs
from trtd.runtime.arrays import Array

Outputs = Mapping[str, Array]

# One channel is noisier than the whole, so it may be this many times as far from 1.
_CHANNEL_FACTOR = 6


@dataclass(frozen=True)
class Comparison:
    fault: str | None = None
    passes_at: float | None = None  # a min_cosine that would let the fault through
    cosine: float | None = None
    notes: tuple[str, ...] = ()


def compare(
    expected: Sequence[Outputs],
    actual: Sequence[Outputs],
    min_cosine: float,
    unstable: UnstableOutputs,
) -> Comparison:
    """The worst fault among the outputs, if any, and the lowest whole-tensor cosine."""
    comparisons = []
    for name in expected[0]:
        if all(name in outputs for outputs in actual):
            pairs = [(one[name], other[name]) for one, other in zip(expected, actual, strict=True)]
            comparisons.append(_judge(name, pairs, min_cosine, unstable))
        else:
            comparisons.append(Comparison(f'output "{name}" is missing'))
    worst = min(
        (each for each in comparisons if each.fault),
        key=lambda each: -math.inf if each.passes_at is None else each.passes_at,
        default=Comparison(),
    )
    lowest = min((each.cosine for each in comparisons if each.cosine is not None), default=None)
    notes = tuple(note for each in comparisons for note in each.notes)
    return Comparison(worst.fault, worst.passes_at, lowest, notes)


def _judge(
    name: str, pairs: list[Pair], min_cosine: float, unstable: UnstableOutputs
) -> Comparison:
    subject = f'output "{name}"'
    if name in unstable.random:
        return Comparison(notes=(f"{subject} depends on a random operator, and was not compared",))
    for expected, actual in pairs:
        if expected.shape != actual.shape and name not in unstable.counted:
            return Comparison(
                f"{subject} has shape {list(actual.shape)}, not {list(expected.shape)}"
            )
    notes: tuple[str, ...] = ()
    if misshapen := sum(expected.shape != actual.shape for expected, actual in pairs):
        cases = f"{misshapen} of {len(pairs)} cases"
        notes = (f"{subject} was not compared in {cases}, where its values gave it another shape",)
    pairs = [pair for pair in pairs if pair[0].shape == pair[1].shape and pair[0].size]
    if not pairs:
        return Comparison(notes=notes or (f"{subject} was empty in every case",))

    measure = _measure_floats if pairs[0][0].dtype.kind == "f" else _measure_integers
    comparison = measure(subject, pairs, min_cosine)
    if comparison.passes_at is not None and name in unstable.ranked:
        comparison = _in_any_order(subject, pairs, min_cosine) or comparison
    return Comparison(
        comparison.fault, comparison.passes_at, comparison.cosine, notes + comparison.notes
    )


def _in_any_order(subject: str, pairs: list[Pair], min_cosine: float) -> Comparison | None:
    if pairs[0][0].dtype.kind != "f":
        return Comparison(notes=(f"{subject} differs, as ranked indices or labels may",))
    for axis in range(pairs[0][0].ndim):
        ordered = [(np.sort(expected, axis), np.sort(actual, axis)) for expected, actual in pairs]
        comparison = _measure_floats(subject, ordered, min_cosine)
        if not comparison.fault:
            note = f"{subject} is ranked, and matches only when its order is ignored"
            return Comparison(cosine=comparison.cosine, notes=(note,))
    return None


def _measure_floats(subject: str, pairs: list[Pair], min_cosine: float) -> Comparison:
    finite = []
    for expected, actual in pairs:
        expected, actual = _at_least_fp32(expected), _at_least_fp32(actual)
        # Where both sides hold a mask, its size would drown everything else.
        masked = (expected <= MASK_BELOW) & (actual <= -1e4) & (expected == expected.min())
        compared = np.isfinite(expected) & ~masked
        if not np.isfinite(actual[compared]).all():
            return Comparison(f"{subject} has infinities or NaN where the original has none")
        finite.append((np.where(compared, expected, 0), np.where(compared, actual, 0)))
    notes: tuple[str, ...] = ()
    if not all(np.isfinite(expected).all() for expected, _ in pairs):
        notes = (f"the original's {subject} has infinities or NaN, which were not compared",)

    whole = cosine(finite)
    channel = worst_channel(finite)
    passes_at = min(whole, _cosine_allowing(channel.similarity)) if channel else whole
    fault = None
    if whole < min_cosine:
        fault = f"{subject} has cosine {whole:.6f}, below {min_cosine}"
    elif channel and passes_at < min_cosine:
        fault = (
            f"{subject} has cosine {whole:.6f} as a whole, but channel {channel.index} of axis "
            f"{channel.axis} scores {channel.similarity:.4f}, below {_channel_floor(min_cosine):g}"
        )
    return Comparison(fault, passes_at if fault else None, whole, notes)


def _measure_integers(subject: str, pairs: list[Pair], min_cosine: float) -> Comparison:
    """Labels and flags have no direction, so count how many are equal."""
    count = sum(expected.size for expected, _ in pairs)
    wrong = sum(int(np.count_nonzero(expected != actual)) for expected, actual in pairs)
    passes_at = _cosine_allowing(1 - wrong / count)
    one_near_tie = wrong == 1 and count > 1
    if passes_at >= min_cosine or one_near_tie:
        return Comparison()
    needed = f"{_channel_floor(min_cosine):.1%} must be equal"
    return Comparison(f"{subject} differs in {wrong} of {count} values, and {needed}", passes_at)


def _at_least_fp32(values: Array) -> Array:
    return values.astype(np.promote_types(values.dtype, np.float32), copy=False)


def _channel_floor(min_cosine: float) -> float:
    return 1 - _CHANNEL_FACTOR * (1 - min_cosine)


def _cosine_allowing(similarity: float) -> float:
    return 1 - (1 - similarity) / _CHANNEL_FACTOR
