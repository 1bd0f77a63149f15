"""Finds where a graph looks positions up in a table, which it may read past."""

from collections.abc import Iterable

from onnx import GraphProto, NodeProto

from trtd.compiler.graph.operators import MEASURING, sizing_inputs
from trtd.compiler.graph.traversal import downstream, walk

_GATHERS = ("Gather", "GatherElements", "GatherND")
INDEXING = (*_GATHERS, "ScatterElements", "ScatterND")


def position_lookups(graph: GraphProto) -> set[str]:
    """The outputs of the nodes that index, by counted positions, a table that no input fills."""
    nodes, inputs = list(walk(graph.node)), [each.name for each in graph.input]
    counters = [node.output[0] for node in nodes if node.op_type in ("CumSum", "Range")]
    positions = _made_of(nodes, [*counters, *(n for n in inputs if "position" in n.lower())])
    given = _made_of(nodes, inputs)
    return {
        node.output[0]
        for node in nodes
        if node.op_type in _GATHERS and node.input[1] in positions and node.input[0] not in given
    }


def moving_slices(graph: GraphProto) -> set[str]:
    """The outputs of the Slice nodes whose end depends on the inputs."""
    inputs = {each.name for each in graph.input}
    moving = inputs | downstream(graph, lambda node: not inputs.isdisjoint(node.input))
    slices = (node for node in walk(graph.node) if node.op_type == "Slice")
    return {node.output[0] for node in slices if not moving.isdisjoint(node.input[2:3])}


def _made_of(nodes: list[NodeProto], sources: Iterable[str]) -> set[str]:
    """The tensors that take values, and not only a shape, from the sources."""
    found = set(sources)
    for node in nodes:
        operands = set(node.input).difference(sizing_inputs(node))
        if node.op_type not in MEASURING and not found.isdisjoint(operands):
            found.update(node.output)
    return found
