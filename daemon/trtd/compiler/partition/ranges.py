"""Chooses the range of shapes that a piece's engine is built for."""

from collections.abc import Mapping
from statistics import median_high

import numpy as np

from trtd.compiler.graph.inputs import model_inputs
from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.session import CannotRunGraph, Session
from trtd.compiler.partition.boundaries import Boundaries
from trtd.compiler.partition.growth import Choice, Free, Rule, Settled, explain
from trtd.compiler.partition.traces import Corner
from trtd.runtime.protocol import Range

_HEADROOM = 2

Rules = Mapping[str, list[Rule]]  # for each axis of each dynamic input


def shape_ranges(
    piece: OnnxModel,
    boundaries: Boundaries,
    shapes: Mapping[str, Range],
    values: Mapping[str, Range],
) -> dict[str, Range]:
    names = [value.name for value in piece.graph.input]
    traced = {name: boundaries.traced[name] for name in names if name in boundaries.traced}
    if traced.keys() <= shapes.keys():
        return {name: shapes[name] for name in names if name in shapes}

    loose = {axis.sizes for axes in traced.values() for axis in axes if axis.may_follow_data}
    explained = explain(loose, boundaries.from_shapes, boundaries.counts)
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


def _runnable_headroom(
    piece: OnnxModel, rules: Rules, values: Mapping[str, Range]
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


def _at(rules: Rules, corner: Corner, choose: Choice) -> dict[str, list[int]]:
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
