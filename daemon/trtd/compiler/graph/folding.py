"""Simplifies what exporters leave behind, where it hides a shape or trips TensorRT-RTX."""

from onnx import NodeProto, ValueInfoProto, helper, numpy_helper

from trtd.compiler.graph.extraction import extract
from trtd.compiler.graph.index import GraphIndex
from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.operators import RANDOM, sizing_inputs
from trtd.compiler.graph.session import CannotRunGraph, Session
from trtd.compiler.graph.traversal import bodies

_FIRST_WITH_INTEGER_CONSTANTS = 9


def fold_constant_sizes(model: OnnxModel) -> None:
    """Work out pads and the like: inference reads them only from a literal constant."""
    graph_index = GraphIndex.of(model.graph)
    fixed = set(graph_index.weights)
    for node, needs in zip(graph_index.nodes, graph_index.needs, strict=True):
        is_pure = not (node.domain or bodies(node) or node.op_type in RANDOM)
        if is_pure and fixed.issuperset(needs):
            fixed.update(node.output)
    sizing = fixed & {name for node in graph_index.nodes for name in sizing_inputs(node)}
    makers = {
        node.output[0]: node
        for node in graph_index.nodes
        if len(node.output) == 1 and node.output[0] in sizing and node.op_type != "Constant"
    }
    if not makers or model.opset < _FIRST_WITH_INTEGER_CONSTANTS:
        return
    outputs = [ValueInfoProto(name=name) for name in makers]
    try:
        arithmetic = extract(model, graph_index, sorted(graph_index.upstream(makers)), [], outputs)
        results = Session(arithmetic).run({})
    except (
        CannotRunGraph
    ):  # the pieces are as right without it, though less is proved of their axes
        return
    for name, node in makers.items():
        value = numpy_helper.from_array(results[name])
        node.CopyFrom(helper.make_node("Constant", [], [name], node.name, value=value))


def fold_added_zeros(model: OnnxModel) -> None:
    """`Add(x, zeros(shape))` is `x` broadcast to that shape, or just `x` if it is its own."""
    nodes = [node for node in model.graph.node if not node.domain]
    zeros = {node.output[0]: node.input[0] for node in nodes if _makes_zeros(model, node)}
    measured = {
        node.output[0]: node.input[0]
        for node in nodes
        if node.op_type == "Shape" and not node.attribute
    }
    for node in nodes:
        if node.op_type != "Add" or zeros.keys().isdisjoint(node.input):
            continue
        kept, zero = node.input if node.input[1] in zeros else reversed(node.input)
        if measured.get(zeros[zero]) == kept:
            node.op_type, node.input[:] = "Identity", [kept]
        else:
            node.op_type, node.input[:] = "Expand", [kept, zeros[zero]]


def _makes_zeros(model: OnnxModel, node: NodeProto) -> bool:
    return node.op_type == "ConstantOfShape" and not any(
        model.array(attribute.t).any() for attribute in node.attribute
    )
