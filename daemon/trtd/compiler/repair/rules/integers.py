"""Operators that TensorRT has, but not for integers or booleans.

Some would take the highest bit of a uint64 for a sign, once it is an int64.
"""

import onnx_ir as ir

from trtd.compiler.graph.structure import operands
from trtd.compiler.repair.replacement import FLOAT, INT32, INT64, Outputs, Replacement, Rule, Value
from trtd.compiler.repair.rules.quantisation import selected_from

_UINT64 = ir.DataType.UINT64
_COMPARING = ("ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_SELECTING = ("Clip", "Max", "Min", "TopK")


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


def extreme(op: Replacement) -> Outputs:
    x, axes = op.inputs(2)
    if x.dtype != ir.DataType.BOOL:
        return compare(op)
    y = op.emit(op.node.op_type, 1, op.cast(x, INT32), axes, **op.attributes())[0]
    return op.Greater(y, op.constant(0, INT32))


def scatter_flags(op: Replacement) -> Outputs:
    x, indices, updates = op.inputs(3)
    if x.dtype != ir.DataType.BOOL or op.attribute("reduction", "none") == "none":
        return None
    inputs = op.cast(x, INT32), indices, op.cast(updates, INT32)
    y = op.emit(op.node.op_type, 1, *inputs, **op.attributes())[0]
    return op.Greater(y, op.constant(0, INT32))


def choose_flags(op: Replacement) -> Outputs:
    """Padding writes these, and ONNX Runtime has no Where on bool to prove them with."""
    condition, one, other = op.inputs(3)
    if one.dtype != ir.DataType.BOOL:
        return None
    return op.Or(op.And(condition, one), op.And(op.Not(condition), other))


def compare(op: Replacement) -> Outputs:
    if not _is_unsigned(op):
        return None
    inputs = (_flipped(op, x) if x and x.dtype == _UINT64 else x for x in op.node.inputs)
    y, *indices = op.emit(op.node.op_type, len(op.node.outputs), *inputs, **op.attributes())
    return (y if op.node.op_type in _COMPARING else op.Cast(_flipped(op, y), to=_UINT64)), *indices


def divide(op: Replacement) -> Outputs:
    """Twice the quotient of half the dividend is at most one short."""
    if not _is_unsigned(op):
        return None
    a, b = (op.cast(x, INT64) for x in op.inputs(2))
    quotient = op.Where(op.Less(b, 0), 0, op.Mul(op.Div(halved(op, a), b), 2))
    rest = op.Sub(a, op.Mul(quotient, b))
    is_short = op.cast(op.GreaterOrEqual(_flipped(op, rest), _flipped(op, b)), INT64)
    if op.node.op_type == "Div":
        return op.Cast(op.Add(quotient, is_short), to=_UINT64)
    return op.Cast(op.Sub(rest, op.Mul(is_short, b)), to=_UINT64)


def to_float(op: Replacement) -> Outputs:
    dtype = ir.DataType(op.attribute("to"))
    if not _is_unsigned(op) or not dtype.is_floating_point():
        return None
    x = op.cast(op.inputs(1)[0], INT64)
    lost = op.Where(op.Less(x, 0), op.constant(2.0**64, FLOAT), op.constant(0.0, FLOAT))
    return op.Cast(op.Add(op.cast(x, FLOAT), lost), to=dtype)


def halved(op: Replacement, x: Value) -> Value:
    """The bits of an int64, shifted down by one. The result is never negative."""
    half = op.Div(op.Sub(x, op.Mod(x, 2)), 2)
    return op.Sub(half, op.Where(op.Less(x, 0), INT64.min, 0))


def _flipped(op: Replacement, x: Value) -> Value:
    """With the highest bit inverted, signed numbers are in the order of the unsigned ones."""
    return op.Add(op.cast(x, INT64), INT64.min)


def _is_unsigned(op: Replacement) -> bool:
    return operands(op.node)[0].dtype == _UINT64


RULES: dict[str, Rule] = {
    **dict.fromkeys((*_COMPARING, *_SELECTING), compare),
    "Cast": to_float,
    "Div": divide,
    "Mod": divide,
    "MaxPool": select_unless_quantised,
    "ReduceMax": extreme,
    "ReduceMin": extreme,
    "Resize": select_unless_quantised,
    "ScatterElements": scatter_flags,
    "ScatterND": scatter_flags,
    "Where": choose_flags,
}
LAST_RULES: dict[str, Rule] = {"MaxPool": select, "Resize": select}
