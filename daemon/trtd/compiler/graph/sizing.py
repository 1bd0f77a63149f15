"""Finds the tensors whose values, and not only whose shapes, decide the shapes in a graph."""

from collections.abc import Collection, Mapping

from onnx import GraphProto

from trtd.compiler.graph.operators import MEASURING, sizing_inputs
from trtd.compiler.graph.traversal import bodies, walk
from trtd.runtime.arrays import Array

_SETTING_ELEMENTS = 16


def shape_sources(graph: GraphProto, selectors: Collection[str] = ()) -> set[str]:
    """Also those that decide the condition or the indices of the operators in `selectors`."""
    reached: set[str] = set()
    for node in reversed(list(walk(graph.node))):
        reached.update(sizing_inputs(node))
        if node.op_type in selectors:
            reached.update(node.input[:1] if node.op_type == "If" else node.input[1:2])
        if node.op_type not in MEASURING and not reached.isdisjoint(node.output):
            reached.update(node.input)
            reached.update(output.name for body in bodies(node) for output in body.output)
    return reached


def size_settings(graph: GraphProto, case: Mapping[str, Array]) -> set[str]:
    """Inputs such as the speed of speech, at whose larger values a run may never end."""
    small = {name for name, array in case.items() if array.size <= _SETTING_ELEMENTS}
    return small and small & shape_sources(graph)
