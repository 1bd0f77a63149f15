"""Cosine similarity of an output: as a whole, and channel by channel. Needs only NumPy."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trtd.runtime.arrays import Array

Pair = tuple[Array, Array]  # expected and actual, of one shape

NOISE = 1e-5  # values this small are not told from zero
FEWEST_VALUES = 4  # fewer say nothing about a channel
_SLACK = 0.5  # of a typical channel's size: what any channel may be off by without scoring badly
_NEARLY_CONSTANT = 0.99  # a channel's least value over its greatest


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
        return float(max(expected_energy, actual_energy) <= count * NOISE**2)
    shared = sum(_dot(expected, actual).item() for expected, actual in rows)
    return float(np.clip(shared / math.sqrt(expected_energy) / math.sqrt(actual_energy), -1, 1))


def worst_channel(pairs: Sequence[Pair]) -> Channel | None:
    """Nothing says which axis holds the channels, so try the second and the last."""
    found = []
    for axis, expected, actual in _by_channel(pairs):
        if expected.size and expected.shape[1] >= FEWEST_VALUES:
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
    noise = expected.shape[1] * NOISE**2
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
