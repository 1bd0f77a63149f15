"""RoiAlign and DeformConv, which TensorRT has only as plugins."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from trtd.compiler.repair.replacement import (
    FLOAT,
    INT64,
    Outputs,
    Replacement,
    Rule,
    Unrepairable,
    Value,
    static_size,
)

_MEMORY = "RoiAlign with no sampling_ratio weighs the whole image for each box, in much memory"


class _Bins(NamedTuple):
    """Along one axis of the image."""

    starts: Value  # Box, bin, 1.
    length: Value  # Box, 1, 1.
    size: Value


def roi_align(op: Replacement) -> Outputs:
    x, boxes, images = op.inputs(3)
    dtype, op.float_type = op.float_type, FLOAT
    boxes = op.Mul(op.cast(boxes), op.attribute("spatial_scale", 1.0))
    rows, columns = _bins(op, x, boxes, 2, "output_height"), _bins(op, x, boxes, 3, "output_width")
    pool = _pool_samples if op.attribute("sampling_ratio", 0) > 0 else _pool_adaptively
    return op.cast(pool(op, op.cast(x), op.cast(images, INT64), rows, columns), dtype)


def _bins(op: Replacement, x: Value, boxes: Value, axis: int, name: str) -> _Bins:
    low, high = (op.reshape(op.Gather(boxes, at - axis, axis=1), -1, 1, 1) for at in (3, 5))
    extent, count = op.Sub(high, low), op.attribute(name, 1)
    if op.attribute("coordinate_transformation_mode", "half_pixel") == "half_pixel":
        low = op.Sub(low, 0.5)
    else:
        extent = op.Max(extent, 1.0)
    length = op.Div(extent, float(count))
    starts = op.Add(low, op.Mul(length, np.arange(count, dtype=np.float32)[:, None]))
    return _Bins(starts, length, op.size(x, axis))


def _clamp(op: Replacement, places: Value, size: Value) -> tuple[Value, Value]:
    """A sample up to one pixel outside counts as on the edge. One further out counts as 0."""
    size = op.cast(size)
    counts = op.cast(op.And(op.GreaterOrEqual(places, -1.0), op.LessOrEqual(places, size)))
    return op.Min(op.Max(places, 0.0), op.Sub(size, 1.0)), counts


def _pool_samples(op: Replacement, x: Value, images: Value, rows: _Bins, columns: _Bins) -> Value:
    ratio = op.attribute("sampling_ratio")
    shares = ((np.arange(ratio) + 0.5) / ratio).astype(np.float32)
    neighbours = []
    for bins, axes in ((rows, [3, 4]), (columns, [1, 2])):
        places = op.Unsqueeze(op.Add(bins.starts, op.Mul(bins.length, shares)), axes)
        places, counts = _clamp(op, places, bins.size)
        low = op.cast(op.Floor(places), INT64)
        share = op.Mul(op.Sub(places, op.Floor(places)), counts)
        high = op.Min(op.Add(low, 1), op.Sub(bins.size, 1))
        neighbours.append(((low, op.Sub(counts, share)), (high, share)))
    pixels = op.reshape(op.Transpose(x, perm=[0, 2, 3, 1]), -1, op.size(x, 1))
    first_row = op.Mul(op.reshape(images, -1, 1, 1, 1, 1), rows.size)
    corners = []
    for (row, row_share), (column, column_share) in itertools.product(*neighbours):
        index = op.Add(op.Mul(op.Add(first_row, row), columns.size), column)
        share = op.Unsqueeze(op.Mul(row_share, column_share), [5])
        corners.append(op.Mul(op.Gather(pixels, index), share))
    if op.attribute("mode") == "max":  # Of the weighted corners, as ONNX defines it.
        y = op.ReduceMax(op.Max(*corners), [2, 4], keepdims=0)
    else:
        y = op.ReduceMean(op.Sum(*corners), [2, 4], keepdims=0)
    return op.Transpose(y, perm=[0, 3, 1, 2])


def _pool_adaptively(
    op: Replacement, x: Value, images: Value, rows: _Bins, columns: _Bins
) -> Value:
    if op.attribute("mode") == "max":
        raise Unrepairable("it takes the maximum of as many samples as the data decides")
    op.notes.append(_MEMORY)
    # Each box weighs the rows of all images, so that no image is copied for it.
    is_own = op.cast(
        op.Equal(op.reshape(images, -1, 1, 1, 1), op.reshape(op.arange(op.size(x, 0)), -1, 1))
    )
    lines = op.Flatten(op.Transpose(x, perm=[0, 2, 1, 3]), axis=2)
    # There may be no boxes, and then no size can be left for a Reshape to work out.
    left = op.Mul(is_own, op.Unsqueeze(_bin_weights(op, rows), [2]))
    left = op.reshape(left, 0, 0, op.size(lines, 0))
    height, channels = op.attribute("output_height", 1), op.size(x, 1)
    strips = op.reshape(op.MatMul(left, lines), 0, op.Mul(channels, height), columns.size)
    y = op.MatMul(strips, op.Transpose(_bin_weights(op, columns), perm=[0, 2, 1]))
    y = op.reshape(y, 0, height, channels, op.attribute("output_width", 1))
    return op.Transpose(y, perm=[0, 2, 1, 3])


def _bin_weights(op: Replacement, bins: _Bins) -> Value:
    """Box, bin, pixel. Samples are over half a pixel apart, so at most six touch any pixel."""
    count = op.Ceil(bins.length)
    step = op.Unsqueeze(op.Div(op.Max(bins.length, 1e-4), op.Max(count, 1.0)), [3])
    count, starts = op.Unsqueeze(count, [3]), op.Unsqueeze(bins.starts, [3])
    pixels = op.Unsqueeze(op.cast(op.arange(bins.size)), [1])
    first = op.Max(op.Floor(op.Sub(op.Div(op.Sub(op.Sub(pixels, 1.0), starts), step), 0.5)), 0.0)
    samples = op.Add(first, np.arange(6, dtype=np.float32))
    places, counts = _clamp(op, op.Add(starts, op.Mul(op.Add(samples, 0.5), step)), bins.size)
    shares = op.Mul(op.Max(op.Sub(1.0, op.Abs(op.Sub(places, pixels))), 0.0), counts)
    shares = op.Where(op.Less(samples, count), op.Div(shares, op.Max(count, 1.0)), 0.0)
    return op.ReduceSum(shares, [3], keepdims=0)


def deform_conv(op: Replacement) -> Outputs:
    """GridSample reads each tap of the kernel, and a 1x1 convolution weighs them."""
    x, weights, offsets, bias, mask = op.inputs(5)
    kernel = [static_size(weights, axis) for axis in (2, 3)]
    taps, groups = math.prod(kernel), op.attribute("offset_group", 1)
    strides, dilations = (op.attribute(name, [1, 1]) for name in ("strides", "dilations"))
    pads, out = op.attribute("pads", [0] * 4), op.Shape(offsets, start=2)
    moves = op.reshape(offsets, -1, taps, 2, out)
    grid = []
    for at in (1, 0):
        within = np.indices(kernel)[at].reshape(-1, 1, 1) * dilations[at] - pads[at]
        corners = op.Mul(op.arange(op.size(offsets, 2 + at)), strides[at])
        places = op.cast(op.Add(op.Unsqueeze(corners, [1 - at]), within))
        places = op.Add(places, op.Gather(moves, at, axis=2))
        half = op.Mul(op.cast(op.size(x, 2 + at)), 0.5)
        grid.append(op.Unsqueeze(op.Sub(op.Div(op.Add(places, 0.5), half), 1.0), [4]))
    planes = op.reshape(x, op.Mul(op.size(x, 0), groups), -1, op.Shape(x, start=2))
    samples = op.GridSample(planes, op.Reshape(op.Concat(*grid, axis=4), [0, taps, -1, 2]))
    if mask is not None:
        samples = op.Mul(samples, op.reshape(mask, op.size(planes, 0), 1, taps, -1))
    group = op.attribute("group", 1)
    columns = op.reshape(samples, -1, static_size(weights, 1) * group * taps, out)
    return op.Conv(columns, op.Reshape(weights, [0, -1, 1, 1]), bias, group=group)


RULES: dict[str, Rule] = {"DeformConv": deform_conv, "RoiAlign": roi_align}
