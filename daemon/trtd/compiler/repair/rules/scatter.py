"""Scatters that combine values, which TensorRT's cannot, and others that place values."""

import math
from collections.abc import Callable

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
    rank_of,
    static_size,
)

# Past this product of the sizes of the data and the updates, comparing them all takes too much.
_MOST_COMPARED = 2**24
_MOST_DOUBLINGS = 40
_SORTED = "a scatter sorts its updates, in several times their memory, and can be slow"
_MEMORY = "a scatter compares every update with every row, which can take much memory and time"


def scatter_nd(op: Replacement) -> Outputs:
    x, indices, updates = op.inputs(3)
    if op.attribute("reduction", "none") == "none":
        return None
    depth = static_size(indices, -1)
    sizes, row = op.Shape(x, end=depth), op.constant(0)
    indices = op.Mod(op.reshape(indices, -1, depth), op.Max(sizes, 1))
    for axis in range(depth):
        row = op.Add(op.Mul(row, op.size(x, axis)), op.slice(indices, 1, axis, axis + 1))
    rows = op.Flatten(x, axis=depth)
    updates = op.Reshape(updates, op.sizes(op.size(row, 0), op.size(rows, 1)), allowzero=1)
    return op.Reshape(_reduce(op, rows, op.reshape(row, -1), updates), op.Shape(x), allowzero=1)


def scatter_elements(op: Replacement) -> Outputs:
    """TensorRT's also refuses more indices than rows."""
    x, indices, updates = op.inputs(3)
    is_plain = op.attribute("reduction", "none") == "none"
    if is_plain and not op.is_blamed:
        return None
    rank = rank_of(x)
    axis = op.attribute("axis", 0) % rank
    places, flat = op.places(indices, rank), op.constant(0)
    own = op.Mod(op.reshape(op.cast(indices, INT64), -1), op.Max(op.size(x, axis), 1))
    for at in range(rank):
        flat = op.Add(op.Mul(flat, op.size(x, at)), own if at == axis else op.Gather(places, at))
    rows, updates = op.reshape(x, -1, 1), op.reshape(updates, -1, 1)
    if is_plain:
        y = op.ScatterND(rows, op.Unsqueeze(flat, [1]), updates)
    else:
        y = _reduce(op, rows, flat, updates)
    return op.Reshape(y, op.Shape(x), allowzero=1)


def tensor_scatter(op: Replacement) -> Outputs:
    cache, update, starts = op.inputs(3)
    rank = rank_of(cache)
    axis = op.attribute("axis", -2) % rank
    is_circular = op.attribute("mode") == "circular"
    if not (op.is_blamed or is_circular or rank != 4):
        return None
    places = op.reshape(op.arange(op.size(update, axis)), -1, *[1] * (rank - 1 - axis))
    if starts is not None:
        places = op.Add(places, op.reshape(starts, -1, *[1] * (rank - 1)))
    if is_circular:
        places = op.Mod(places, op.size(cache, axis))
    return op.ScatterElements(cache, op.Expand(places, op.Shape(update)), update, axis=axis)


def max_unpool(op: Replacement) -> Outputs:
    x, indices, shape = op.inputs(3)
    if shape is None:
        kernel = np.array(op.attribute("kernel_shape"))
        strides = op.attribute("strides", [1] * len(kernel))
        pads = np.reshape(op.attribute("pads", [0] * 2 * len(kernel)), (2, -1)).sum(0)
        image = op.Add(op.Mul(op.Sub(op.Shape(x, start=2), 1), strides), kernel - pads)
        shape = op.sizes(op.Shape(x, end=2), image)
    zeros = op.reshape(op.Expand(0.0, shape), -1)
    return op.Reshape(op.ScatterElements(zeros, op.reshape(indices, -1), op.reshape(x, -1)), shape)


def col2im(op: Replacement) -> Outputs:
    """A transposed convolution whose every filter has a single 1."""
    x, image, block = op.inputs(3)
    kernel = constant_of(block)
    count, ones = math.prod(kernel), [1] * len(kernel)
    strides, dilations = op.attribute("strides", ones), op.attribute("dilations", ones)
    pads = np.reshape(op.attribute("pads", [0] * 2 * len(kernel)), (2, -1))
    span = (kernel - 1) * dilations + 1
    places = op.Add(op.Div(op.Add(image, pads.sum(0) - span), strides), 1)
    filters = op.constant(np.eye(count).reshape(count, 1, *kernel), op.float_type)
    y = op.ConvTranspose(
        op.reshape(x, -1, count, places), filters, strides=strides, dilations=dilations
    )
    axes = list(range(2, 2 + len(kernel)))
    y = op.Pad(y, [0] * len(kernel) + strides, None, axes)  # The last block may end early.
    y = op.Slice(y, pads[0], op.Add(image, pads[0]), axes)
    return op.reshape(y, op.size(x, 0), -1, image)


