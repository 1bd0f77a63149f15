"""Q/DQ forms that TensorRT lacks. Weights stay in eight bits or four."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.structure import operands
from trtd.compiler.repair.replacement import (
    FLOAT,
    Outputs,
    Replacement,
    Rule,
    Value,
    dtype_of,
    known,
    producer,
    rank_of,
)

_T = ir.DataType
SIGNED = {_T.UINT8: _T.INT8, _T.UINT4: _T.INT4, _T.INT8: _T.INT8, _T.INT4: _T.INT4}
SIMULATED = "quantisation that TensorRT lacks is computed in floating point, at that speed"
# Each of their results is one of their first input's values, so they commute with dequantising.
_SELECTING = (
    *("DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "MaxPool", "Reshape", "Resize"),
    *("Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)


def quantize(op: Replacement) -> Outputs:
    x, scale, zero = op.inputs(3)
    result = op.node.outputs[0]
    dtype = dtype_of(result)
    is_paired = not result.is_graph_output() and all(
        node.op_type == "DequantizeLinear" and _is_symmetric(node.inputs[2:], dtype)
        for node in result.consumers()
    )
    is_native = is_paired and dtype == _T.INT8 and _is_symmetric([zero], dtype)
    if dtype.is_floating_point() or (is_native and _is_positive(scale)):
        return None
    if is_paired and dtype == _T.UINT8 and _is_symmetric([zero], dtype) and _is_positive(scale):
        signed = op.QuantizeLinear(x, scale, np.zeros(zero.shape, np.int8), **op.attributes())
        unsigned = op.Cast(op.Add(op.cast(signed, _T.INT32), np.int32(128)), to=dtype)
        unsigned.dtype = dtype  # So that its readers find `signed` in this same round.
        return unsigned
    op.notes.append(SIMULATED)
    y = op.Round(op.Div(op.cast(x, FLOAT), _spread(op, op.cast(scale, FLOAT), scale, x)))
    if zero is not None:
        y = op.Add(y, _spread(op, as_float(op, zero), zero, x))
    y = op.Clip(y, np.float32(dtype.min), np.float32(dtype.max))
    return op.Cast(y, to=dtype)


def dequantize(op: Replacement) -> Outputs:
    x, scale, zero = op.inputs(3)
    dtype = dtype_of(x)
    if dtype.is_floating_point():
        return None
    if known(x) is not None and rank_of(x) < 2:  # TensorRT cannot broadcast it while quantised.
        return _in_float(op, x, scale, zero)
    is_native = dtype in (_T.INT8, _T.INT4) and _is_symmetric([zero], dtype) and _is_positive(scale)
    if known(x) is not None and dtype in SIGNED:
        return None if is_native else _weights(op, x, scale, zero)
    if is_native and (producer(x, "QuantizeLinear") or x.is_graph_input()):
        return None
    if (signed := _signed_source(x)) is not None:
        return op.DequantizeLinear(signed, scale, np.zeros(zero.shape, np.int8), **op.attributes())
    return _in_float(op, x, scale, zero)


def dequantize_earlier(op: Replacement) -> Outputs:
    """TensorRT reads a quantised tensor only through this operator."""
    x, scale, zero = op.inputs(3)
    node = producer(x, *_SELECTING)
    if not node or node.domain or not is_one(scale) or not _is_positive(scale):
        return None
    if node.attributes.get_string("mode", "nearest") in ("linear", "cubic"):
        return None
    source, *rest = node.inputs
    root = selected_from(x)
    if known(root) is None and not producer(root, "QuantizeLinear"):
        return None
    moved = op.DequantizeLinear(source, scale, zero)
    y = op.emit(node.op_type, len(node.outputs), moved, *rest, **node.attributes)[x.index() or 0]
    is_native = x.dtype == _T.INT8 and _is_symmetric([zero], _T.INT8)
    if known(root) is not None or not is_native:
        return y
    # It changes no value, and lets the next layer run in int8.
    return op.DequantizeLinear(op.QuantizeLinear(y, scale, np.int8(0)), scale, np.int8(0))


def selected_from(x: Value) -> Value:
    while node := producer(x, *_SELECTING, "NhwcMaxPool"):
        x = operands(node)[0]
    return x


def _in_float(op: Replacement, x: Value, scale: Value, zero: Value | None) -> Value:
    y = as_float(op, x)
    if zero is not None:
        y = op.Sub(y, _spread(op, as_float(op, zero), zero, x))
    return op.cast(op.Mul(y, _spread(op, op.cast(scale, FLOAT), scale, x)))


def dequantized(
    op: Replacement, x: Value, scale: Value, zero: Value | None, axis: int = 1
) -> Value:
    """ONNX Runtime's operators let a scale or a zero point be one number beside a vector."""
    if all(each is None or is_one(each) for each in (scale, zero)):
        return op.DequantizeLinear(x, op.scalar(scale), zero and op.scalar(zero))
    count = op.size(x, axis)
    vectors = (each and op.Expand(op.reshape(each, -1), count) for each in (scale, zero))
    return op.DequantizeLinear(x, *vectors, axis=axis % rank_of(x))


