"""Judges outputs against the reference: as a whole, and channel by channel. Needs only NumPy."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from trtd.base.precisions import MASK_BELOW
from trtd.runtime.arrays import Array

Outputs = Mapping[str, Array]

# One channel is noisier than the whole, so it may be this many times as far from 1.
_CHANNEL_FACTOR = 6

Pair = tuple[Array, Array]  # expected and actual, of one shape

_NOISE = 1e-5  # values this small are not told from zero
_SLACK = 0.5  # of a typical channel's size: what any channel may be off by without scoring badly
_NEARLY_CONSTANT = 0.99  # a channel's least value over its greatest
_FEWEST_VALUES = 4  # fewer say nothing about a channel


@dataclass(frozen=True)
class UnstableOutputs:
    random: tuple[str, ...] = ()  # any values
    ranked: tuple[str, ...] = ()  # another order, since near ties fall either way
    counted: tuple[str, ...] = ()  # another shape, since values decide it

    @classmethod
    def load(cls, path: Path) -> "UnstableOutputs":
        stored = json.loads(path.read_text())
        return cls(**{kind: tuple(names) for kind, names in stored.items()})

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))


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
        if not compared.all():  # An output may be too large to copy for nothing.
            expected, actual = np.where(compared, expected, 0), np.where(compared, actual, 0)
        finite.append((expected, actual))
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


@dataclass(frozen=True)
class Channel:
    axis: int
    index: int
    similarity: float


def cosine(pairs: Sequence[Pair]) -> float:
    """Over all the cases together, since that of a single small output is little but its sign."""
    count = sum(expected.size for expected, _ in pairs)
    rows = [(expected.reshape(1, -1), actual.reshape(1, -1)) for expected, actual in pairs]
    expected_energy = sum(_dot(expected, expected).item() for expected, _ in rows)
    actual_energy = sum(_dot(actual, actual).item() for _, actual in rows)
    if not expected_energy or not actual_energy:
        return float(max(expected_energy, actual_energy) <= count * _NOISE**2)
    shared = sum(_dot(expected, actual).item() for expected, actual in rows)
    return float(np.clip(shared / math.sqrt(expected_energy) / math.sqrt(actual_energy), -1, 1))


def worst_channel(pairs: Sequence[Pair]) -> Channel | None:
    """Nothing says which axis holds the channels, so try the second and the last."""
    found = []
    for axis, expected, actual in _by_channel(pairs):
        if expected.size and expected.shape[1] >= _FEWEST_VALUES:
            similarities = _similarities(expected, actual)
            index = int(similarities.argmin())
            found.append(Channel(axis, index, float(similarities[index])))
    return min(found, key=lambda channel: channel.similarity, default=None)


def _by_channel(pairs: Sequence[Pair]) -> Iterator[tuple[int, Array, Array]]:
    """An axis, and both sides with one row for each of its channels across all the cases."""
    groups: defaultdict[tuple[int, int], list[Pair]] = defaultdict(list)
    for expected, actual in pairs:
        if expected.ndim < 2:  # a single channel
            expected, actual = expected.reshape(-1, 1), actual.reshape(-1, 1)
        for axis in sorted({1, expected.ndim - 1}) if expected.size else ():
            groups[axis, expected.shape[axis]].append((expected, actual))
    for (axis, count), group in groups.items():
        rows = [[np.moveaxis(side, axis, 0).reshape(count, -1) for side in pair] for pair in group]
        sides = list(map(np.hstack, zip(*rows, strict=True))) if rows[1:] else rows[0]
        yield axis, sides[0], sides[1]


def _similarities(expected: Array, actual: Array) -> Array:
    """(2 e.a + s) / (e.e + a.a + s): the cosine if e and a are of one size, less if they differ.

    The slack s stops a channel that is nearly zero from being judged by its noise.
    """
    energy = _dot(expected, expected)
    noise = expected.shape[1] * _NOISE**2
    slack = 2 * (_SLACK**2 * _typical_energy(expected, energy) + noise)
    result: Array = (2 * _dot(expected, actual) + slack) / (energy + _dot(actual, actual) + slack)
    return result


def _typical_energy(rows: Array, energy: Array) -> Array:
    """For each channel, the energy of a typical one of its kind."""
    low, high = rows.min(axis=1), rows.max(axis=1)
    dense = np.count_nonzero(rows, axis=1) > rows.shape[1] / 2
    # A channel that a ReLU mostly shuts holds the tips of values as large as any other's.
    typical = np.full_like(energy, energy.mean())
    # A detector's scores sit beside coordinates that are thousands of times larger. Most scores
    # are tiny and mean little, so the mean, which the large ones decide, suits them.
    scores = dense & (low >= 0) & (high <= 1) & (low < _NEARLY_CONSTANT * high)
    if scores.any():
        typical[scores] = energy[scores].mean()
    if (others := dense & ~scores).any():
        typical[others] = np.median(energy[others])
    return typical


def _dot(left: Array, right: Array) -> Array:
    products: Array = np.einsum("ij,ij->i", left, right, dtype=np.float64)
    return products
