"""Makes a graph's fp32 inputs and outputs fp16, under the names that they had."""

from collections.abc import Collection, Iterable, Mapping

from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper

from trtd.compiler.graph.traversal import reads, scopes, set_nodes, walk
from trtd.compiler.passes.halves import FP16

_WIDE, _NARROW = "__trtd_wide", "__trtd_narrow"


def narrow_interface(graph: GraphProto) -> list[str]:
    """Returns notes."""
    inputs, outputs = _narrow(graph.input), _narrow(graph.output)
    if not inputs and not outputs:
        return ["io_precision has no effect: the model has no fp32 input or output"]
    outputs = [name for name in outputs if name not in inputs]
    _rename(graph, {name: name + _WIDE for name in (*inputs, *outputs)})
    nodes = [
        *(_cast(name, name + _WIDE, TensorProto.FLOAT) for name in inputs),
        *graph.node,
        *(_cast(name + _WIDE, name, TensorProto.FLOAT16) for name in outputs),
    ]
    # A value that is fp16 on both sides need not pass through fp32.
    narrow = {name + _WIDE: name for name in inputs}
    for node in nodes:
        if node.op_type == "Cast":
            source, target = node.input[0], node.output[0]
            if source.endswith(FP16.suffix) and target == source.removesuffix(FP16.suffix) + _WIDE:
                narrow[target] = source
            node.input[0] = narrow.get(source, source)
    unread = narrow.keys() - {name for node in nodes for name in reads(node)}
    set_nodes(graph, [node for node in nodes if node.output[0] not in unread])
    return []


def widen_inputs(graph: GraphProto, names: Collection[str]) -> None:
    """Take these fp16 inputs as fp32 and round them, so that one case suits both graphs."""
    if not names:
        return
    _rename(graph, {name: name + _NARROW for name in names})
    for value in (*graph.input, *graph.output):
        if value.name in names:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    casts = [_cast(name, name + _NARROW, TensorProto.FLOAT16) for name in sorted(names)]
    set_nodes(graph, [*casts, *graph.node])


def _narrow(declared: Iterable[ValueInfoProto]) -> list[str]:
    values = [value for value in declared if value.type.tensor_type.elem_type == TensorProto.FLOAT]
    for value in values:
        value.type.tensor_type.elem_type = TensorProto.FLOAT16
    return list(dict.fromkeys(value.name for value in values))


def _rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Everywhere but in the graph's own inputs and outputs."""
    for node in walk(graph.node):
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    for scope in scopes(graph):
        scope.ClearField("value_info")
        for tensor in scope.initializer:
            tensor.name = names.get(tensor.name, tensor.name)
        for value in scope.output if scope is not graph else ():
            value.name = names.get(value.name, value.name)


def _cast(source: str, target: str, to: int) -> NodeProto:
    return helper.make_node("Cast", [source], [target], to=to)
