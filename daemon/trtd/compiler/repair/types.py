"""Computes in a type that TensorRT has, where the graph uses one that it lacks."""

from collections.abc import Iterator

import onnx_ir as ir

from trtd.compiler.graph.structure import operands
from trtd.compiler.repair.replacement import FLOAT, INT32, INT64, Replacement, Value

_T = ir.DataType
_WIDER = {
    **dict.fromkeys((_T.INT8, _T.UINT8, _T.INT16, _T.UINT16), INT32),
    **dict.fromkeys((_T.UINT32, _T.UINT64), INT64),
    _T.DOUBLE: FLOAT,
}
# Their result can leave the narrow type's range, and must wrap around as it did.
_OVERFLOWING = frozenset(
    {"Abs", "Add", "Cast", "CumSum", "MatMul", "Mul", "Neg", "Pow", "Sub"}
    | {"ReduceProd", "ReduceSum"}
)
_QUANTISING = frozenset({"DequantizeLinear", "QuantizeLinear"})


def widen(model: ir.Model, names: Iterator[int]) -> list[ir.Node]:
    """Returns the nodes that changed. The model's inputs and outputs keep their types."""
    root = model.graph
    nodes = [node for node in root.all_nodes() if not _is_boundary(node)]
    changed = [
        node
        for node in nodes
        if any(value.dtype in _WIDER for value in (*operands(node), *node.outputs))
    ]
    wide = {
        value: value.dtype
        for graph in model.graphs()
        for value in (*(() if graph is root else graph.inputs), *_results(graph))
        if value.dtype in _WIDER
    }
    for value, dtype in wide.items():
        value.type = ir.TensorType(_WIDER[dtype])  # Values may share a type object.
    copies: dict[Value, Value] = {}
    for node in list(root.all_nodes()):
        op = Replacement(node, names)
        for index, source in enumerate(node.inputs):
            if source is None:
                continue
            if node.op_type in _QUANTISING and source in wide:
                node.replace_input_with(index, op.cast(source, wide[source]))
            elif source.dtype in _WIDER and not _is_boundary(node):
                if source not in copies:
                    copies[source] = _widened(Replacement(node, names), source)
                node.replace_input_with(index, copies[source])
        node.prepend(op.nodes)
    for node in changed:
        _retype_attributes(node)
        if node.op_type in _OVERFLOWING and (narrow := wide.get(node.outputs[0])):
            _wrap(Replacement(node, names), narrow, wide)
    for index, value in enumerate(root.outputs):
        if value in wide and (last := value.producer()):
            op = Replacement(last, names)
            result = op.cast(value, wide[value])
            result.name, value.name = value.name, f"{value.name}/wide"
            root.extend(op.nodes)
            root.outputs[index] = result
    return changed


def _is_boundary(node: ir.Node) -> bool:
    """It takes or gives a narrow type in a way that TensorRT accepts."""
    if node.op_type == "Cast" and (source := node.inputs[0]) is not None:
        is_input = (
            source.is_graph_input()
            and source.graph is node.graph
            and source.dtype in (_T.INT8, _T.UINT8)
        )
        return is_input and node.outputs[0].dtype not in _WIDER
    return node.op_type in _QUANTISING or node.op_type == "Constant"


def _results(graph: ir.Graph) -> Iterator[Value]:
    return (value for node in graph if not _is_boundary(node) for value in node.outputs)


def _widened(op: Replacement, value: Value) -> Value:
    """Beside the value itself: TensorRT lets no body read a narrow type from outside."""
    assert value.dtype is not None
    if (tensor := ir.convenience.get_const_tensor(value)) is not None:
        copy = op.constant(tensor.numpy(), _WIDER[value.dtype])
    else:
        copy = op.cast(value, _WIDER[value.dtype])
    if source := value.producer():
        source.append(op.nodes)
    else:
        assert value.graph is not None
        value.graph[0].prepend(op.nodes)
    return copy


def _retype_attributes(node: ir.Node) -> None:
    for name, attribute in list(node.attributes.items()):
        if name in ("to", "dtype") and attribute.value in _WIDER:
            node.attributes[name] = ir.AttrInt64(name, _WIDER[attribute.value])
        elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in _WIDER:
            array = attribute.value.numpy().astype(_WIDER[attribute.value.dtype].numpy())
            node.attributes[name] = ir.AttrTensor(name, ir.tensor(array))


def _wrap(op: Replacement, narrow: ir.DataType, wide: dict[Value, ir.DataType]) -> None:
    if narrow.bitwidth == 64:
        return
    result = op.node.outputs[0]
    uses = result.uses()
    least, count = (op.constant(n, _WIDER[narrow]) for n in (narrow.min, 2**narrow.bitwidth))
    wrapped = op.Add(op.Mod(op.Sub(result, least), count), least)
    wrapped.dtype, wide[wrapped] = _WIDER[narrow], narrow
    op.node.append(op.nodes)
    for node, index in uses:
        node.replace_input_with(index, wrapped)
    wrapped.name, result.name = result.name, wrapped.name
    if result.is_graph_output() and result.graph is not None:
        result.graph.outputs[list(result.graph.outputs).index(result)] = wrapped
