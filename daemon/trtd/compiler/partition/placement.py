"""Decides which nodes make up each piece.

Stages alternate: even ones run on ONNX Runtime, odd ones as engines. Barred and heavy nodes take
the first stage of their kind that their inputs allow, which gives the fewest stages. A light node
stays with its inputs, so the bookkeeping after a cut is done before the next engine starts.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

from onnx import GraphProto

from trtd.compiler.graph.index import GraphIndex
from trtd.compiler.graph.model import byte_size
from trtd.compiler.graph.operators import HEAVY
from trtd.compiler.graph.traversal import stored_tensors, walk
from trtd.compiler.partition.dependence import Dependence, Reason

# An engine costs a build, and two copies on each call. Weights stand for the work that it saves.
_WORTHY_BYTES = 2**20
_WORTHY_SHARE = 0.05
_TABLE_ELEMENTS = 1024  # reading a larger weight makes a node heavy, whatever it does
_ANY_STAGE = -1


@dataclass(frozen=True)
class Part:
    """A piece before it is a graph."""

    nodes: tuple[int, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    engine: bool
    why: str


def place(graph_index: GraphIndex, dependence: Dependence) -> list[Part]:
    results = [name for name in graph_index.outputs if name not in graph_index.inputs]
    everything = set(range(len(graph_index.nodes)))
    if not results:
        return [Part((), graph_index.outputs, graph_index.outputs, False, "nothing to compute")]
    if not dependence.barred:
        return [_part(graph_index, everything, results, engine=True, why="nothing to cut")]

    # Constants and arithmetic on shapes never cross a cut: each piece gets a copy of what it uses.
    copied = {at for at in everything if dependence.data.isdisjoint(graph_index.nodes[at].output)}
    groups = _groups(graph_index, dependence, copied)
    owned = set(graph_index.made_by(everything - copied))
    wanted = set(results)
    parts: list[Part] = []
    for engine, own in reversed(groups):
        outputs = [name for name in graph_index.made_by(own) if name in wanted]
        if not parts:
            outputs += [name for name in results if name not in owned]
        nodes = graph_index.upstream(outputs, within=own | copied)
        parts.append(_part(graph_index, nodes, outputs, engine, _why(graph_index, dependence, own)))
        wanted.update(parts[-1].inputs)
    return parts[::-1]


def _groups(
    graph_index: GraphIndex, dependence: Dependence, copied: set[int]
) -> list[tuple[bool, set[int]]]:
    """Each piece's own nodes, and whether it is an engine. Neighbours of one kind are merged."""
    members: dict[int, set[int]] = {}
    for at, stage in enumerate(_stages(graph_index, dependence, copied)):
        if at not in copied:
            members.setdefault(stage, set()).add(at)
    enough = min(
        _WORTHY_BYTES, _WORTHY_SHARE * _weight_bytes(graph_index, range(len(graph_index.nodes)))
    )

    def is_engine(stage: int) -> bool:
        nodes = members[stage] | graph_index.upstream(
            graph_index.needed_by(members[stage]), within=copied
        )
        return stage % 2 == 1 and _weight_bytes(graph_index, nodes) >= enough

    return [
        (engine, {at for stage in stages for at in members[stage]})
        for engine, stages in groupby(sorted(members), is_engine)
    ]


def _stages(graph_index: GraphIndex, dependence: Dependence, copied: set[int]) -> list[int]:
    feeders = [
        [graph_index.makers[n] for n in needs if n in graph_index.makers]
        for needs in graph_index.needs
    ]
    stages: list[int] = []
    for at, earlier in enumerate(feeders):
        stage = max((stages[feeder] for feeder in earlier), default=_ANY_STAGE)
        if at in dependence.barred:
            stage += stage % 2
        elif at not in copied and _is_heavy(graph_index, at):
            stage = max(stage, 0) | 1
        stages.append(stage)

    # Light work on the model's inputs has nothing to stay with, so it joins its first reader.
    first_read = [max(stages)] * len(stages)
    for at in reversed(range(len(stages))):
        if stages[at] == _ANY_STAGE:
            stages[at] = first_read[at]
        for feeder in feeders[at]:
            first_read[feeder] = min(first_read[feeder], stages[at])
    return stages


def _is_heavy(graph_index: GraphIndex, at: int) -> bool:
    weights = (
        graph_index.weights[name] for name in graph_index.needs[at] if name in graph_index.weights
    )
    return any(node.op_type in HEAVY for node in walk([graph_index.nodes[at]])) or any(
        math.prod(weight.dims) > _TABLE_ELEMENTS for weight in weights
    )


def _weight_bytes(graph_index: GraphIndex, nodes: Iterable[int]) -> int:
    nodes = list(nodes)
    named = [
        graph_index.weights[name]
        for name in graph_index.needed_by(nodes)
        if name in graph_index.weights
    ]
    inline = stored_tensors(GraphProto(node=[graph_index.nodes[at] for at in nodes]))
    return sum(map(byte_size, (*named, *inline)))


def _part(
    graph_index: GraphIndex, nodes: set[int], outputs: list[str], engine: bool, why: str
) -> Part:
    inside = {*graph_index.made_by(nodes), *graph_index.weights}
    inputs = tuple(name for name in graph_index.needed_by(nodes) if name not in inside)
    return Part(tuple(sorted(nodes)), inputs, tuple(outputs), engine, why)


def _why(graph_index: GraphIndex, dependence: Dependence, nodes: set[int]) -> str:
    phrases = []
    for reason in Reason:
        barred = (graph_index.nodes[at] for at in nodes if dependence.barred.get(at) is reason)
        if operators := sorted({node.op_type for node in barred}):
            more = f" and {len(operators) - 3} more" if len(operators) > 3 else ""
            phrases.append(f"{', '.join(operators[:3])}{more}: {reason.value}")
    return "; ".join(phrases) or "enough weights for an engine"
