"""Chooses the range of shapes that a piece's engine is built for.

An axis follows the shapes of the model's inputs, or is free to follow data, or is worked out from
other axes. Sizes chosen through these rules keep every relation that the traces showed.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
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
Rule = Callable[[Bound, Choice], int]  # an axis's size at one corner of the range
Rules = Mapping[str, list[Rule]]  # for each axis of each dynamic input


def _settled(sizes: Sizes) -> Rule:
    """Follows the profile."""
    return lambda corner, _: sizes.at(corner)


def _free(sizes: Sizes) -> Rule:
    return lambda _, choose: choose(sizes.samples)


def _combined(combine: Callable[[int, int], int], left: Rule, right: Rule) -> Rule:
    """What joining two axes gives, or flattening them."""
    return lambda corner, choose: combine(left(corner, choose), right(corner, choose))


def _scaled(scale: int, base: Rule, offset: int) -> Rule:
    return lambda corner, choose: max(scale * base(corner, choose) + offset, 0)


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
    explained, has_free = _explain(loose, boundaries.from_shapes, boundaries.counts)
    rules = {
        name: [explained[a.sizes] if a.may_follow_data else _settled(a.sizes) for a in axes]
        for name, axes in traced.items()
    }
    below, above = _runnable_headroom(piece, rules, values) if has_free else (_half, _double)
    corners = _at(rules, "min", below), _at(rules, "opt", _usual), _at(rules, "max", above)
    return {name: _rising(*(corner[name] for corner in corners)) for name in rules}


def _explain(
    axes: Collection[Sizes], from_shapes: Collection[Sizes], counts: Collection[Sizes]
) -> tuple[dict[Sizes, Rule], bool]:
    """Axes that were equal in every run share a rule, whether or not they must be equal.

    `from_shapes` are axes that data cannot reach. `counts` follow data even if they never changed.
    Also returns whether any axis is free.
    """
    settled = {sizes: _settled(sizes) for sizes in sorted(from_shapes) if sizes.varies}
    free: dict[Sizes, Rule] = {}
    rules: dict[Sizes, Rule] = {}
    # Smallest first, so that the others are whole multiples of those that are free.
    for sizes in sorted(axes, key=lambda each: (sum(each.runs), each)):
        if sizes in settled or not (sizes.varies or sizes in counts):
            rules[sizes] = _settled(sizes)
            continue
        fits = (_fit(sizes.runs, *term) for term in _terms(free, settled))
        rules[sizes] = next(filter(None, fits), None) or free.setdefault(sizes, _free(sizes))
    return rules, bool(free)


def _terms(
    free: Mapping[Sizes, Rule], settled: Mapping[Sizes, Rule]
) -> Iterator[tuple[tuple[int, ...], Rule]]:
    for sizes, rule in free.items():
        yield sizes.runs, rule
    for sizes, rule in free.items():
        for other, its_rule in {**settled, **free}.items():
            for combine in (mul, add):
                runs = tuple(map(combine, sizes.runs, other.runs))
                yield runs, _combined(combine, rule, its_rule)


def _fit(runs: tuple[int, ...], term: tuple[int, ...], base: Rule) -> Rule | None:
    pairs = sorted(zip(term, runs, strict=True))
    (low, at_low), (high, at_high) = pairs[0], pairs[-1]
    scale = (at_high - at_low) // (high - low) if high > low else 0
    offset = at_low - scale * low
    fits = scale > 0 and all(scale * x + offset == y for x, y in pairs)
    return _scaled(scale, base, offset) if fits else None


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
    return {name: [rule(corner, choose) for rule in axes] for name, axes in rules.items()}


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
