"""Runs a graph in stages, and repeats none whose inputs are the very arrays that they were before.

A search changes one layer at a time, which leaves the layers before it as they were. And every
case of a converted graph would dequantise and round the same weights.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import NamedTuple

import onnx_ir as ir

from trtd.compiler.graph.normalisation import infer_shapes
from trtd.compiler.graph.session import Session
from trtd.compiler.graph.structure import constants, element_type, name_of, operands, reads, results
from trtd.runtime.arrays import Array
from trtd.runtime.failures import Refused

_STAGES = 8
_LEAST_WEIGHT_BYTES = 1 << 20  # A smaller model runs faster than its stages load.
_MOST_KEPT_BYTES = 512 << 20
_Key = tuple[str, tuple[int, ...]]  # A tensor's name, and the ids of the feeds up to its stage.
_T = ir.DataType
_IN_NUMPY = {_T.BOOL, _T.DOUBLE, _T.FLOAT, _T.FLOAT16, _T.INT8, _T.INT32, _T.INT64, _T.UINT8}


class _Stage(NamedTuple):
    session: Session
    inputs: list[str]
    outputs: list[str]


class _Result(NamedTuple):
    values: Array
    feeds: list[Array]  # So that no other array gets the id of one of these.


class Stages:
    """Its results are shared between runs, so do not change them."""

    def __init__(self, model: ir.Model, groups: Sequence[Sequence[ir.Node]], room: int) -> None:
        """`room` is for the results that it keeps, in bytes."""
        self._outputs, self._room = list(map(name_of, model.graph.outputs)), room
        self._kept: dict[_Key, _Result] = {}
        self._stages = _stages(model, groups)
        self._makers = {x: n for n, each in enumerate(self._stages) for x in each.outputs}

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        given = ([feeds[name] for name in each.inputs if name in feeds] for each in self._stages)
        fed = list(accumulate(given))
        outputs = {name: self._tensor(name, feeds, fed) for name in self._outputs}
        self._make_room()
        return outputs

    def _tensor(self, name: str, feeds: Mapping[str, Array], fed: list[list[Array]]) -> Array:
        """`fed` has the feeds of each stage and of those before it."""
        if (number := self._makers.get(name)) is None:
            return feeds[name]
        ids = tuple(map(id, fed[number]))
        if (key := (name, ids)) not in self._kept:
            session, inputs, _ = self._stages[number]
            given = {each: self._tensor(each, feeds, fed) for each in inputs}
            made = session.run(given)
            self._kept |= {(each, ids): _Result(made[each], fed[number]) for each in made}
        self._kept[key] = found = self._kept.pop(key)  # It is now the newest.
        return found.values

    def _make_room(self) -> None:
        """Large tensors go before old ones, since a small late one saves every stage before it."""
        last = self._stages[-1].outputs
        self._kept = {key: each for key, each in self._kept.items() if key[0] not in last}
        sizes = {key: each.values.nbytes for key, each in reversed(self._kept.items())}
        costs = {key: size * age for age, (key, size) in enumerate(sizes.items(), 1)}
        excess = sum(sizes.values()) - self._room
        for key in sorted(costs, key=costs.__getitem__, reverse=True):
            if excess <= 0:
                break
            excess -= sizes[key]
            del self._kept[key]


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


def _stages(model: ir.Model, groups: Sequence[Sequence[ir.Node]]) -> list[_Stage]:
    graph = model.graph
    if len(groups) < 2 or not all(value.producer() for value in graph.outputs):
        made = [name_of(value) for value in graph.outputs if not value.is_graph_input()]
        return [_Stage(Session(model), list(map(name_of, graph.inputs)), made)]
    needs = [_needed_by(group) for group in groups]
    wanted = {*graph.outputs, *(value for each in needs for value in each)}
    gives = ([x for node in group for x in results(node) if x in wanted] for group in groups)
    return [_stage(model, *each) for each in zip(groups, needs, gives, strict=True) if each[-1]]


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
    return _Stage(Session(piece), list(map(name_of, inputs)), list(map(name_of, outputs)))
