"""Makes a model of some of another's nodes. Nothing of the rest shows in its bytes."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from onnx import FunctionProto, ModelProto, NodeProto, TypeProto, ValueInfoProto, helper

from trtd.compiler.graph.index import GraphIndex
from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.operators import STANDARD_DOMAINS
from trtd.compiler.graph.traversal import forget_shape, scopes, walk


def extract(
    model: OnnxModel,
    graph_index: GraphIndex,
    nodes: Sequence[int],
    inputs: Sequence[ValueInfoProto],
    outputs: Sequence[ValueInfoProto],
) -> OnnxModel:
    proto = ModelProto(ir_version=model.proto.ir_version, producer_name="trtd")
    graph = proto.graph
    graph.name = "piece"
    graph.node.extend(graph_index.nodes[at] for at in nodes)
    graph.input.extend(inputs)
    graph.output.extend(outputs)
    sparse = {each.values.name: each for each in model.graph.sparse_initializer}
    for name in dict.fromkeys([*graph_index.needed_by(nodes), *(value.name for value in outputs)]):
        if name in sparse:
            graph.sparse_initializer.append(sparse[name])
        elif name in graph_index.weights:
            graph.initializer.append(graph_index.weights[name])
    proto.functions.extend(_called(graph.node, model.proto.functions))

    everywhere = [*graph.node, *(node for function in proto.functions for node in function.node)]
    domains = {*STANDARD_DOMAINS, *(node.domain for node in walk(everywhere))}
    proto.opset_import.extend(each for each in model.proto.opset_import if each.domain in domains)
    for node in walk(everywhere):
        node.ClearField("doc_string")
    for body in scopes(graph)[1:]:
        _forget_axis_names([*body.value_info, *body.input, *body.output])
    return OnnxModel(proto, model.folder)


def declare(
    names: Iterable[str], types: Mapping[str, TypeProto], own_axes: set[str], prefix: str
) -> list[ValueInfoProto]:
    """An axis keeps a name that the model's inputs have, and gets one if another here equals it.

    The names that inference makes up are numbered through the whole model, so none is kept.
    """
    values = [helper.make_value_info(name, types[name]) for name in names]
    dims = [dim for value in values for dim in value.type.tensor_type.shape.dim]
    uses = Counter(dim.dim_param for dim in dims if dim.dim_param)
    shared = [name for name, count in uses.items() if count > 1 and name not in own_axes]
    for dim in dims:
        if dim.dim_param in shared:
            dim.dim_param = f"{prefix}_{shared.index(dim.dim_param)}"
        elif dim.dim_param and dim.dim_param not in own_axes:
            dim.Clear()
    for value in values:
        _forget_nested_shapes(value.type)
    return values


def _forget_nested_shapes(declared: TypeProto) -> None:
    if not declared.HasField("tensor_type"):
        forget_shape(declared)


def _forget_axis_names(values: Iterable[ValueInfoProto]) -> None:
    for value in values:
        _forget_nested_shapes(value.type)
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.Clear()


def _called(nodes: Iterable[NodeProto], functions: Sequence[FunctionProto]) -> list[FunctionProto]:
    unused = {(each.domain, each.name, each.overload): each for each in functions}
    called = []
    pending = list(walk(nodes))
    while pending:
        node = pending.pop()
        if function := unused.pop((node.domain, node.op_type, node.overload), None):
            called.append(function)
            pending += walk(function.node)
    return called
