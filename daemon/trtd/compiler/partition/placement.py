"""Decides which nodes make up each piece.

Stages alternate: even ones run on ONNX Runtime, odd ones as engines. Barred and heavy nodes take
the first stage of their kind that their inputs allow, which gives the fewest stages. A light node
stays with its inputs, so the bookkeeping after a cut is done before the next engine starts.
"""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import groupby

import onnx_ir as ir

from trtd.compiler.graph.operators import HEAVY
from trtd.compiler.graph.structure import walk
from trtd.compiler.partition.dependence import Dependence, Reason
from trtd.compiler.partition.subgraphs import in_order, made_by, needed_by, upstream, weight_bytes

# An engine costs a build, and two copies on each call. Weights stand for the work that it saves.
_WORTHY_BYTES = 2**20
_WORTHY_SHARE = 0.05
_TABLE_ELEMENTS = 1024  # reading a larger weight makes a node heavy, whatever it does
_ANY_STAGE = -1


@dataclass(frozen=True)
class Part:
    """A piece before it is a graph."""

    nodes: list[ir.Node]
    inputs: list[ir.Value]
    outputs: list[ir.Value]
    engine: bool
    why: str


def place(graph: ir.Graph, dependence: Dependence) -> list[Part]:
    declared = list(dict.fromkeys(graph.outputs))
    results = [value for value in declared if not value.is_graph_input()]
    if not results:
        return [Part([], declared, declared, False, "nothing to compute")]
    if not dependence.barred:
        return [_part(list(graph), results, engine=True, why="nothing to cut")]

    # Constants and arithmetic on shapes never cross a cut: each piece gets a copy of what it uses.
    copied = {node for node in graph if dependence.data.isdisjoint(node.outputs)}
    wanted = set(results)
    parts: list[Part] = []
    for engine, own in reversed(_groups(graph, dependence, copied)):
        outputs = [value for value in made_by(in_order(graph, own)) if value in wanted]
        if not parts:
            outputs += [value for value in results if value not in dependence.data]
        nodes = in_order(graph, upstream(outputs, within=own | copied))
        parts.append(_part(nodes, outputs, engine, _why(dependence, own)))
        wanted.update(parts[-1].inputs)
    return parts[::-1]


def _groups(
    graph: ir.Graph, dependence: Dependence, copied: set[ir.Node]
) -> list[tuple[bool, set[ir.Node]]]:
    """Each piece's own nodes, and whether it is an engine. Neighbours of one kind are merged."""
    members: dict[int, set[ir.Node]] = {}
    for node, stage in _stages(graph, dependence, copied).items():
        if node not in copied:
            members.setdefault(stage, set()).add(node)
    enough = min(_WORTHY_BYTES, _WORTHY_SHARE * weight_bytes(graph))

    def is_engine(stage: int) -> bool:
        nodes = members[stage] | upstream(needed_by(members[stage]), within=copied)
        return stage % 2 == 1 and weight_bytes(nodes) >= enough

    return [
        (engine, {node for stage in stages for node in members[stage]})
        for engine, stages in groupby(sorted(members), is_engine)
    ]


def _stages(graph: ir.Graph, dependence: Dependence, copied: set[ir.Node]) -> dict[ir.Node, int]:
    feeders = {
        node: [maker for value in needed_by([node]) if (maker := value.producer()) is not None]
        for node in graph
    }
    stages: dict[ir.Node, int] = {}
    for node, earlier in feeders.items():
        stage = max((stages[feeder] for feeder in earlier), default=_ANY_STAGE)
        if node in dependence.barred:
            stage += stage % 2
        elif node not in copied and _is_heavy(node):
            stage = max(stage, 0) | 1
        stages[node] = stage

    # Light work on the model's inputs has nothing to stay with, so it joins its first reader.
    first_read = dict.fromkeys(stages, max(stages.values()))
    for node in reversed(graph):
        if stages[node] == _ANY_STAGE:
            stages[node] = first_read[node]
        for feeder in feeders[node]:
            first_read[feeder] = min(first_read[feeder], stages[node])
    return stages


def _is_heavy(node: ir.Node) -> bool:
    weights = (value.const_value for value in needed_by([node]))
    return any(inner.op_type in HEAVY for inner in walk([node])) or any(
        weight.size > _TABLE_ELEMENTS for weight in weights if weight is not None
    )


def _part(nodes: list[ir.Node], outputs: list[ir.Value], engine: bool, why: str) -> Part:
    inside = set(made_by(nodes))
    inputs = [v for v in needed_by(nodes) if v not in inside and not v.is_initializer()]
    return Part(nodes, inputs, outputs, engine, why)


def _why(dependence: Dependence, nodes: Collection[ir.Node]) -> str:
    phrases = []
    for reason in Reason:
        barred = (node for node in nodes if dependence.barred.get(node) is reason)
        if operators := sorted({node.op_type for node in barred}):
            more = f" and {len(operators) - 3} more" if len(operators) > 3 else ""
            phrases.append(f"{', '.join(operators[:3])}{more}: {reason.value}")
    return "; ".join(phrases) or "enough weights for an engine"
