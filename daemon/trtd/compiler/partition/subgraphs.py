"""Some of a graph's nodes: what they need, and a model of them alone."""

from collections.abc import Collection, Container, Iterable, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedFunctionsPass

from trtd.compiler.graph.inference import declared
from trtd.compiler.graph.structure import bodies, reads, results, walk


def needed_by(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    """With what their bodies read from outside them."""
    needs = (value for node in nodes for value in reads(node) if value.graph is node.graph)
    return list(dict.fromkeys(needs))


def made_by(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    return [value for node in nodes for value in results(node)]


def upstream(tensors: Iterable[ir.Value], within: Container[ir.Node] | None = None) -> set[ir.Node]:
    """The nodes that compute these tensors, going back no further than `within` reaches."""
    found: set[ir.Node] = set()
    pending = list(tensors)
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in found and (within is None or node in within):
            found.add(node)
            pending += needed_by([node])
    return found


def in_order(graph: ir.Graph, nodes: Container[ir.Node]) -> list[ir.Node]:
    return [node for node in graph if node in nodes]


def weight_bytes(nodes: Collection[ir.Node], outputs: Iterable[ir.Value] = ()) -> int:
    """Of all that a model of these nodes and outputs would store."""
    weights = [value.const_value for value in {*needed_by(nodes), *outputs}]
    for node in walk(nodes):
        weights += (a.value for a in node.attributes.values() if a.type is ir.AttributeType.TENSOR)
        weights += (tensor for body in bodies(node) for tensor in body.initializers.tensors())
    return sum(each.size * each.dtype.numpy().itemsize for each in weights if each is not None)


def extract(
    model: ir.Model,
    nodes: Sequence[ir.Node],
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
) -> ir.Model:
    """But for the names of the axes in its interface, nothing of the other nodes shows in it."""
    weights = [v for v in dict.fromkeys([*needed_by(nodes), *outputs]) if v.is_initializer()]
    graph = ir.GraphView(inputs, outputs, nodes=nodes, initializers=weights, name="piece").clone()
    functions = list(model.functions.values())
    piece = ir.Model(graph, ir_version=model.ir_version, producer_name="trtd", functions=functions)
    RemoveUnusedFunctionsPass()(piece)  # type: ignore[no-untyped-call]

    everywhere = [node for scope in (graph, *piece.functions.values()) for node in walk(scope)]
    domains = {"", *(node.domain for node in everywhere)}
    graph.opset_imports.update((k, v) for k, v in model.opset_imports.items() if k in domains)
    for node in everywhere:
        node.doc_string = None
    for value in (*graph.inputs, *graph.initializers.values(), *made_by(graph)):
        value.doc_string = None
        value.metadata_props.clear()
        if value.producer() is not None and not value.is_graph_output():
            value.type = value.shape = None
    for body in graph.subgraphs():
        for value in (*body.inputs, *made_by(body)):
            unnamed = declared(value).shape
            value.shape = None if unnamed is None else ir.Shape(unnamed)
    return piece


def extract_upstream(
    model: ir.Model, inputs: Sequence[ir.Value], tensors: Sequence[ir.Value]
) -> ir.Model:
    """A model that computes just these tensors, and declares nothing of them."""
    piece = extract(model, in_order(model.graph, upstream(tensors)), inputs, tensors)
    for value in piece.graph.outputs:
        value.type = value.shape = None
    return piece
