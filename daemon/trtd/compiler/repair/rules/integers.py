"""Operators that TensorRT has, but not for integers or booleans."""

import onnx_ir as ir

from trtd.compiler.repair.replacement import FLOAT, INT32, Outputs, Replacement, Rule
from trtd.compiler.repair.rules.quantisation import selected_from


def select(op: Replacement) -> Outputs:
    """These only pick among their input's values, and a float holds any small integer."""
    x, *rest = op.inputs(4)
    if x.dtype is None or not x.dtype.is_integer() or x.dtype.bitwidth > 16:
        return None
    if op.attribute("mode", "nearest") != "nearest":
        return None
    count = len(op.node.outputs)
    y, *indices = op.emit(op.node.op_type, count, op.cast(x, FLOAT), *rest, **op.attributes())
    return op.cast(y, x.dtype), *indices


def select_unless_quantised(op: Replacement) -> Outputs:
    """Between quantised layers it is better to dequantise first, which keeps those in int8."""
    source = selected_from(op.inputs(1)[0]).producer()
    return None if source and source.op_type.startswith(("QLinear", "Quantize")) else select(op)


def reduce_flags(op: Replacement) -> Outputs:
    x, axes = op.inputs(2)
    if x.dtype != ir.DataType.BOOL:
        return None
    y = op.emit(op.node.op_type, 1, op.cast(x, INT32), axes, **op.attributes())[0]
    return op.Greater(y, op.constant(0, INT32))


def scatter_flags(op: Replacement) -> Outputs:
    x, indices, updates = op.inputs(3)
    if x.dtype != ir.DataType.BOOL or op.attribute("reduction", "none") == "none":
        return None
    inputs = op.cast(x, INT32), indices, op.cast(updates, INT32)
    y = op.emit(op.node.op_type, 1, *inputs, **op.attributes())[0]
    return op.Greater(y, op.constant(0, INT32))


RULES: dict[str, Rule] = {
    "MaxPool": select_unless_quantised,
    "ReduceMax": reduce_flags,
    "ReduceMin": reduce_flags,
    "Resize": select_unless_quantised,
    "ScatterElements": scatter_flags,
    "ScatterND": scatter_flags,
}
LAST_RULES: dict[str, Rule] = {"MaxPool": select, "Resize": select}
