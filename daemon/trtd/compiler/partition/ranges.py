"""Chooses the range of shapes that a piece's engine is built for.

An axis follows the shapes of the model's inputs, or is free to follow data, or is worked out from
other axes. Sizes chosen through these rules keep every relation that the traces showed.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from operator import add, mul
from statistics import median_high

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.inputs import model_inputs
from trtd.compiler.graph.session import CannotRunGraph, Session
from trtd.compiler.graph.structure import name_of
from trtd.compiler.partition.boundaries import Boundaries
from trtd.compiler.partition.traces import Sizes
from trtd.compiler.samples.seeds import Bound
from trtd.runtime.protocol import Range

_HEADROOM = 2

Choice = Callable[[tuple[int, ...]], int]  # a size for a free axis, given those in the samples


@dataclass(frozen=True)
class Settled:
    """Follows the profile."""

    sizes: Sizes

    def size(self, corner: Bound, choose: Choice) -> int:
        return self.sizes.at(corner)


@dataclass(frozen=True)
class Free:
    sizes: Sizes

    def size(self, corner: Bound, choose: Choice) -> int:
        return choose(self.sizes.samples)


@dataclass(frozen=True)
class Combined:
    """What joining two axes gives, or flattening them."""

    combine: Callable[[int, int], int]
    left: "Rule"
    right: "Rule"

    def size(self, corner: Bound, choose: Choice) -> int:
        return self.combine(self.left.size(corner, choose), self.right.size(corner, choose))


@dataclass(frozen=True)
class Scaled:
    scale: int
    base: "Rule"
    offset: int

    def size(self, corner: Bound, choose: Choice) -> int:
        return max(self.scale * self.base.size(corner, choose) + self.offset, 0)


Rule = Settled | Free | Combined | Scaled
Rules = Mapping[str, list[Rule]]  # for each axis of each dynamic input


def shape_ranges(
    piece: ir.Model,
    boundaries: Boundaries,
    shapes: Mapping[str, Range],
    values: Mapping[str, Range],
) -> dict[str, Range]:
    names = [name_of(value) for value in piece.graph.inputs]
    traced = {name: boundaries.traced[name] for name in names if name in boundaries.traced}
    if traced.keys() <= shapes.keys():
        return {name: shapes[name] for name in names if name in shapes}

    loose = {axis.sizes for axes in traced.values() for axis in axes if axis.may_follow_data}
    explained = _explain(loose, boundaries.from_shapes, boundaries.counts)
    rules = {
        name: [explained[a.sizes] if a.may_follow_data else Settled(a.sizes) for a in axes]
        for name, axes in traced.items()
    }
    below: Choice = _half
    above: Choice = _double
    if any(isinstance(rule, Free) for rule in explained.values()):
        below, above = _runnable_headroom(piece, rules, values)
    corners = _at(rules, "min", below), _at(rules, "opt", _usual), _at(rules, "max", above)
    return {name: _rising(*(corner[name] for corner in corners)) for name in rules}


def _explain(
    axes: Collection[Sizes], from_shapes: Collection[Sizes], counts: Collection[Sizes]
) -> dict[Sizes, Rule]:
    """Axes that were equal in every run share a rule, whether or not they must be equal.

    `from_shapes` are axes that data cannot reach. `counts` follow data even if they never changed.
    """
    settled = {sizes: Settled(sizes) for sizes in sorted(from_shapes) if sizes.varies}
    free: dict[Sizes, Rule] = {}
    rules: dict[Sizes, Rule] = {}
    # Smallest first, so that the others are whole multiples of those that are free.
    for sizes in sorted(axes, key=lambda each: (sum(each.runs), each)):
        if sizes in settled or not (sizes.varies or sizes in counts):
            rules[sizes] = Settled(sizes)
            continue
        fits = (_fit(sizes.runs, *term) for term in _terms(free, settled))
        rules[sizes] = next(filter(None, fits), None) or free.setdefault(sizes, Free(sizes))
    return rules


def _terms(
    free: Mapping[Sizes, Rule], settled: Mapping[Sizes, Rule]
) -> Iterator[tuple[tuple[int, ...], Rule]]:
    for sizes, rule in free.items():
        yield sizes.runs, rule
    for sizes, rule in free.items():
        for other, its_rule in {**settled, **free}.items():
            for combine in (mul, add):
                yield tuple(map(combine, sizes.runs, other.runs)), Combined(combine, rule, its_rule)


def _fit(runs: tuple[int, ...], term: tuple[int, ...], base: Rule) -> Scaled | None:
    pairs = sorted(zip(term, runs, strict=True))
    (low, at_low), (high, at_high) = pairs[0], pairs[-1]
    scale = (at_high - at_low) // (high - low) if high > low else 0
    offset = at_low - scale * low
    fits = scale > 0 and all(scale * x + offset == y for x, y in pairs)
    return Scaled(scale, base, offset) if fits else None


def _runnable_headroom(
    piece: ir.Model, rules: Rules, values: Mapping[str, Range]
) -> tuple[Choice, Choice]:
    """Gives up headroom that the piece cannot take, such as a length shorter than its kernel."""
    try:
        inputs, session = model_inputs(piece.graph), Session(piece)
    except CannotRunGraph:
        return _half, _double

    def runs(choose: Choice) -> bool:
        sizes = _at(rules, "min", choose)  # the cheapest corner
        case = {}
        for each in inputs:
            shape = sizes.get(each.name) or [dim or 0 for dim in each.dims or ()]
            fill = values[each.name]["min"] if each.name in values else 1
            case[each.name] = np.resize(np.asarray(fill, each.dtype), shape)
        try:
            session.run(case)
        except CannotRunGraph:
            return False
        return True

    def either(roomy: Choice, seen: Choice) -> Choice:
        # If it fails at a size that was seen too, the fault is in the values that it was given.
        return roomy if runs(roomy) or not runs(seen) else seen

    return either(_half, _least), either(_double, _most)


def _at(rules: Rules, corner: Bound, choose: Choice) -> dict[str, list[int]]:
    return {name: [rule.size(corner, choose) for rule in axes] for name, axes in rules.items()}


def _rising(*corners: list[int]) -> Range:
    """An axis may shrink as the input grows, but TensorRT takes only rising ranges."""
    least, usual, most = zip(*map(sorted, zip(*corners, strict=True)), strict=True)
    return Range(min=list(least), opt=list(usual), max=list(most))


def _least(samples: tuple[int, ...]) -> int:
    """An empty tensor is left to miss: many layers cannot be built for one."""
    return min(filter(None, samples), default=1)


def _usual(samples: tuple[int, ...]) -> int:
    return median_high([size for size in samples if size] or [1])


def _most(samples: tuple[int, ...]) -> int:
    return max(*samples, 1)


def _half(samples: tuple[int, ...]) -> int:
    return max(_least(samples) // _HEADROOM, 1)


def _double(samples: tuple[int, ...]) -> int:
    return _most(samples) * _HEADROOM
