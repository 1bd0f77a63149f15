"""Walking ONNX graphs, into the bodies of If, Loop and Scan too."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, TypeProto, numpy_helper

from trtd.runtime.arrays import Array


def bodies(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def walk(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Every node in the order it runs: one with bodies comes after the nodes inside them."""
    for node in nodes:
        for body in bodies(node):
            yield from walk(body.node)
        yield node


def scopes(graph: GraphProto) -> list[GraphProto]:
    """The graph and every body inside it."""
    return [graph, *(body for node in walk(graph.node) for body in bodies(node))]


def reads(node: NodeProto) -> list[str]:
    """The tensors that a node or anything inside it reads."""
    names = [name for name in node.input if name]
    for body in bodies(node):
        names += [name for inner in body.node for name in reads(inner)]
        names += [output.name for output in body.output]
    return names


def downstream(graph: GraphProto, is_source: Callable[[NodeProto], bool]) -> set[str]:
    """The tensors whose values depend on a source node."""
    reached: set[str] = set()
    for node in walk(graph.node):
        if is_source(node) or not reached.isdisjoint(reads(node)):
            reached.update(node.output)
    return reached


def constants(graph: GraphProto) -> dict[str, TensorProto]:
    """Initializers and the values of Constant nodes, also under the names Identity gives them."""
    found = {tensor.name: tensor for scope in scopes(graph) for tensor in scope.initializer}
    for node in walk(graph.node):
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            found[node.output[0]] = node.attribute[0].t
        elif node.op_type == "Identity" and node.input[0] in found:
            found[node.output[0]] = found[node.input[0]]
    return found


def stored_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    """Every tensor whose data is part of the model."""
    for scope in scopes(graph):
        yield from scope.initializer
        for sparse in scope.sparse_initializer:
            yield from (sparse.values, sparse.indices)
    for node in walk(graph.node):
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def element_types(graph: GraphProto) -> dict[str, int]:
    """The element type of each tensor that has one recorded. Sequences and maps have none."""
    types = {
        value.name: value.type.tensor_type.elem_type
        for scope in scopes(graph)
        for value in (*scope.value_info, *scope.input, *scope.output)
        if value.type.tensor_type.elem_type
    }
    return types | {name: tensor.data_type for name, tensor in constants(graph).items()}


def forget_shape(declared: TypeProto) -> None:
    """Clear the shape of a tensor, or of the tensors in a sequence or an optional."""
    kind = declared.WhichOneof("value")
    if kind == "tensor_type":
        declared.tensor_type.ClearField("shape")
    elif kind in ("sequence_type", "optional_type"):
        forget_shape(getattr(declared, kind).elem_type)


def add_constant(graph: GraphProto, name: str, value: Array | np.generic) -> str:
    graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return name


def set_nodes(graph: GraphProto, nodes: list[NodeProto]) -> None:
    """Replace the graph's nodes. They are copied, so references into the old ones go stale."""
    count = len(graph.node)
    graph.node.extend(nodes)
    del graph.node[:count]


def drop_unused_constants(graph: GraphProto) -> None:
    used = {output.name for output in graph.output}
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type in ("Constant", "Identity") and node.output[0] not in used:
            del graph.node[index]
            continue
        for body in bodies(node):
            drop_unused_constants(body)
        used.update(reads(node))
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.name not in used:
            del graph.initializer[index]
