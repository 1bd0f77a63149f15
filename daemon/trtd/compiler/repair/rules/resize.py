"""The modes of Resize that TensorRT lacks, as one product with filter weights for each axis."""

import itertools
from typing import NamedTuple

import numpy as np

from trtd.compiler.repair.replacement import (
    FLOAT,
    INT64,
    Outputs,
    Replacement,
    Rule,
    Value,
    constant_of,
    dtype_of,
    known,
    rank_of,
)

_LACKING = ("half_pixel_symmetric", "tf_crop_and_resize", "tf_half_pixel_for_nn")
_TIE = 1e-6  # ONNX Runtime takes a place that is this near to half way for a tie.


class _Axis(NamedTuple):
    number: int
    size: Value  # These three are floats.
    new_size: Value
    scale: Value
    region: tuple[Value, Value] | None


def resize(op: Replacement) -> Outputs:
    transform = op.attribute("coordinate_transformation_mode", "half_pixel")
    is_stretched = op.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
    if is_stretched and not (op.is_blamed or op.attribute("antialias") or transform in _LACKING):
        return None
    x = op.inputs(1)[0]
    rank, dtype, op.float_type = rank_of(x), x.dtype, FLOAT
    y, outside, is_integer = op.cast(x), [], dtype_of(x).is_integer()
    for axis in reversed(_axes(op, x)):
        steps = op.cast(op.arange(op.reshape(op.cast(axis.new_size, INT64), 1)))
        # ONNX Runtime copies an axis whose scale is 1, whatever the transform.
        places = op.Where(op.Equal(axis.scale, 1.0), steps, _places(op, axis, steps, transform))
        if op.attribute("mode", "nearest") == "nearest":
            y = op.Gather(y, _nearest(op, axis, places), axis=axis.number)
        else:
            order = list(range(rank))
            order[axis.number], order[-1] = order[-1], order[axis.number]
            product = op.MatMul(op.Transpose(y, perm=order), _weights(op, axis, places))
            y = op.Transpose(product, perm=order)
            if is_integer and op.attribute("antialias"):  # As image libraries do, after each axis.
                y = op.Clip(op.Floor(op.Add(y, 0.5)), 1.0 * dtype.min, 1.0 * dtype.max)
        if transform == "tf_crop_and_resize":
            beyond = op.Or(op.Less(places, 0.0), op.Greater(places, op.Sub(axis.size, 1.0)))
            outside.append(op.reshape(beyond, -1, *[1] * (rank - 1 - axis.number)))
    for beyond in outside:
        y = op.Where(beyond, op.attribute("extrapolation_value", 0.0), y)
    if is_integer and op.attribute("mode", "nearest") != "nearest":
        op.approximates("an image of integers is resized in floating point, and may differ by one")
        y = op.Clip(y, 1.0 * dtype.min, 1.0 * dtype.max)
    return op.cast(y, dtype)


def _axes(op: Replacement, x: Value) -> list[_Axis]:
    """Those that change."""
    _, roi, scales, sizes = op.inputs(4)
    axes = [axis % rank_of(x) for axis in op.attribute("axes", range(rank_of(x)))]
    old = op.cast(op.Gather(op.Shape(x), axes))
    if sizes is None:
        is_same = (constant_of(scales) == 1).tolist()
        new = op.Floor(op.Mul(old, scales))
    else:
        is_same = [_keeps_size(x, axis, sizes, at) for at, axis in enumerate(axes)]
        new = op.cast(sizes)
        scales = op.Div(new, old)
        if (policy := op.attribute("keep_aspect_ratio_policy", "stretch")) != "stretch":
            common = op.ReduceMin(scales) if policy == "not_larger" else op.ReduceMax(scales)
            scales, is_same = op.Expand(common, [len(axes)]), [False] * len(axes)
            new = op.Floor(op.Add(op.Mul(old, scales), 0.5))
    regions: list[tuple[Value, Value] | None] = [None] * len(axes)
    if op.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        given, count = known(roi), len(axes)
        for at in range(count):
            if not is_same[at] if given is None else given[at::count].tolist() != [0, 1]:
                regions[at] = op.Gather(op.cast(roi), at), op.Gather(op.cast(roi), count + at)
    return [
        _Axis(axis, op.Gather(old, at), op.Gather(new, at), op.Gather(scales, at), regions[at])
        for at, axis in enumerate(axes)
        if not is_same[at] or regions[at]
    ]


def _keeps_size(x: Value, axis: int, sizes: Value, at: int) -> bool:
    given = known(sizes)
    return given is not None and x.shape is not None and int(given[at]) == x.shape[axis]


