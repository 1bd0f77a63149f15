"""Finds each If whose condition follows from shapes, and is the same over a whole range."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.inference import Value
from trtd.compiler.graph.operators import MEASURING
from trtd.compiler.graph.structure import bodies, name_of, operands, walk
from trtd.compiler.graph.tracer import Trace, Tracer
from trtd.runtime.protocol import Range

Ranges = Mapping[str, Range]
_Place = tuple[str, int]  # An input and a position.
_Point = dict[_Place, int]

_COMPARING = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
_NEAR = 8  # So many sizes above the least are all tried.


def settled_conditions(model: ir.Model, profiles: Sequence[Ranges]) -> dict[ir.Node, bool]:
    """Not every size can be traced. But if what a condition compares moves one way between two
    sizes, and compares alike at both, then it does at all the sizes between them.
    """
    tests = {node: _tests(node) for node in walk(model.graph) if node.op_type == "If"}
    tracer, taken = Tracer(model, enters_branches=True), dict[ir.Node, bool]()
    signs: dict[ir.Node, object] = {}

    def holds(node: ir.Node, traces: list[Trace]) -> bool:
        reached = [trace for trace in traces if node in trace.conditions]
        for condition in (trace.conditions[node] for trace in reached):
            if condition is None or taken.setdefault(node, condition) != condition:
                return False
        return all(_is_steady(test, reached, signs) for test in tests[node])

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


def _tests(branch: ir.Node) -> list[ir.Node]:
    """The comparisons that its condition is made of."""
    pending, seen = operands(branch), dict[ir.Node, None]()
    while pending:
        node = pending.pop().producer()
        if node and node not in seen and node.op_type not in MEASURING:
            seen[node] = None
            pending += [*operands(node), *(v for body in bodies(node) for v in body.outputs)]
    return [node for node in seen if node.op_type in _COMPARING or _casts_to_bool(node)]


def _casts_to_bool(node: ir.Node) -> bool:
    return node.op_type == "Cast" and node.attributes.get_int("to") == ir.DataType.BOOL


def _is_steady(test: ir.Node, line: list[Trace], signs: dict[ir.Node, object]) -> bool:
    """Its sides differ in the one way that `signs` records, and their gap never turns back."""
    gaps = []
    for trace in line:
        sides = [trace.of(value).data for value in operands(test)]
        known = [side.astype(np.float64) for side in sides if side is not None]
        if len(known) == len(sides):
            gaps.append(gap := known[0] - sum(known[1:]))
            if signs.setdefault(test, sign := np.sign(gap).tolist()) != sign:
                return False
    steps = np.diff(gaps, axis=0) if gaps else np.zeros(1)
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
