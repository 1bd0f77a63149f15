"""The inputs that a repair is proved on: at several shapes, and with values of several kinds."""

import math
import random
from collections.abc import Collection, Iterator
from itertools import chain, combinations, islice
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.compared import compared_constants, end_tokens
from trtd.compiler.graph.operators import BROADCASTING, MEASURING, MOVING
from trtd.compiler.graph.structure import (
    constants,
    name_of,
    operand,
    operands,
    shape_sources,
    share_size,
    walk,
)
from trtd.compiler.samples.dataset import Case
from trtd.compiler.samples.seeds import Bound, InputMaker, Ranges, Role
from trtd.compiler.verify.oracle import CaseSpec, exactly

Sizes = dict[str, list[int]]

LOUD = 32.0  # One sample is this many times the usual size, and another as many times less.

_BOUNDS: tuple[Bound, ...] = ("opt", "min", "max")
_REAL_CASES = 4
_SMALL = 4096  # Elements of input. A profile's max is tried only if it is no larger.
# Shapes inside the range. A model with few weights and small inputs runs in no time.
_FEW_POINTS, _MANY_POINTS = 3, 16
_LIGHT_WEIGHTS, _LIGHT_INPUTS = 1 << 18, 1 << 16  # Elements.
_LEAST_USUAL = 8
_MOST_FILLERS = 6
_UNIX_TIME = 1_700_000_000
# These take any integer for a number, where others may take it for a place or a count.
_COUNTING_ON = BROADCASTING | {"Abs", "Cast", "Clip", "Concat", "MatMul", "Neg", "Sign"}


class _Axis(NamedTuple):
    name: str | int
    least: int
    opt: int
    most: int

    def nearest(self, size: int) -> int:
        return max(self.least, min(size, self.most))