def _weights(op: Replacement, x: Value, scale: Value, zero: Value | None) -> Value:
    """(x - zero) * scale is (x - middle) * scale, which TensorRT keeps small, plus an offset."""
    dtype, stored, steps = dtype_of(x), known(x), known(scale)
    assert stored is not None
    middle = 0 if dtype.is_signed() else 2 ** (dtype.bitwidth - 1)
    signed = op.constant(stored.astype(np.int16) - middle, SIGNED[dtype])
    if steps is not None and (steps > 0).all():
        y = op.DequantizeLinear(signed, scale, **op.attributes())
    else:
        y = op.Mul(op.DequantizeLinear(signed, 1.0), _spread(op, scale, scale, x))
    if _is_symmetric([zero], dtype):
        return y
    shift = op.constant(float(middle), FLOAT)
    if zero is not None:
        shift = op.Sub(shift, as_float(op, zero))
    return op.Add(y, _spread(op, op.Mul(op.cast(shift), scale), scale, x))


def _spread(op: Replacement, values: Value, like: Value, x: Value) -> Value:
    """Values for each channel or block, in a shape that broadcasts against `x`."""
    if is_one(like):
        return op.scalar(values)
    axis = op.attribute("axis", 1) % rank_of(x)
    if block := op.attribute("block_size"):
        return op.Gather(values, op.Div(op.arange(op.size(x, axis)), block), axis=axis)
    return op.reshape(values, -1, *[1] * (rank_of(x) - 1 - axis))


def as_float(op: Replacement, x: Value) -> Value:
    if (array := known(x)) is not None:
        return op.constant(array, FLOAT)
    cast = producer(x, "Cast")
    clip = cast and producer(cast.inputs[0], "Clip")
    if cast and clip and clip.doc_string == cast.doc_string:
        return clip.outputs[0]  # As `quantize` wrote it: whole numbers, and in range.
    return op.cast(x, FLOAT)


def _signed_source(x: Value) -> Value | None:
    """The int8 tensor that `quantize` made a symmetric uint8 one from."""
    cast = producer(x, "Cast")
    add = cast and producer(cast.inputs[0], "Add")
    widen = add and producer(add.inputs[0], "Cast")
    source = widen and producer(widen.inputs[0], "QuantizeLinear")
    return source.outputs[0] if cast and source and source.doc_string == cast.doc_string else None


def _is_symmetric(zero: Sequence[Value | None], dtype: ir.DataType) -> bool:
    if not zero or zero[0] is None:
        return dtype.is_signed()
    middle = 0 if dtype.is_signed() else 2 ** (dtype.bitwidth - 1)
    return (array := known(zero[0])) is not None and bool((array.astype(np.int64) == middle).all())


def _is_positive(scale: Value) -> bool:
    return (array := known(scale)) is not None and bool((array > 0).all())


def is_one(value: Value) -> bool:
    return value.shape is not None and all(size == 1 for size in value.shape)


RULES: dict[str, Rule] = {"DequantizeLinear": dequantize_earlier}
LAST_RULES: dict[str, Rule] = {"DequantizeLinear": dequantize, "QuantizeLinear": quantize}