def one_hot(op: Replacement) -> Outputs:
    indices, depth, values = op.inputs(3)
    if not op.is_blamed or known(depth) is None:
        return None
    count, rank = int(constant_of(depth).item()), rank_of(indices) + 1
    axis = op.attribute("axis", -1) % rank
    indices = op.Unsqueeze(op.cast(indices, INT64), [axis])
    classes = np.arange(count).reshape(-1, *[1] * (rank - 1 - axis))
    hits = op.Or(op.Equal(indices, classes), op.Equal(indices, classes - count))
    return op.Where(hits, op.Gather(values, 1), op.Gather(values, 0))


def _reduce(op: Replacement, x: Value, rows: Value, updates: Value) -> Value:
    """`x` and `updates` are matrices, and `rows` says which row of `x` each update is for."""
    data, _, given = op.inputs(3)
    dtype = dtype_of(data)
    reduce, join, neutral = {
        "add": ("ReduceSum", "Add", 0),
        "mul": ("ReduceProd", "Mul", 1),
        "max": ("ReduceMax", "Max", -math.inf if dtype.is_floating_point() else dtype.min),
        "min": ("ReduceMin", "Min", math.inf if dtype.is_floating_point() else dtype.max),
    }[op.attribute("reduction")]
    # TensorRT fails on the loops of the sort in a branch of an If, which has no inputs.
    may_loop = op.node.graph is not None and bool(op.node.graph.inputs)
    if may_loop and _elements(data) * _elements(given) > _MOST_COMPARED:
        op.notes.append(_SORTED)
        return _scatter_rows(op, x, rows, updates, join)
    op.notes.append(_MEMORY)
    hits = op.Equal(op.reshape(op.arange(op.size(x, 0)), -1, 1, 1), op.Unsqueeze(rows, [1]))
    spread = op.Where(hits, updates, op.constant(neutral, dtype))
    return op.emit(join, 1, x, op.emit(reduce, 1, spread, [1], keepdims=0)[0])[0]


def _scatter_rows(op: Replacement, x: Value, rows: Value, updates: Value, join: str) -> Value:
    """Like `_reduce`, in logarithmic time: a radix sort, then a segmented scan."""
    dtype, spare, count = dtype_of(op.inputs(1)[0]), op.size(x, 0), op.size(rows, 0)
    places = op.arange(count)

    def sort_by(bit: Value, order: Value) -> Value:
        ones = op.Mod(op.Div(op.Gather(rows, order), bit), 2)
        before = op.Sub(op.CumSum(ones, 0), ones)
        zeros = op.Sub(count, op.ReduceSum(ones))
        moves = op.Where(op.Equal(ones, 1), op.Add(zeros, before), op.Sub(places, before))
        return op.ScatterElements(order, moves, order)

    order = _doubling(op, sort_by, places, INT64, spare)
    keys = op.Gather(rows, order)

    def join_back(step: Value, totals: Value) -> Value:
        earlier = op.Max(op.Sub(places, step), 0)
        is_alike = op.And(op.GreaterOrEqual(places, step), op.Equal(op.Gather(keys, earlier), keys))
        joined = op.emit(join, 1, totals, op.Gather(totals, earlier))[0]
        return op.Where(op.Unsqueeze(is_alike, [1]), joined, totals)

    totals = _doubling(op, join_back, op.Gather(updates, order), dtype, count)
    # The last update of each row has its total. The others go to a spare row.
    following = op.slice(op.Concat(keys, [-1], axis=0), 0, 1)
    targets = op.Where(op.Equal(keys, following), spare, keys)
    padded = op.Concat(x, op.slice(x, 0, 0, 1), axis=0)
    joined = op.emit(join, 1, op.Gather(padded, targets), totals)[0]
    return op.slice(op.ScatterND(padded, op.Unsqueeze(targets, [1]), joined), 0, 0, -1)


def _doubling(
    op: Replacement,
    step: Callable[[Value, Value], Value],
    state: Value,
    dtype: ir.DataType,
    limit: Value,
) -> Value:
    """A Loop of `state = step(power, state)`, for each power of two below `limit`."""
    limit = op.scalar(limit)

    def doubled(_: Value, power: Value, state: Value) -> list[Value]:
        twice = op.Mul(power, 2)
        return [op.Less(twice, limit), twice, step(power, state)]

    return op.loop(_MOST_DOUBLINGS, [(op.constant(1), INT64), (state, dtype)], doubled)[1]


def _elements(value: Value) -> float:
    shape = value.shape
    return math.prod(shape.numpy()) if shape is not None and shape.is_static() else math.inf


RULES: dict[str, Rule] = {
    "Col2Im": col2im,
    "MaxUnpool": max_unpool,
    "OneHot": one_hot,
    "ScatterElements": scatter_elements,
    "ScatterND": scatter_nd,
    "TensorScatter": tensor_scatter,
}
