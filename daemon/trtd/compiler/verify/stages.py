"""Runs a graph in stages, and repeats none whose inputs are the very arrays that they were before.

A search changes one layer at a time, which leaves the layers before it as they were. And every
case of a converted graph would dequantise and round the same weights.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import onnx_ir as ir

from trtd.compiler.graph.normalisation import infer_shapes
from trtd.compiler.graph.session import Session
from trtd.compiler.graph.structure import constants, element_type, name_of, operands, reads, results
from trtd.compiler.verify.comparison import Outputs, size_of
from trtd.runtime.arrays import Array
from trtd.runtime.failures import Refused

_STAGES = 8
_LEAST_WEIGHT_BYTES = 1 << 20  # A smaller model runs faster than its stages load.
_MOST_KEPT_BYTES = 512 << 20
_T = ir.DataType
_IN_NUMPY = {_T.BOOL, _T.DOUBLE, _T.FLOAT, _T.FLOAT16, _T.INT8, _T.INT32, _T.INT64, _T.UINT8}


class _Stage(NamedTuple):
    session: Session
    inputs: list[str]


class _Result(NamedTuple):
    outputs: Outputs
    inputs: list[Array]  # So that no other array gets the id of one of these.


class Stages:
    """Its results are shared between runs, so do not change them."""

    def __init__(self, model: ir.Model, groups: Sequence[Sequence[ir.Node]], room: int) -> None:
        """`room` is for the results that it keeps, in bytes."""
        graph = model.graph
        self._outputs, self._room = list(map(name_of, graph.outputs)), room
        self._kept: dict[tuple[int, ...], _Result] = {}
        if len(groups) < 2 or not all(value.producer() for value in graph.outputs):
            self._stages = [_Stage(Session(model), list(map(name_of, graph.inputs)))]
            return
        needs = [_needed_by(group) for group in groups]
        wanted = {*graph.outputs, *(value for each in needs for value in each)}
        made = ([x for node in group for x in results(node) if x in wanted] for group in groups)
        stages = zip(groups, needs, made, strict=True)
        self._stages = [_stage(model, *each) for each in stages if each[-1]]

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        known = dict(feeds)
        for number, (session, names) in enumerate(self._stages):
            given = {name: known[name] for name in names if name in known}
            key = (number, *map(id, given.values()))
            found = self._kept.pop(key, None) or _Result(session.run(given), [*given.values()])
            known |= found.outputs
            if number < len(self._stages) - 1:
                self._kept[key] = found
        excess = size_of(*(each.outputs for each in self._kept.values())) - self._room
        while excess > 0:
            excess -= size_of(self._kept.pop(next(iter(self._kept))).outputs)
        return {name: known[name] for name in self._outputs}


def with_weights_ready(model: ir.Model) -> Stages:
    """The first stage dequantises, rounds and widens the stored weights."""
    stored, early = constants(model.graph), dict[ir.Node, None]()
    size = 0
    for node in model.graph:
        if node.op_type in ("Cast", "DequantizeLinear") and not node.domain:
            first, *others = operands(node)
            is_ready = (x.is_initializer() or x.producer() in early for x in (first, *others))
            if all(is_ready):
                early[node] = None
                size += 4 * stored[first].size if first in stored else 0
    groups = [list(early), [node for node in model.graph if node not in early]]
    if _LEAST_WEIGHT_BYTES <= size <= _MOST_KEPT_BYTES:
        _infer(model)
        if all(_can_pass(x) for x in _needed_by(groups[1]) if x.producer()):
            return Stages(model, groups, 2 * size)
    return Stages(model, [], 0)


def in_even_stages(model: ir.Model, switches: Collection[ir.Value], weight_bytes: int) -> Stages:
    """Each reads about as many of these inputs."""
    if weight_bytes < _LEAST_WEIGHT_BYTES:
        return Stages(model, [], 0)
    _infer(model)
    nodes = list(model.graph)
    last_read = {value: place for place, node in enumerate(nodes) for value in reads(node)}
    last_read |= dict.fromkeys(model.graph.outputs, len(nodes))
    cuts, read, blocked_until = [0], 0, 0
    for place, node in enumerate(nodes):
        if place > blocked_until and read * _STAGES >= len(cuts) * max(len(switches), _STAGES):
            cuts.append(place)
        read += sum(value in switches and last_read[value] == place for value in reads(node))
        stuck = (last_read.get(value, 0) for value in results(node) if not _can_pass(value))
        blocked_until = max([blocked_until, *stuck])
    groups = [nodes[start:end] for start, end in pairwise([*cuts, len(nodes)])]
    return Stages(model, groups, min(3 * weight_bytes, _MOST_KEPT_BYTES))


def _infer(model: ir.Model) -> None:
    with suppress(Refused):  # Then it has fewer stages.
        infer_shapes(model)


def _can_pass(value: ir.Value) -> bool:
    return element_type(value) in _IN_NUMPY


def _needed_by(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    """What they or their bodies read from the rest of the graph."""
    own = set(nodes)
    read = (value for node in nodes for value in reads(node) if value.graph is node.graph)
    return [value for value in dict.fromkeys(read) if value.producer() not in own]


def _stage(
    model: ir.Model, nodes: Sequence[ir.Node], needs: list[ir.Value], outputs: list[ir.Value]
) -> _Stage:
    inputs = [value for value in needs if not value.is_initializer()]
    weights = [value for value in needs if value.is_initializer()]
    graph = ir.GraphView(inputs, outputs, nodes=nodes, initializers=weights, name="stage").clone()
    graph.opset_imports.update(model.opset_imports)
    for value in (*graph.inputs, *graph.outputs):
        value.shape = None  # ONNX Runtime would hold arrays to it, and exports record wrong ones.
    functions = list(model.functions.values())
    piece = ir.Model(graph, ir_version=model.ir_version, functions=functions)
    return _Stage(Session(piece), list(map(name_of, inputs)))