def proof_cases(
    original: ir.Graph,
    repaired: ir.Graph,
    spec: CaseSpec,
    step: int | None,
    *,
    is_rounded: bool = False,
    share: float = 1,
) -> Iterator[Case]:
    """Real ones, and made-up ones at several shapes. With `step`, each batch is a multiple of it.

    They are made for the repair, whose batch is free and whose tables are read by plain operators.
    A graph that `is_rounded` was quantised for values of the usual size, and gets no others.
    With a `share` below 1, made-up inputs have about that share of their elements at opt.
    """
    maker, batched = InputMaker(repaired), batched_inputs(repaired)
    maker.end_tokens = end_tokens(original)  # The repair no longer searches for them.
    batches = dict.fromkeys(batched, 2 * step) if step else {}
    yield from islice(spec.samples(maker, batches), _REAL_CASES)
    seen: list[tuple[Sizes, Sizes]] = []

    def seeded(sizes: Sizes, at: Bound) -> list[tuple[Case, set[str]]]:
        """A plain case and a padded one, each with the inputs that must stay. None twice."""
        if step:
            sizes = {
                name: [-(-s[0] // step) * step, *s[1:]] if name in batched else s
                for name, s in sizes.items()
            }
        if (point := (sizes, {name: r[at] for name, r in spec.values.items()})) in seen:
            return []
        seen.append(point)
        cases = list(islice(maker.seeded(exactly(sizes), exactly(point[1])), 2))
        lengths = _cache_lengths(original, cases[0])
        return [(case | lengths, {*spec.values, *lengths}) for case in cases]

    axes = _Axes(repaired, spec.shapes, share)
    for index, (sizes, at) in enumerate(axes.corners()):
        if pair := seeded(sizes, at):
            yield pair[0][0]
            yield from (wider := list(maker.wider(*pair[1])))
            if index == 0 and not is_rounded:
                left = {*pair[1][1], *map(name_of, shape_sources(repaired))}
                # Samples say how large integers are.
                yield from _with_other_integers(repaired, maker, wider[0], left, not spec.data)
                if step:
                    yield _with_other_scales(maker, wider[0], batched - left, step)
                    yield from _with_uneven_padding(repaired, wider[0], batched - left)
    for sizes in chain(axes.between(), axes.each_at_one() if open_squeeze(original) else ()):
        if pair := seeded(sizes, "opt"):
            yield next(maker.wider(*pair[1]))


def batched_inputs(graph: ir.Graph) -> set[str]:
    firsts = {name_of(value): value.shape[0] for value in graph.inputs if value.shape}
    return {name for name, size in firsts.items() if size == next(iter(firsts.values()))}


def open_squeeze(graph: ir.Graph) -> ir.Node | None:
    """One that has no axes, and whose input's shape is not fixed."""
    for node in walk(graph):
        is_open = node.op_type == "Squeeze" and len(given := operands(node)) == 1
        is_open = is_open and "axes" not in node.attributes
        if is_open and (given[0].shape is None or not given[0].shape.is_static()):
            return node
    return None


def with_scale(maker: InputMaker, like: Case, factor: float) -> Case:
    """With its signals times `factor`. One number for each sample may be a setting, and stays."""
    reals = (name for name in like if maker.roles[name] is Role.REALS)
    names = (name for name in reals if like[name].ndim > 1)
    return like | {name: np.asarray(like[name] * factor, like[name].dtype) for name in names}


class _Axes:
    """The axes of a profile. Those that have one name, or one place and no name, are one axis."""

    def __init__(self, graph: ir.Graph, shapes: Ranges, share: float) -> None:
        self._shapes, self._share = shapes, share
        self._weights = sum(tensor.size for tensor in constants(graph).values())
        self._inputs: dict[str, list[_Axis]] = {}
        for value in graph.inputs:
            if given := shapes.get(name := name_of(value)):
                spans = zip(given["min"], given["opt"], given["max"], strict=True)
                names = [getattr(size, "value", None) for size in value.shape or given["min"]]
                self._inputs[name] = [
                    _Axis(names[place] or place, *span) for place, span in enumerate(spans)
                ]
        self._all = list(dict.fromkeys(axis for each in self._inputs.values() for axis in each))

    def corners(self) -> Iterator[tuple[Sizes, Bound]]:
        """A point with several samples and tokens, opt and min, and max if it is small."""
        batches = {each[0][1:] for each in self._inputs.values() if each}
        firsts = {each[0] for each in self._inputs.values() if each}

        def several(axis: _Axis) -> int:
            # An axis with no name and the range of a batch is one too, as in a recurrent state.
            is_batch = axis in firsts or (isinstance(axis.name, int) and axis[1:] in batches)
            return 3 if is_batch else self._usual(axis) if axis.opt > 1 else 8

        yield self._sizes({axis: several(axis) for axis in self._all}), "opt"
        for at in _BOUNDS if self._share == 1 else _BOUNDS[1:2]:
            sizes = {name: each[at] for name, each in self._shapes.items()}
            if at != "max" or _elements(sizes) <= _SMALL:
                yield sizes, at

    def between(self) -> Iterator[Sizes]:
        """Sizes inside the range, each axis with one of its own. The original may refuse some."""
        usual = _elements({name: each["opt"] for name, each in self._shapes.items()})
        is_light = self._weights <= _LIGHT_WEIGHTS and usual <= _LIGHT_INPUTS
        most = max(usual // 2, _LIGHT_INPUTS * is_light) if self._share == 1 else usual // 2
        budget, draws = self._share * most, random.Random(0)
        for index in range(_MANY_POINTS if is_light else _FEW_POINTS):
            for reach in np.geomspace(2, 0.01, 24):
                sizes = self._sizes({a: _drawn(a, reach, index % 2 == 0, draws) for a in self._all})
                if _elements(sizes) <= budget:
                    break
            yield sizes
        for empty in (axis for axis in self._all if axis.least == 0 < axis.most):
            yield self._sizes({axis: self._usual(axis) for axis in self._all} | {empty: 0})

    def each_at_one(self) -> Iterator[Sizes]:
        """With the other axes longer, since a Squeeze with no axes drops only that one."""
        for one in (axis for axis in self._all if axis.least <= 1 < axis.most):
            yield self._sizes({a: max(self._usual(a), 3) for a in self._all} | {one: 1})

    def _usual(self, axis: _Axis) -> int:
        """Opt, or its part of the share. It stays a multiple of what the range's sizes are."""
        if self._share == 1:
            return axis.opt
        most = max(sum(a.least < a.opt for a in each) for each in self._inputs.values())
        size = max(axis.opt * self._share ** (1 / (most or 1)), min(axis.opt, _LEAST_USUAL))
        unit = max(math.gcd(*axis[1:]), 1)
        return unit * math.ceil(size / unit)

    def _sizes(self, wanted: dict[_Axis, int]) -> Sizes:
        chosen = {axis: axis.nearest(size) for axis, size in wanted.items()}
        varying = [axis for axis in self._all if axis.least < axis.most]
        for total in varying:  # As a mask covers the past and the new tokens.
            for a, b in combinations((axis for axis in varying if axis != total), 2):
                if (total.least, total.opt) == (a.least + b.least, a.opt + b.opt):
                    chosen[total] = total.nearest(chosen[a] + chosen[b])
        return {name: [chosen[axis] for axis in each] for name, each in self._inputs.items()}


def _drawn(axis: _Axis, reach: float, is_round: bool, draws: random.Random) -> int:
    """Up to `reach` times opt. A round size is a multiple of what the range's own sizes are."""
    unit = max(math.gcd(*axis[1:]), 1) if is_round else 1
    high = min(axis.most, max(axis.least + unit, int(max(axis.opt, 4) * reach)))
    return draws.randrange(axis.least + unit * (axis.least < 2 < high), high + 1, unit)


def _elements(sizes: Sizes) -> int:
    return sum(map(math.prod, sizes.values()))


def _with_other_integers(
    graph: ir.Graph, maker: InputMaker, like: Case, left: Collection[str], tries_large: bool
) -> Iterator[Case]:
    """Negative ones, and then large ones that are close to each other."""
    inputs = [
        value
        for value in graph.inputs
        if maker.roles[name := name_of(value)] is Role.INTEGERS
        and like[name].dtype.kind == "i"
        and name not in left
    ]
    numbers = [x for x in inputs if like[name_of(x)].itemsize >= 4 and _is_only_a_number(x)]
    large = [(numbers, _UNIX_TIME, _UNIX_TIME + 100_000)] if tries_large else []
    for values, low, high in [(inputs, -2, 2), (inputs, -100, 100), *large]:
        draw = np.random.default_rng(high).integers
        if names := list(map(name_of, values)):
            yield like | {n: draw(low, high, like[n].shape, like[n].dtype) for n in names}


def _is_only_a_number(value: ir.Value) -> bool:
    pending, seen = [value], set()
    while pending:
        for node, place in pending.pop().uses():
            kind = node.op_type
            is_moved = place == 0 and (kind in MOVING or kind.startswith(("Bit", "Reduce")))
            if kind in MEASURING or node in seen:
                continue
            if not is_moved and kind not in _COUNTING_ON:
                return False
            seen.add(node)
            pending += (x for x in node.outputs if not x.dtype or x.dtype.is_integer())
    return True


def _with_other_scales(maker: InputMaker, like: Case, names: Collection[str], step: int) -> Case:
    """Samples that are alike would hide a maximum or a mean that is taken over the batch."""
    loud, quiet = (with_scale(maker, like, factor) for factor in (LOUD, 1 / LOUD))
    case = like | {name: quiet[name].copy() for name in names}
    for name in names:
        case[name][step : 2 * step] = loud[name][step : 2 * step]
    return case


def _with_uneven_padding(graph: ir.Graph, like: Case, names: Collection[str]) -> Iterator[Case]:
    """Samples of one length would hide a mask that goes to another sample.

    Padding is zeros, or what the graph looks for in an input, such as a token or a NaN.
    """
    series = sorted(name for name in names if like[name].ndim > 1)
    fillers: list[dict[str, float]] = [dict.fromkeys(series, 0)]
    sought = (each for each in compared_constants(graph) if each.input in series)
    fillers += ({each.input: each.constant} for each in sought if not each.is_ordering)
    if any(node.op_type == "IsNaN" for node in walk(graph)):
        fillers += ({name: math.nan} for name in series if like[name].dtype.kind == "f")
    for filler in fillers[:_MOST_FILLERS] if series else ():
        case = like | {name: like[name].copy() for name in filler}
        for name, value in filler.items():
            count, length = like[name].shape[:2]
            for sample in range(1, count):
                case[name][sample, max(length * (count - sample) // count, 1) :] = value
        yield case


def _cache_lengths(graph: ir.Graph, case: Case) -> Case:
    """GroupQueryAttention runs only if its lengths agree with its tokens and its cache."""
    node = next((each for each in graph if each.op_type == "GroupQueryAttention"), None)
    tokens = next((array.shape[1] for array in case.values() if array.ndim > 1), None)
    if not node or not tokens or len(node.inputs) < 7:
        return {}
    past, _, last, total = map(name_of, node.inputs[3:7])
    room = case[past].shape[2] if past in case else 0
    is_fixed = room and any(
        share_size(operand(node, 3).shape, x.shape, 2) for x in node.outputs[1:3]
    )
    length = tokens + (max(room - tokens, 0) // 2 if is_fixed else room)
    given = {last: length - 1, total: length}
    return {name: np.full_like(case[name], given[name]) for name in given.keys() & case.keys()}
