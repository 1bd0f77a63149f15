"""Makes up values as large as callers may send, and around the centres that a graph expects."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.structure import Constants, name_of
from trtd.compiler.samples.quantised_ranges import quantised_range
from trtd.compiler.samples.scales import Scale, Standard, is_unbounded, scale_of, standard_of
from trtd.compiler.samples.source import Case
from trtd.runtime.arrays import Array

_PEAKS = {
    Scale.FEATURES: 255,
    Scale.PIXELS: 255,
    Scale.DEEP_PIXELS: 65535,
    Scale.SOUND: 32767,
    Scale.AMOUNTS: 1_000_000,
}
# Prices, and times in milliseconds. Only what a norm or the like has bounded fits at the second.
_UNBOUNDED_PEAKS = (1e6, 1e12)
_MOST_SPREADS = 100  # How far from its centre an outlier among standardised amounts lies.
_OUTLYING = 4.0  # How much wider a calibrated range may be than the usual values.
_NEAR_ONE = 4.0  # Numbers from 0 to 1 suit an input that is standardised by no more than this.


class Loud(NamedTuple):
    case: Case
    words: str
    is_doubtful: bool  # It has pixels up to 255, where most models take them normalised.


class Peaks:
    def __init__(self, graph: ir.Graph, weights: Constants) -> None:
        self._scales = {name_of(value): scale_of(value, weights) for value in graph.inputs}
        found = {name_of(value): standard_of(value, weights) for value in graph.inputs}
        self._standards = {name: each for name, each in found.items() if each.is_whole}
        self._centred = {name for name, each in found.items() if each.centre.max() > _NEAR_ONE}
        self._unbounded = {name_of(x) for x in graph.inputs if is_unbounded(x, weights)}
        ranges = {name_of(value): quantised_range(value, weights) for value in graph.inputs}
        far = {
            name: standard
            for name, standard in self._standards.items()
            if any(np.abs(each).max() > _NEAR_ONE for each in standard)
        }
        self._ranges = {name: each for name, each in ranges.items() if each and name not in far}
        self._far = far | self._ranges

    def is_far(self, name: str) -> bool:
        """Whether the graph shows that an input's values lie far from those between 0 and 1."""
        return name in self._far

    def placed(self, name: str, made: Array) -> Array:
        """Values around 0, moved to where those of the input lie."""
        return _restored(made, self._far.get(name))

    def drawn(self, name: str, shape: tuple[int, ...], random: np.random.Generator) -> Array:
        """From 0 to 1, as Log, Sqrt and images take them, unless the input's values lie far."""
        made = np.asarray(random.random(shape))
        if name in self._ranges:  # It covers outliers. Whole cases of those would be clipped later.
            return np.asarray(self.placed(name, made * 4 - 2) / _OUTLYING ** random.random())
        return self.placed(name, made * 4 - 2) if self.is_far(name) else made

    def loudest(self, like: Case, names: Iterable[str]) -> Iterator[Loud]:
        """Cases in which these inputs are at their largest."""
        peaks = {name: peak for name in names if (peak := self._peak(name, like[name]))}
        signed = [name for name in peaks if self._scales[name] in (Scale.SOUND, Scale.AMOUNTS)]
        sure = [name for name in peaks if name in signed or name in self._centred]
        # Apart, so that the others count even where the model is not made for such pixels.
        doubtful = [name for name in peaks if name not in sure]
        for index, chosen in enumerate((sure, signed, doubtful)):
            random, case = np.random.default_rng(index), dict(like)
            for name in chosen:
                given = like[name]
                made = _loud(self._scales[name], given.shape, random, is_second=index == 1)
                made = _restored(made * peaks[name], self._standards.get(name))
                case[name] = np.asarray(made.clip(*limits_of(given)), given.dtype)
            if chosen:
                yield Loud(case, _words(case, chosen), chosen is doubtful)

    def unbounded(self, like: Case, names: Iterable[str]) -> Iterator[Loud]:
        """Cases in which those of these inputs that may hold any numbers hold huge ones."""
        chosen = [name for name in names if name in self._unbounded]
        for index, peak in enumerate(_UNBOUNDED_PEAKS if chosen else ()):
            random, case = np.random.default_rng(index), dict(like)
            for name in chosen:
                given = like[name]
                made = _loud(Scale.AMOUNTS, given.shape, random, is_second=index == 1) * peak
                case[name] = np.asarray(made.clip(*limits_of(given)), given.dtype)
            yield Loud(case, _words(case, chosen), is_doubtful=False)

    def _peak(self, name: str, given: Array) -> int | None:
        """None where the usual cases reach as far as callers do."""
        scale = self._scales[name]
        if name in self._standards:
            return _MOST_SPREADS if scale is Scale.AMOUNTS else None
        # Of features, only plain rows may be flattened images.
        is_known = given.itemsize == 1 or (scale is Scale.FEATURES and given.ndim > 2)
        return None if is_known else _PEAKS.get(scale)


def _restored(standardised: Array, standard: Standard | None) -> Array:
    if standard:
        centre, spread = standard
        with suppress(ValueError):  # The constants may broadcast it to a larger shape.
            return np.broadcast_to(centre + spread * standardised, np.shape(standardised))
    return np.asarray(standardised)


def _words(case: Case, names: Iterable[str]) -> str:
    size, name = max((np.abs(case[each] * 1.0).max(initial=0), each) for each in names)
    return f'input "{name}" reaches {size:,.0f}'


def limits_of(given: Array) -> tuple[float, float]:
    limits = np.finfo(given.dtype) if given.dtype.kind == "f" else np.iinfo(given.dtype)
    return float(limits.min), float(limits.max)


def smooth_noise(shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """Noise averages out in a filter, and the flat areas of an image or a sound do not."""
    areas = tuple(min(size, 4) if axis > 1 else size for axis, size in enumerate(shape))
    pairs = zip(shape, areas, strict=True)
    places = (np.arange(size) * count // (size or 1) for size, count in pairs)
    flat = random.normal(size=areas)[np.ix_(*places)]
    return np.asarray((flat + random.normal(size=shape)) / np.sqrt(2))


def _loud(
    scale: Scale, shape: tuple[int, ...], random: np.random.Generator, *, is_second: bool
) -> Array:
    """Values up to 1, which they reach. The second case has negative amounts too."""
    if scale is Scale.SOUND and not is_second:
        # A rising tone, since a filter gives far more for its own pitch than for noise.
        times = np.arange(count := max(1, *shape))
        return np.resize(np.cos(np.pi * times**2 / (2 * count)), shape)
    made = smooth_noise(shape, random)
    if is_second and scale in (Scale.SOUND, Scale.AMOUNTS):
        return np.asarray(made.clip(-1, 1))
    made = np.asarray(np.clip(made / 2 + 0.5, 0, 1))
    made.flat[:1] = 1
    return made
