"""Operators on quantised tensors, as the float operator between Q/DQ nodes."""

from trtd.compiler.repair.replacement import (
    FLOAT,
    Outputs,
    Replacement,
    Rule,
    Value,
    dtype_of,
    rank_of,
    static_size,
)
from trtd.compiler.repair.rules.attention import packed_attention
from trtd.compiler.repair.rules.dynamic_quantisation import activations
from trtd.compiler.repair.rules.fused import embed_layer_norm
from trtd.compiler.repair.rules.quantisation import dequantized


def conv(op: Replacement) -> Outputs:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = op.inputs(9)
    if bias is not None:
        bias = op.Mul(op.cast(bias, FLOAT), op.Mul(x_scale, w_scale))
    y = op.Conv(
        _channels_first(op, dequantized(op, x, x_scale, x_zero)),
        dequantized(op, w, w_scale, w_zero, axis=0),
        bias,
        **op.attributes("channels_last"),
    )
    return _quantized(op, _channels_back(op, y), scale, zero)


def binary(op: Replacement) -> Outputs:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = op.inputs(8)
    left = dequantized(op, a, op.cast(a_scale, FLOAT), a_zero, axis=-2)
    right = dequantized(op, b, op.cast(b_scale, FLOAT), b_zero, axis=-1)
    return _quantized(op, op.emit(_plain(op), 1, left, right)[0], op.cast(scale, FLOAT), zero)


def unary(op: Replacement) -> Outputs:
    x, x_scale, x_zero, scale, zero = op.inputs(5)
    y = _channels_first(op, dequantized(op, x, x_scale, x_zero))
    if op.attribute("opset", 13) < 13:  # Softmax then spanned all the axes from this one on.
        flat = op.Softmax(op.Flatten(y, axis=op.attribute("axis", -1)), axis=1)
        y = op.Reshape(flat, op.Shape(y))
    else:
        y = op.emit(_plain(op), 1, y, **op.attributes("channels_last", "opset"))[0]
    return _quantized(op, _channels_back(op, y), scale, zero)


def concat(op: Replacement) -> Outputs:
    scale, zero, *rest = op.inputs(len(op.node.inputs))
    parts = (dequantized(op, *rest[at : at + 3]) for at in range(0, len(rest), 3))
    return op.QuantizeLinear(op.Concat(*parts, **op.attributes()), scale, zero)


def where(op: Replacement) -> Outputs:
    condition, *sides, scale, zero = op.inputs(9)
    y = op.Where(condition, dequantized(op, *sides[:3]), dequantized(op, *sides[3:]))
    return op.QuantizeLinear(y, scale, zero)


def gemm(op: Replacement) -> Outputs:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = op.inputs(9)
    if bias is not None:
        step = op.Mul(op.Mul(a_scale, b_scale), op.attribute("alpha", 1.0))
        bias = op.Mul(op.cast(bias, FLOAT), step)
    right = dequantized(op, b, b_scale, b_zero, axis=0 if op.attribute("transB") else 1)
    y = op.Gemm(dequantized(op, a, a_scale, a_zero), right, bias, **op.attributes())
    return y if scale is None else _quantized(op, y, scale, zero)


def max_pool(op: Replacement) -> Outputs:
    x = op.inputs(1)[0]
    last = rank_of(x) - 1
    y = op.MaxPool(op.Transpose(x, perm=[0, last, *range(1, last)]), **op.attributes())
    return op.Transpose(y, perm=[0, *range(2, last + 1), 1])


def attention(op: Replacement) -> Outputs:
    x, w, bias, x_scale, w_scale, mask, x_zero, w_zero, past = op.inputs(9)
    y = op.MatMul(activations(op, x, x_scale, x_zero), dequantized(op, w, w_scale, w_zero))
    return packed_attention(op, op.Add(y, bias), static_size(w, 1), mask, past)


def embedding(op: Replacement) -> Outputs:
    given = op.inputs(18)
    tables = [
        table and dequantized(op, table, scale, zero)
        for table, scale, zero in zip(given[2:7], given[8:13], given[13:], strict=True)
    ]
    return embed_layer_norm(op, [*given[:2], *tables, given[7], None])


def _quantized(op: Replacement, y: Value, scale: Value, zero: Value | None) -> Value:
    if zero is None:
        zero = op.constant(0, dtype_of(op.inputs(1)[0]))
    return op.QuantizeLinear(y, op.scalar(scale), op.scalar(zero))


def _plain(op: Replacement) -> str:
    return op.node.op_type.removeprefix("QLinear")


def _channels_first(op: Replacement, x: Value) -> Value:
    if not op.attribute("channels_last"):
        return x
    last = rank_of(op.inputs(1)[0]) - 1
    return op.Transpose(x, perm=[0, last, *range(1, last)])


def _channels_back(op: Replacement, y: Value) -> Value:
    if not op.attribute("channels_last"):
        return y
    return op.Transpose(y, perm=[0, *range(2, rank_of(op.inputs(1)[0])), 1])


RULES: dict[str, Rule] = {
    "QLinearConv": conv,
    "QLinearMatMul": binary,
    "com.microsoft.NhwcMaxPool": max_pool,
    "com.microsoft.QAttention": attention,
    "com.microsoft.QEmbedLayerNormalization": embedding,
    "com.microsoft.QGemm": gemm,
    "com.microsoft.QLinearAdd": binary,
    "com.microsoft.QLinearAveragePool": unary,
    "com.microsoft.QLinearConcat": concat,
    "com.microsoft.QLinearConv": conv,
    "com.microsoft.QLinearGlobalAveragePool": unary,
    "com.microsoft.QLinearLeakyRelu": unary,
    "com.microsoft.QLinearMul": binary,
    "com.microsoft.QLinearSigmoid": unary,
    "com.microsoft.QLinearSoftmax": unary,
    "com.microsoft.QLinearWhere": where,
}
