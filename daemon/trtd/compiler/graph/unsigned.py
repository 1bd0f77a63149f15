"""Makes both operands of an integer product unsigned, which changes nothing that ONNX defines.

On an x86 CPU without VNNI, ONNX Runtime multiplies uint8 by int8 in 16 bits, and the sums saturate.
The original would then be a wrong reference, and a verdict would depend on the host.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.structure import element_type, name_of, new_constant, new_node, walk

_T = ir.DataType
_SHIFT = 128
# The positions of a tensor and its zero point. One that the operator quantises itself is uint8.
_Operand = tuple[int, int]
_OPERANDS: dict[str, tuple[_Operand, ...]] = {
    "ConvInteger": ((0, 2), (1, 3)),
    "DynamicQuantizeLSTM": ((1, 9), (2, 11)),
    "DynamicQuantizeMatMul": ((1, 3),),
    "MatMulInteger": ((0, 2), (1, 3)),
    "MatMulIntegerToFloat": ((0, 4), (1, 5)),
    "QAttention": ((0, 6), (1, 7)),
    "QGemm": ((0, 2), (3, 5)),
    "QLinearConv": ((0, 2), (3, 5)),
    "QLinearMatMul": ((0, 2), (3, 5)),
}


def with_unsigned_products(model: ir.Model) -> ir.Model:
    """A clone, if any product has operands of both kinds."""
    if not any(_signed_operands(model.graph)):
        return model
    model = model.clone()
    for node, (data, zero) in list(_signed_operands(model.graph)):
        node.resize_inputs(max(len(node.inputs), zero + 1))
        for position in (data, zero):
            node.prepend(added := _shifted(node, position))
            node.replace_input_with(position, added[-1].outputs[0])
    return model


def _signed_operands(graph: ir.Graph) -> Iterator[tuple[ir.Node, _Operand]]:
    for node in walk(graph):
        types = {each: _type_of(node, each) for each in _OPERANDS.get(node.op_type, ())}
        if _T.UINT8 in types.values() or node.op_type.startswith("DynamicQuantize"):
            yield from ((node, each) for each, dtype in types.items() if dtype == _T.INT8)


def _type_of(node: ir.Node, operand: _Operand) -> ir.DataType | None:
    """A tensor's type may not be recorded, but its zero point has the same."""
    for value in (node.inputs[at] for at in operand if at < len(node.inputs)):
        source = value and value.producer()
        if source and source.op_type == "DynamicQuantizeLinear":
            return _T.UINT8
        tensor = value and ir.convenience.get_const_tensor(value)
        if dtype := element_type(value) or (tensor.dtype if tensor else None):
            return dtype
    return None


def _shifted(node: ir.Node, position: int) -> list[ir.Node]:
    """As nodes, since shifted copies of all the weights would have to fit in the model's file."""
    name = f"{name_of(node.outputs[0]) or node.name}.trtd_unsigned{position}"
    if (signed := node.inputs[position]) is None:
        return [new_constant(name, np.uint8(_SHIFT))]
    wide = new_node("Cast", [signed], f"{name}.wide", to=_T.INT32)
    shift = new_constant(f"{name}.shift", np.int32(_SHIFT))
    total = new_node("Add", [*wide.outputs, *shift.outputs], f"{name}.sum")
    return [wide, shift, total, new_node("Cast", total.outputs, name, to=_T.UINT8)]
