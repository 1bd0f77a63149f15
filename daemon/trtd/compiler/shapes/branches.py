"""Finds each If whose condition follows from shapes, and is the same over a whole range."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.inference import Value
from trtd.compiler.graph.operators import COMPARING, INDEXING, MEASURING
from trtd.compiler.graph.structure import bodies, name_of, operands, walk
from trtd.compiler.graph.tracer import Fault, Trace, Tracer
from trtd.runtime.arrays import Array
from trtd.runtime.protocol import Range

Ranges = Mapping[str, Range]
_Place = tuple[str, int]  # An input and a position.
_Point = dict[_Place, int]

_NEAR = 8  # So many sizes above the least are all tried.


def settled_conditions(model: ir.Model, profiles: Sequence[Ranges]) -> dict[ir.Node, bool]:
    """Not every size can be traced. But if all that a condition is computed from moves one way
    between two sizes, and compares alike at both, then it does at all the sizes between them.

    An If inside a branch must hold where that is not taken too, or the sizes at which the branch
    begins and ends would have to be found.
    """
    tests = {node: _steps(node) for node in walk(model.graph) if node.op_type == "If"}
    tracer, taken = Tracer(model, enters_branches=True), dict[ir.Node, bool]()
    signs: dict[ir.Node, object] = {}

    def holds(node: ir.Node, traces: list[Trace]) -> bool:
        reached = [trace for trace in traces if node in trace.conditions or not trace.fault]
        for condition in (trace.conditions.get(node) for trace in reached):
            if condition is None or taken.setdefault(node, condition) != condition:
                return False
        return all(_is_steady(step, reached, signs) for step in tests[node])

    for ranges in profiles:
        corners = [_trace(tracer, model.graph, each) for each in _corners(ranges)]
        if any(trace.fault for trace in corners):  # It would hide the nodes after it.
            return {}
        tests = {n: t for n, t in tests.items() if all(holds(n, [each]) for each in corners)}
        for line in _lines(model.graph, ranges):
            if not tests.keys() & taken.keys():
                break
            traces = [_trace(tracer, model.graph, point) for point in line]
            tests = {node: each for node, each in tests.items() if holds(node, traces)}
    return {node: taken[node] for node in tests if node in taken}


def fault_in(model: ir.Model, profiles: Sequence[Ranges]) -> Fault | None:
    """The first at a min, an opt or a max."""
    tracer, points = Tracer(model), (point for each in profiles for point in _corners(each))
    return next(filter(None, (_trace(tracer, model.graph, each).fault for each in points)), None)


def _steps(branch: ir.Node) -> list[ir.Node]:
    """The nodes that compute its condition from shapes."""
    pending, seen = operands(branch), dict[ir.Node, None]()
    while pending:
        node = pending.pop().producer()
        if node and node not in seen:
            seen[node] = None
            if node.op_type not in MEASURING:
                pending += [*operands(node), *(v for body in bodies(node) for v in body.outputs)]
    return list(seen)


def _casts_to_bool(node: ir.Node) -> bool:
    return node.op_type == "Cast" and node.attributes.get_int("to") == ir.DataType.BOOL


def _is_steady(step: ir.Node, line: list[Trace], signs: dict[ir.Node, object]) -> bool:
    """Nothing can happen to it between the traced sizes that does not show at them."""
    if step.op_type in COMPARING or _casts_to_bool(step):
        gaps = [sides[0] - sum(sides[1:]) for sides in _known(operands(step), line)]
        orders = (np.sign(gap).tolist() for gap in gaps)
        return all(signs.setdefault(step, each) == each for each in orders) and _is_one_way(gaps)
    if step.op_type in INDEXING:  # A table may hold anything between the rows that were read.
        return len({each.tobytes() for (each,) in _known(operands(step)[1:2], line)}) < 2
    # A later step may hide a turn, as a Min does that of an Abs or a remainder.
    return _is_one_way([each for (each,) in _known(step.outputs[:1], line)])


def _known(values: Sequence[ir.Value], line: list[Trace]) -> Iterator[list[Array]]:
    """Their numbers, in each trace that has them all."""
    for trace in line:
        given = (trace.of(value).data for value in values)
        known = [each.astype(np.float64) for each in given if each is not None]
        if len(known) == len(values):
            yield known


def _is_one_way(numbers: list[Array]) -> bool:
    if len({each.shape for each in numbers}) > 1:
        return False
    steps = np.diff(numbers, axis=0) if numbers else np.zeros(1)
    return bool(((steps >= 0).all(axis=0) | (steps <= 0).all(axis=0)).all())


def _corners(ranges: Ranges) -> list[_Point]:
    bounds = [{name: each[at] for name, each in ranges.items()} for at in ("min", "opt", "max")]
    return [{(n, axis): s for n in b for axis, s in enumerate(b[n])} for b in bounds]


def _lines(graph: ir.Graph, ranges: Ranges) -> Iterator[list[_Point]]:
    """From min to max: each axis alone, those with one range together, and then all of them."""
    least, _, most = _corners(ranges)
    moving = [place for place in least if least[place] < most[place]]
    declared = {name_of(value): list(value.shape or ()) for value in graph.inputs}
    groups = defaultdict[object, list[_Place]](list)
    for name, axis in moving:
        label = getattr(declared[name][axis], "value", None)
        groups[label or (name, axis)].append((name, axis))
        groups[least[name, axis], most[name, axis]].append((name, axis))
    for group in dict.fromkeys(map(tuple, [*groups.values(), moving])):
        widest = max((most[place] - least[place] for place in group), default=0)
        for rest in (least, most) if len(group) < len(moving) else (least,):
            yield [
                rest | {place: min(least[place] + offset, most[place]) for place in group}
                for offset in _offsets(widest)
            ]


def _offsets(widest: int) -> list[int]:
    """Round ones, which strides allow, and odd ones, which show a remainder."""
    powers = (1 << power for power in range(widest.bit_length()))
    far = (offset for power in powers for offset in (power, power + power // 2 + 1))
    return sorted(n for n in {*range(_NEAR), *far, widest - 1, widest} if 0 <= n <= widest)


def _trace(tracer: Tracer, graph: ir.Graph, point: _Point) -> Trace:
    """No input is given values, so a condition that depends on them stays unknown."""
    inputs = {}
    for value in graph.inputs:
        name, declared = name_of(value), enumerate(value.shape or ())
        sizes = (point.get((name, axis), size) for axis, size in declared)
        shape = tuple(size if isinstance(size, int) else None for size in sizes)
        inputs[name] = Value(int(value.dtype or 0), shape)
    return tracer.trace(inputs)
