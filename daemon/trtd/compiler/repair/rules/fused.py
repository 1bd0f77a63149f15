"""The normalisations, activations and products that ONNX Runtime's optimiser fuses."""

from typing import Any

from trtd.compiler.repair.replacement import (
    FLOAT,
    INT32,
    Outputs,
    Replacement,
    Rule,
    Value,
    constant_of,
    rank_of,
)

_SKIP_EPSILON = 1e-12


def gelu(op: Replacement) -> Outputs:
    approximate = "tanh" if op.node.op_type == "FastGelu" else "none"
    return op.Gelu(op.plus(*op.inputs(2)), approximate=approximate)


def quick_gelu(op: Replacement) -> Outputs:
    x = op.inputs(1)[0]
    return op.Mul(x, op.Sigmoid(op.Mul(x, op.attribute("alpha", 1.702))))


def layer_norm(op: Replacement) -> Outputs:
    """TensorRT's has no outputs for the statistics."""
    if len(op.node.outputs) == 1:
        return None
    x, scale, bias = op.inputs(3)
    axes = list(range(op.attribute("axis", -1) % rank_of(x), rank_of(x)))
    mean = op.ReduceMean(op.cast(x, FLOAT), axes)
    inverse = _inverse_rms(op, op.Sub(op.cast(x, FLOAT), mean), axes, 1e-5)
    return op.LayerNormalization(x, scale, bias, **op.attributes()), mean, inverse


def simplified_layer_norm(op: Replacement) -> Outputs:
    x, scale = op.inputs(2)
    axis = op.attribute("axis", -1)
    axes = list(range(axis if axis < 0 else axis - rank_of(x), 0))
    return _rms_norm(op, x, scale, axes, 1e-5)


def skip_layer_norm(op: Replacement) -> Outputs:
    x, skip, scale, shift, bias = op.inputs(5)
    total = op.Add(op.plus(x, bias), skip)
    epsilon = op.attribute("epsilon", _SKIP_EPSILON)
    return op.LayerNormalization(total, scale, shift, epsilon=epsilon), None, None, total


def skip_simplified_layer_norm(op: Replacement) -> Outputs:
    x, skip, scale, bias = op.inputs(4)
    total = op.Add(op.plus(x, bias), skip)
    return _rms_norm(op, total, scale, [-1], _SKIP_EPSILON)[0], None, None, total


def embed_layer_norm(op: Replacement, inputs: list[Any] | None = None) -> Outputs:
    ids, segments, words, places, kinds, scale, shift, mask, positions = inputs or op.inputs(9)
    if positions is None:
        positions = op.arange(op.size(ids, 1))
    total = op.Add(op.Gather(words, ids), op.Gather(places, positions))
    if segments is not None:
        total = op.Add(total, op.Gather(kinds, segments))
    if mask is None:
        lengths = op.Expand(op.constant(0, INT32), op.size(ids, 0))
    else:
        lengths = op.ReduceSum(
            op.cast(op.Equal(mask, op.constant(1, INT32)), INT32), [1], keepdims=0
        )
    epsilon = op.attribute("epsilon", _SKIP_EPSILON)
    return op.LayerNormalization(total, scale, shift, epsilon=epsilon), lengths, total


def matmul(op: Replacement) -> Outputs:
    sides = []
    for x, side in zip(op.inputs(2), "AB", strict=True):
        order = list(range(rank_of(x)))
        if op.attribute(f"transBatch{side}"):
            order = [*order[1:-1], 0, order[-1]]
        if op.attribute(f"trans{side}"):
            order[-2:] = order[-2:][::-1]
        sides.append(x if order == sorted(order) else op.Transpose(x, perm=order))
    product, alpha = op.MatMul(*sides), op.attribute("alpha", 1.0)
    return product if alpha == 1 else op.Mul(product, alpha)


