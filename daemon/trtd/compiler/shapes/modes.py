"""Finds the inputs that pick a branch, and the modes that their values make of a model."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from trtd.base.modes import UNREAD, Intervals
from trtd.compiler.graph.compared import Test, compared_constants, tests_of
from trtd.compiler.graph.inference import Value, declared
from trtd.compiler.graph.operators import RESHAPING
from trtd.compiler.graph.structure import (
    bodies,
    constants,
    element_type,
    name_of,
    operands,
    readers,
    scopes,
)
from trtd.compiler.graph.tracer import Tracer
from trtd.compiler.shapes.findings import Mode

MOST_MODES = 16


def switches_of(graph: ir.Graph) -> dict[ir.Value, list[Intervals]]:
    """Each input of one integer or bool that picks a branch, and its values that act alike."""
    compared = [each for each in compared_constants(graph) if each.chooses_branch]
    found: dict[ir.Value, list[Intervals]] = {}
    for value in graph.inputs:
        own = [int(each.constant) for each in compared if each.input == value.name]
        sizes, dtype = declared(value).sizes, element_type(value)
        if not own or sizes is None or math.prod(sizes) != 1 or not dtype:
            continue
        if dtype == ir.DataType.BOOL:
            found[value] = [((0, 0),), ((1, 1),)]
        elif dtype.is_integer() and (tests := tests_of(value, graph)):
            found[value] = _alike(tests, int(dtype.min), int(dtype.max))
        elif dtype.is_integer():  # The graph also computes with it, so no value stands for another.
            rows = _rows_picked(value, graph)
            numbers = range(rows) if 0 < rows <= MOST_MODES else sorted(set(own))
            found[value] = [((number, number),) for number in numbers]
    return found


def _rows_picked(value: ir.Value, graph: ir.Graph) -> int:
    """Of the smallest table that it indexes, as a task does its embedding. 0 if there is none."""
    stored = constants(graph)
    rows = (
        stored[node.inputs[0]].shape.numpy()[node.attributes.get_int("axis", 0)]
        for node, position in readers(value, RESHAPING | {"Cast", "Expand"})
        if (node.op_type, position) == ("Gather", 1) and node.inputs[0] in stored
    )
    return min(rows, default=0)


def modes_of(model: ir.Model) -> list[Mode]:
    switches: dict[ir.Value, list[Intervals]] = {}
    for value, groups in switches_of(model.graph).items():
        if math.prod(map(len, (groups, *switches.values()))) <= MOST_MODES:
            switches[value] = groups
    if not switches or len(switches) == len(model.graph.inputs):
        return []
    tracer, modes = Tracer(model, enters_branches=True), []
    for chosen in itertools.product(*switches.values()):
        given = {v: _example(v, group) for v, group in zip(switches, chosen, strict=True)}
        trace = tracer.trace({name_of(value): Value.of(array) for value, array in given.items()})
        unread = _unread(model.graph, trace.conditions, given)
        fixed = {name_of(value): array.item() for value, array in given.items()}
        takes = dict(zip(fixed, chosen, strict=True))
        modes.append(Mode(fixed | dict.fromkeys(unread, UNREAD), takes))
    return modes


def _alike(tests: list[Test], least: int, most: int) -> list[Intervals]:
    """Between two neighbouring constants, no comparison changes its result."""
    edges = {math.floor(test.constant) + step for test in tests for step in (0, 1)}
    starts = sorted({least, *(edge for edge in edges if least < edge <= most)})
    groups = defaultdict[tuple[bool, ...], list[tuple[int, int]]](list)
    for start, end in zip(starts, [*(each - 1 for each in starts[1:]), most], strict=True):
        group = groups[tuple(test.holds(start, test.constant) for test in tests)]
        if group and group[-1][1] == start - 1:
            start = group.pop()[0]
        group.append((start, end))
    return sorted(map(tuple, groups.values()), key=lambda group: (len(group), group))


def _example(value: ir.Value, group: Intervals) -> np.ndarray:
    """The value nearest to zero, which any narrower type that it is cast to can hold."""
    assert value.dtype
    nearest = min((min(max(0, least), most) for least, most in group), key=abs)
    return np.full(declared(value).sizes or (), nearest, value.dtype.numpy())


def _unread(
    graph: ir.Graph, conditions: Mapping[ir.Node, bool | None], switches: Iterable[ir.Value]
) -> list[str]:
    """The inputs that only the other branches read. An engine need not be sent those."""
    read = set(_read_by(graph, conditions))
    others = [value for value in graph.inputs if value not in switches]
    can_be_cut = all(element_type(value) for scope in scopes(graph) for value in scope.outputs)
    if not can_be_cut or read.isdisjoint(others):
        return []
    return [name_of(value) for value in others if value not in read and value.uses()]


def _read_by(graph: ir.Graph, conditions: Mapping[ir.Node, bool | None]) -> Iterator[ir.Value]:
    yield from graph.outputs
    for node in graph:
        yield from operands(node)
        live = bodies(node)
        if (condition := conditions.get(node)) is not None:
            live = [node.attributes["then_branch" if condition else "else_branch"].as_graph()]
        for body in live:
            yield from _read_by(body, conditions)