def _places(op: Replacement, axis: _Axis, steps: Value, transform: str) -> Value:
    """Where in the input each output lies."""
    last, new_last = op.Sub(axis.size, 1.0), op.Sub(axis.new_size, 1.0)
    is_single = op.Equal(new_last, 0.0)
    centred = op.Sub(op.Div(op.Add(steps, 0.5), axis.scale), 0.5)
    if transform == "asymmetric":
        return op.Div(steps, axis.scale)
    if transform == "align_corners":
        return op.Div(op.Mul(steps, last), op.Max(new_last, 1.0))
    if transform == "pytorch_half_pixel":
        return op.Where(is_single, 0.0, centred)
    if transform == "tf_half_pixel_for_nn":
        return op.Add(centred, 0.5)
    if transform == "half_pixel_symmetric":
        kept = op.Div(axis.new_size, op.Mul(axis.scale, axis.size))
        offset = op.Mul(op.Mul(axis.size, 0.5), op.Sub(1.0, kept))
        # ONNX Runtime divides in float64 here, and rounds once. That decides the nearest pixel.
        rounded = op.Add(centred, offset)
        lost = _lost_in_division(op, op.Add(steps, 0.5), axis.scale)
        return op.Add(rounded, op.Add(lost, _lost_in_sum(op, centred, offset, rounded)))
    if transform == "tf_crop_and_resize":
        low, high = axis.region or (op.constant(0.0), op.constant(1.0))
        along = op.Div(op.Mul(op.Mul(steps, op.Sub(high, low)), last), op.Max(new_last, 1.0))
        middle = op.Mul(op.Mul(op.Add(low, high), 0.5), last)
        return op.Where(is_single, middle, op.Add(op.Mul(low, last), along))
    return centred


def _lost_in_sum(op: Replacement, a: Value, b: Value, total: Value) -> Value:
    of_b = op.Sub(total, a)
    return op.Add(op.Sub(a, op.Sub(total, of_b)), op.Sub(b, of_b))


def _lost_in_division(op: Replacement, a: Value, b: Value) -> Value:
    """What `a / b` is short of the true quotient. Halves of twelve bits have exact products."""

    def halves(x: Value) -> tuple[Value, Value]:
        spread = op.Mul(x, 2.0**12 + 1)
        high = op.Sub(spread, op.Sub(spread, x))
        return high, op.Sub(x, high)

    rest = a
    for one, other in itertools.product(halves(op.Div(a, b)), halves(b)):
        rest = op.Sub(rest, op.Mul(one, other))
    return op.Div(rest, b)


def _nearest(op: Replacement, axis: _Axis, places: Value) -> Value:
    mode, below = op.attribute("nearest_mode", "round_prefer_floor"), op.Floor(places)
    if mode in ("floor", "ceil"):
        index = below if mode == "floor" else op.Ceil(places)
    else:
        excess = op.Sub(op.Sub(places, below), 0.5)
        is_up = op.Greater(excess, _TIE if mode == "round_prefer_floor" else -_TIE)
        index = op.Add(below, op.cast(is_up))
    return op.cast(op.Min(op.Max(index, 0.0), op.Sub(axis.size, 1.0)), INT64)


def _weights(op: Replacement, axis: _Axis, places: Value) -> Value:
    """A row for each input and a column for each output."""
    size = op.size(op.inputs(1)[0], axis.number)
    # The filter reaches past the edges by two inputs, or by two outputs if it is widened.
    margin = op.sizes(3)
    narrowing = op.constant(1.0)
    if op.attribute("antialias"):
        narrowing = op.Min(axis.scale, 1.0)
        margin = op.Add(margin, op.cast(op.Div(2.0, narrowing), INT64))
    end = op.Add(margin, size)
    taps = op.Unsqueeze(op.cast(op.Sub(op.arange(op.Add(end, margin)), margin)), [1])
    every = _filter(op, op.Abs(op.Mul(op.Sub(taps, places), narrowing)))
    weights = op.slice(every, 0, margin, end)
    if not op.attribute("exclude_outside"):  # Beyond an edge, the edge repeats.
        inner = op.slice(taps, 0, margin, end)
        for edge, part in ((0.0, (0, margin)), (op.Sub(axis.size, 1.0), (end,))):
            beyond = op.ReduceSum(op.slice(every, 0, *part), [0])
            weights = op.Add(weights, op.Where(op.Equal(inner, edge), beyond, 0.0))
    return op.Div(weights, op.Max(op.ReduceSum(weights, [0]), float(np.finfo(np.float16).tiny)))


def _filter(op: Replacement, distance: Value) -> Value:
    if op.attribute("mode") == "linear":
        return op.Max(op.Sub(1.0, distance), 0.0)
    a = op.attribute("cubic_coeff_a", -0.75)

    def polynomial(*factors: float) -> Value:
        y = op.constant(factors[0])
        for factor in factors[1:]:
            y = op.Add(op.Mul(y, op.Min(distance, 2.0)), factor)
        return y

    near, far = polynomial(a + 2, -(a + 3), 0.0, 1.0), polynomial(a, -5 * a, 8 * a, -4 * a)
    return op.Where(op.Less(distance, 1.0), near, far)


RULES: dict[str, Rule] = {"Resize": resize}
