"""Activations that are quantised as the graph runs, and the integer products that take them."""

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.structure import operands
from trtd.compiler.repair.replacement import (
    FLOAT,
    INT32,
    Outputs,
    Replacement,
    Rule,
    Value,
    known,
    producer,
    rank_of,
)
from trtd.compiler.repair.rules.quantisation import SIMULATED, as_float, dequantized, is_one

UNQUANTISED = "activations that the original quantises as it runs stay in floating point"
# Integer weights are divided by this, and the product multiplied, so that fp16 cannot overflow.
_WEIGHT_RANGE = 128.0


def leave_unquantised(op: Replacement) -> Outputs:
    """Where only integer products use the result, they take the floats as they are."""
    q, _, zero = op.node.outputs
    if not op.may_approximate or any(value.is_graph_output() for value in op.node.outputs):
        return None
    if not all(
        _is_rescaled(node) and node.inputs[0] is q and known(node.inputs[1]) is not None
        for node in (*q.consumers(), *zero.consumers())
    ):
        return None
    op.approximates(UNQUANTISED)
    return op.Identity(op.inputs(1)[0]), op.constant(_WEIGHT_RANGE), op.constant(0.0)


def quantize(op: Replacement) -> Outputs:
    x = op.inputs(1)[0]
    low, high = op.Min(op.ReduceMin(x, keepdims=0), 0.0), op.Max(op.ReduceMax(x, keepdims=0), 0.0)
    scale = op.Where(op.Equal(low, high), 1.0, op.Div(op.Sub(high, low), 255.0))
    shift = op.Round(op.Clip(op.Div(op.Neg(low), scale), 0.0, 255.0))
    y = op.Clip(op.Add(op.Round(op.Div(x, scale)), shift), 0.0, 255.0)
    op.notes.append(SIMULATED)
    return op.Cast(y, to=ir.DataType.UINT8), scale, op.Cast(shift, to=ir.DataType.UINT8)


def float_product(op: Replacement) -> Outputs:
    """Of activations that were left unquantised."""
    x, weights, _, zero = op.inputs(4)
    source = operands(copy)[0] if (copy := producer(x, "Identity")) else x
    if source.dtype != FLOAT:
        return None
    return _multiply(op, x, _small_weights(op, weights, zero, 1 / _WEIGHT_RANGE))


def integer_product(op: Replacement) -> Outputs:
    x, weights, x_zero, w_zero = op.inputs(4)
    if x_zero is not None and not is_one(x_zero) and rank_of(x_zero) == 1:
        x_zero = op.Unsqueeze(x_zero, [-1])
    if known(weights) is not None and (w_zero is None or rank_of(w_zero) < 2):
        right = _small_weights(op, weights, w_zero, 1.0)
    else:
        if w_zero is not None and op.node.op_type == "ConvInteger":
            w_zero = op.reshape(w_zero, -1, *[1] * (rank_of(weights) - 1))
        right = _centred(op, weights, w_zero)
    op.notes.append(SIMULATED)
    return op.Cast(op.Round(_multiply(op, _centred(op, x, x_zero), right)), to=INT32)


def dynamic_matmul(op: Replacement) -> Outputs:
    x, w, scale, zero, bias = op.inputs(5)
    if op.may_approximate:
        op.approximates(UNQUANTISED)
    else:
        x = op.DequantizeLinear(*op.emit("DynamicQuantizeLinear", 3, x))
    return op.plus(op.MatMul(x, dequantized(op, w, scale, zero, axis=-1)), bias)


def matmul_to_float(op: Replacement) -> Outputs:
    x, w, x_scale, w_scale, x_zero, w_zero, bias = op.inputs(7)
    x = activations(op, x, x_scale, x_zero)
    return op.plus(op.MatMul(x, dequantized(op, w, w_scale, w_zero, axis=-1)), bias)


def lstm(op: Replacement) -> Outputs:
    x, w, r, *rest, w_scale, w_zero, r_scale, r_zero = op.inputs(12)
    op.approximates(UNQUANTISED)
    weights = []
    for q, scale, zero in ((w, w_scale, w_zero), (r, r_scale, r_zero)):
        shape = (op.size(q, 0), 1, -1)
        centred = op.Sub(as_float(op, q), op.reshape(as_float(op, zero), *shape))
        weights.append(op.Transpose(op.Mul(centred, op.reshape(scale, *shape)), perm=[0, 2, 1]))
    return op.emit("LSTM", 3, x, *weights, *rest, **op.attributes())


def activations(op: Replacement, x: Value, scale: Value, zero: Value | None) -> Value:
    source = producer(x, "DynamicQuantizeLinear")
    if op.may_approximate and source and source.outputs[1] is scale:
        op.approximates(UNQUANTISED)
        return op.Identity(source.inputs[0])
    return op.Mul(op.cast(_centred(op, x, zero)), scale)


def _multiply(op: Replacement, x: Value, weights: Value) -> Value:
    operator = "Conv" if op.node.op_type == "ConvInteger" else "MatMul"
    return op.emit(operator, 1, x, weights, **op.attributes())[0]


def _small_weights(op: Replacement, weights: Value, zero: Value | None, step: float) -> Value:
    axis = 0 if op.node.op_type == "ConvInteger" else -1
    return dequantized(op, weights, op.constant(np.float32(step)), zero, axis)


def _centred(op: Replacement, q: Value, zero: Value | None) -> Value:
    return as_float(op, q) if zero is None else op.Sub(as_float(op, q), as_float(op, zero))


def _is_rescaled(node: ir.Node) -> bool:
    """An integer product that goes straight to floating point."""
    result = node.outputs[0]
    return (
        node.op_type in ("ConvInteger", "MatMulInteger")
        and not result.is_graph_output()
        and all(u.op_type == "Cast" and u.outputs[0].dtype == FLOAT for u in result.consumers())
    )


RULES: dict[str, Rule] = {
    "ConvInteger": float_product,
    "DynamicQuantizeLinear": leave_unquantised,
    "MatMulInteger": float_product,
    "com.microsoft.DynamicQuantizeLSTM": lstm,
    "com.microsoft.DynamicQuantizeMatMul": dynamic_matmul,
    "com.microsoft.MatMulIntegerToFloat": matmul_to_float,
}
LAST_RULES: dict[str, Rule] = {
    "ConvInteger": integer_product,
    "DynamicQuantizeLinear": quantize,
    "MatMulInteger": integer_product,
    "com.microsoft.MatMulInteger16": integer_product,
}
