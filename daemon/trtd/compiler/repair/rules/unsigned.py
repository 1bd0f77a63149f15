"""The operators that would take the highest bit of a uint64 for a sign, once it is an int64."""

import onnx_ir as ir

from trtd.compiler.repair.replacement import (
    FLOAT,
    INT64,
    Outputs,
    Replacement,
    Rule,
    Value,
    operands,
)

_UINT64 = ir.DataType.UINT64
_COMPARING = ("ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_SELECTING = ("Clip", "Max", "Min", "ReduceMax", "ReduceMin", "TopK")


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
}
