"""Pooling with dilations, indices or any norm: windows are gathered, one axis at a time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from trtd.compiler.repair.replacement import (
    INT64,
    Outputs,
    Replacement,
    Rule,
    Value,
    dtype_of,
    lowest,
    rank_of,
)


class _Windows(NamedTuple):
    """Along one axis. Each tensor has a row for each window, and broadcasts against the rest."""

    axis: int
    places: Value
    inside: Value  # Within the input.
    padded: Value  # Within the input and its padding.


def max_pool(op: Replacement) -> Outputs:
    x = op.inputs(1)[0]
    if not _is_refused(op) and len(op.node.outputs) == 1:
        return None
    y, floor = x, lowest(dtype_of(x))
    found = _flat_places(op, x) if op.needs(1) else None
    for each in _windows(op, x):
        values = op.Where(each.inside, op.Gather(y, each.places, axis=each.axis), floor)
        top = op.ReduceMax(values, [each.axis + 1])
        y = op.Squeeze(top, [each.axis + 1])
        if found is not None:  # Of equal values the first wins, which has the lowest place.
            is_top = op.And(op.Equal(values, top), each.inside)
            places = op.Where(is_top, op.Gather(found, each.places, axis=each.axis), INT64.max)
            found = op.ReduceMin(places, [each.axis + 1], keepdims=0)
    if found is not None and op.attribute("storage_order"):
        found = op.Gather(_column_major(op, x), found)
    return y, found


def average_pool(op: Replacement) -> Outputs:
    if not _is_refused(op):
        return None
    x: Value = op.inputs(1)[0]
    y = x
    for each in _windows(op, x):
        counted = each.padded if op.attribute("count_include_pad") else each.inside
        count = op.ReduceSum(op.cast(counted), [1], keepdims=0)
        y = op.Div(_sum(op, y, each), op.Max(count, 1.0))
    return y


def lp_pool(op: Replacement) -> Outputs:
    x, power = op.inputs(1)[0], float(op.attribute("p", 2))
    if not _is_refused(op) and power in (1, 2):
        return None
    y = op.Pow(op.Abs(x), power)
    if op.node.op_type == "GlobalLpPool":
        y = op.ReduceSum(y, list(range(2, rank_of(x))))
    for each in _windows(op, x):
        y = _sum(op, y, each)
    return op.Pow(y, 1 / power)


def _is_refused(op: Replacement) -> bool:
    is_dilated = math.prod(op.attribute("dilations", [])) > 1
    return op.is_blamed or is_dilated or len(op.attribute("kernel_shape", [])) > 3


def _sum(op: Replacement, x: Value, windows: _Windows) -> Value:
    values = op.Where(windows.inside, op.Gather(x, windows.places, axis=windows.axis), 0.0)
    return op.ReduceSum(values, [windows.axis + 1], keepdims=0)


def _windows(op: Replacement, x: Value) -> Iterator[_Windows]:
    kernel, mode = op.attribute("kernel_shape", []), op.attribute("auto_pad", "NOTSET")
    count = len(kernel)
    strides, dilations = (op.attribute(name, [1] * count) for name in ("strides", "dilations"))
    pads = op.attribute("pads", [0] * 2 * count) if mode == "NOTSET" else [0] * 2 * count
    for at in reversed(range(count)):
        size, stride = op.size(x, 2 + at), strides[at]
        span = (kernel[at] - 1) * dilations[at] + 1
        before, after = op.sizes(pads[at]), op.sizes(pads[count + at])
        if mode.startswith("SAME"):
            last = op.Mul(op.Div(op.Sub(size, 1), stride), stride)
            total = op.Max(op.Sub(op.Add(last, span), size), 0)
            before = op.Div(op.Add(total, int(mode == "SAME_LOWER")), 2)
            after = op.Sub(total, before)
        room = op.Sub(op.Add(op.Add(size, before), after), span)
        steps = op.Div(room, stride)
        if op.attribute("ceil_mode"):  # But no window starts in the padding at the end.
            rounded_up = op.Div(op.Add(room, stride - 1), stride)
            steps = op.Min(rounded_up, op.Div(op.Sub(op.Add(size, before), 1), stride))
        starts = op.Sub(op.Mul(op.arange(op.Add(steps, 1)), stride), before)
        places = op.Add(op.Unsqueeze(starts, [1]), list(range(0, span, dilations[at])))
        wide = op.reshape(places, 0, 0, *[1] * (count - 1 - at))
        yield _Windows(
            2 + at,
            op.Min(op.Max(places, 0), op.Sub(size, 1)),
            op.And(op.GreaterOrEqual(wide, 0), op.Less(wide, size)),
            op.Less(wide, op.Add(size, after)),
        )


def _flat_places(op: Replacement, x: Value) -> Value:
    return op.Reshape(op.arange(op.ReduceProd(op.Shape(x), [0])), op.Shape(x))


def _column_major(op: Replacement, x: Value) -> Value:
    """For each place in row-major order, its number when the image's axes are reversed."""
    order = [0, 1, *range(rank_of(x) - 1, 1, -1)]
    return op.reshape(op.Transpose(_flat_places(op, op.Transpose(x, perm=order)), perm=order), -1)


RULES: dict[str, Rule] = {
    "AveragePool": average_pool,
    "GlobalLpPool": lp_pool,
    "LpPool": lp_pool,
    "MaxPool": max_pool,
}
