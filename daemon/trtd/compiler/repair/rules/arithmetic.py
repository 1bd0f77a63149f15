"""Single operators that TensorRT lacks, or has only for some types and sizes."""

import numpy as np
import onnx_ir as ir

from trtd.compiler.repair.replacement import (
    INT64,
    Outputs,
    Replacement,
    Rule,
    Value,
    constant_of,
    dtype_of,
    known,
    lowest,
    rank_of,
    static_size,
)
from trtd.compiler.repair.rules.integers import halved

MOST_TOP_K = 3840
_LARGEST_LRN = 15


def top_k(op: Replacement) -> Outputs:
    """In rounds, each of which hides what the last one took."""
    x, k = op.inputs(2)
    if (given := known(k)) is None or (count := given.item()) <= MOST_TOP_K:
        return None
    axis, dtype = op.attribute("axis", -1), dtype_of(x)
    keys = x if op.attribute("largest", 1) else op.Neg(x)
    floor = lowest(dtype)
    hidden = -np.inf if dtype.is_floating_point() else floor
    keys, rounds = op.Max(keys, op.constant(floor + 1, dtype)), []
    for start in range(0, count, MOST_TOP_K):
        _, taken = op.emit("TopK", 2, keys, [min(MOST_TOP_K, count - start)], axis=axis)
        fill = op.Expand(op.constant(hidden, dtype), op.Shape(taken))
        keys = op.ScatterElements(keys, taken, fill, axis=axis)
        rounds.append(taken)
    indices = op.Concat(*rounds, axis=axis)
    return op.GatherElements(x, indices, axis=axis), indices


def arg_extreme(op: Replacement) -> Outputs:
    """TensorRT wants two axes or more."""
    x = op.inputs(1)[0]
    if x.shape is None or len(x.shape) != 1:
        return None
    attributes = op.attributes() | {"axis": 1}
    return op.Squeeze(op.emit(op.node.op_type, 1, op.Unsqueeze(x, [0]), **attributes)[0], [0])


def bit_shift(op: Replacement) -> Outputs:
    x, by = op.inputs(2)
    dtype, wide, by = dtype_of(x), op.cast(x, INT64), op.cast(by, INT64)
    powers = [1 << bit for bit in range(63)]
    if op.attribute("direction") != "RIGHT":
        factor = op.Gather([*powers, INT64.min, 0], op.Min(by, 64))
        return op.Cast(op.Mul(wide, factor), to=dtype)
    if dtype == ir.DataType.UINT64:  # The first step clears the bit that would be a sign.
        wide, by = op.Where(op.Equal(by, 0), wide, halved(op, wide)), op.Max(op.Sub(by, 1), 0)
    factor = op.Gather(powers, op.Min(by, 62))
    # Div rounds towards zero, and a shift down.
    return op.Cast(op.Div(op.Sub(wide, op.Mod(wide, factor)), factor), to=dtype)


def bitwise(op: Replacement) -> Outputs:
    a, b = op.inputs(2)
    dtype, left = dtype_of(a), op.cast(a, INT64)
    if b is None:
        return op.Cast(op.Sub(-1, left), to=dtype)
    right = op.cast(b, INT64)
    powers = np.array([1 << bit for bit in range(min(dtype.bitwidth, 63))])

    def bits(x: Value) -> Value:
        x = op.Unsqueeze(x, [-1])
        return op.Mod(op.Div(op.Sub(x, op.Mod(x, powers)), powers), 2)

    both = op.ReduceSum(op.Mul(op.Mul(bits(left), bits(right)), powers), [-1], keepdims=0)
    if dtype.bitwidth == 64:
        are_negative = op.And(op.Less(left, 0), op.Less(right, 0))
        both = op.Add(both, op.Where(are_negative, INT64.min, 0))
    times = {"BitwiseOr": 1, "BitwiseXor": 2}.get(op.node.op_type)
    y = op.Sub(op.Add(left, right), op.Mul(both, times)) if times else both
    return op.Cast(y, to=dtype)


def mod(op: Replacement) -> Outputs:
    """TensorRT's remainder of floats has the dividend's sign only."""
    a, b = op.inputs(2)
    if op.attribute("fmod") or not dtype_of(a).is_floating_point():
        return None
    rest = op.Mod(a, b, fmod=1)
    is_opposite = op.Less(op.Mul(op.Sign(rest), op.Sign(b)), 0.0)
    return op.Where(is_opposite, op.Add(rest, b), rest)


def cum_prod(op: Replacement) -> Outputs:
    """Each step doubles how far back the products reach."""
    x, given = op.inputs(2)
    axis, one = constant_of(given).item(), op.constant(1, dtype_of(x))
    length = static_size(x, axis)

    def shifted(y: Value, by: int) -> Value:
        if op.attribute("reverse"):
            return op.Pad(op.slice(y, axis, by), [0, by], one, [axis])
        return op.Pad(op.slice(y, axis, 0, length - by), [by, 0], one, [axis])

    y = shifted(x, 1) if op.attribute("exclusive") else op.Identity(x)
    for step in range((length - 1).bit_length()):
        y = op.Mul(y, shifted(y, 2**step))
    return y


def batch_norm(op: Replacement) -> Outputs:
    if not op.attribute("training_mode"):
        return None
    x, scale, bias, *running = op.inputs(5)
    axes = [0, *range(2, rank_of(x))]
    mean = op.ReduceMean(x, axes)
    centred = op.Sub(x, mean)
    variance = op.ReduceMean(op.Mul(centred, centred), axes)
    y = op.Div(centred, op.Sqrt(op.Add(variance, op.attribute("epsilon", 1e-5))))
    y = op.Add(op.Mul(y, op.Reshape(scale, op.Shape(mean))), op.Reshape(bias, op.Shape(mean)))
    kept = op.attribute("momentum", 0.9)
    return y, *(
        op.Add(op.Mul(old, kept), op.Mul(op.reshape(new, -1), 1 - kept))
        for old, new in zip(running, (mean, variance), strict=True)
    )


def celu(op: Replacement) -> Outputs:
    if not op.is_blamed:
        return None
    alpha = op.attribute("alpha", 1.0)
    return op.Mul(op.Elu(op.Div(op.inputs(1)[0], alpha)), alpha)


def local_response_norm(op: Replacement) -> Outputs:
    x, size = op.inputs(1)[0], op.attribute("size")
    if size % 2 and size <= _LARGEST_LRN and not op.is_blamed:
        return None
    squares = op.Pad(op.Mul(x, x), [(size - 1) // 2, size // 2], None, [1])
    windows = op.Add(op.Unsqueeze(op.arange(op.size(x, 1)), [1]), list(range(size)))
    mean = op.ReduceMean(op.Gather(squares, windows, axis=1), [2], keepdims=0)
    base = op.Add(op.Mul(mean, op.attribute("alpha", 1e-4)), op.attribute("bias", 1.0))
    return op.Div(x, op.Pow(base, op.attribute("beta", 0.75)))


RULES: dict[str, Rule] = {
    **dict.fromkeys(("BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"), bitwise),
    **dict.fromkeys(("ArgMax", "ArgMin"), arg_extreme),
    "BatchNormalization": batch_norm,
    "BitShift": bit_shift,
    "Celu": celu,
    "CumProd": cum_prod,
    "LRN": local_response_norm,
    "Mod": mod,
    "TopK": top_k,
}