def gemm(op: Replacement) -> Outputs:
    own = [name for name in op.node.attributes if name.startswith("activation")]
    y = op.Gemm(*op.inputs(3), **op.attributes(*own))
    settings = {name.removeprefix("activation_"): op.attribute(name) for name in own}
    activation = settings.pop("activation", "Identity")
    if activation == "ScaledTanh":
        return op.Mul(op.Tanh(op.Mul(y, settings["beta"])), settings["alpha"])
    if activation == "ParametricSoftplus":
        return op.Mul(op.Softplus(op.Mul(y, settings["beta"])), settings["alpha"])
    return op.emit(activation, 1, y, **settings)


def conv(op: Replacement) -> Outputs:
    return convolution(op, *op.inputs(4))


def convolution(
    op: Replacement, x: Value, weights: Value, bias: Value | None, addend: Value | None
) -> Value:
    y = op.Conv(x, weights, bias, **op.attributes("activation", "activation_params"))
    y = op.plus(y, addend)
    activation = op.attribute("activation", "Identity")
    values = op.attribute("activation_params", [])
    if activation == "Clip":
        return op.Clip(y, *values)
    names = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}.get(activation, ())
    return op.emit(activation, 1, y, **dict(zip(names, values, strict=False)))[0]


def conv_transpose(op: Replacement) -> Outputs:
    x, weights, pads, bias = op.inputs(4)
    return op.ConvTranspose(x, weights, bias, pads=constant_of(pads).tolist(), **op.attributes())


def standard(op: Replacement) -> Outputs:
    """ONNX has since adopted it."""
    attributes = op.attributes()
    if op.node.op_type == "GridSample":
        attributes["mode"] = op.attribute("mode", "linear").removeprefix("bi")
    return op.emit(op.node.op_type, 1, *op.node.inputs, **attributes)


def expand_dims(op: Replacement) -> Outputs:
    x, axis = op.inputs(2)
    return op.Unsqueeze(x, [constant_of(axis).item()])


def _rms_norm(
    op: Replacement, x: Value, scale: Value, axes: list[int], epsilon: float
) -> tuple[Value, Value]:
    wide = op.cast(x, FLOAT)
    inverse = _inverse_rms(op, wide, axes, epsilon)
    return op.Mul(op.cast(op.Mul(wide, inverse)), scale), inverse


def _inverse_rms(op: Replacement, x: Value, axes: list[int], default_epsilon: float) -> Value:
    epsilon = op.constant(op.attribute("epsilon", default_epsilon), FLOAT)
    return op.Reciprocal(op.Sqrt(op.Add(op.ReduceMean(op.Mul(x, x), axes), epsilon)))


RULES: dict[str, Rule] = {
    "LayerNormalization": layer_norm,
    "SimplifiedLayerNormalization": simplified_layer_norm,
    "com.microsoft.BiasGelu": gelu,
    "com.microsoft.ConvTransposeWithDynamicPads": conv_transpose,
    "com.microsoft.DequantizeLinear": standard,
    "com.microsoft.EmbedLayerNormalization": embed_layer_norm,
    "com.microsoft.ExpandDims": expand_dims,
    "com.microsoft.FastGelu": gelu,
    "com.microsoft.FusedConv": conv,
    "com.microsoft.FusedGemm": gemm,
    "com.microsoft.FusedMatMul": matmul,
    "com.microsoft.GatherND": standard,
    "com.microsoft.Gelu": gelu,
    "com.microsoft.GridSample": standard,
    "com.microsoft.QuantizeLinear": standard,
    "com.microsoft.QuickGelu": quick_gelu,
    "com.microsoft.Range": standard,
    "com.microsoft.SimplifiedLayerNormalization": simplified_layer_norm,
    "com.microsoft.SkipLayerNormalization": skip_layer_norm,
    "com.microsoft.SkipSimplifiedLayerNormalization": skip_simplified_layer_norm,
    "com.microsoft.TransposeMatMul": matmul,
    "com.microsoft.Trilu": standard,
}
