"""Combines the updates of each row in logarithmic time: a radix sort, then a segmented scan."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from trtd.compiler.repair.replacement import INT64, Replacement, Value, dtype_of

_MOST_DOUBLINGS = 40


def scatter_rows(op: Replacement, x: Value, rows: Value, updates: Value, join: str) -> Value:
    """`x` and `updates` are matrices, and `rows` says which row of `x` each update is for."""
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
    start, limit = op.constant(1), op.scalar(limit)
    first = len(op.nodes)
    types: Sequence[ir.DataType] = (INT64, ir.DataType.BOOL, INT64)
    inputs = [ir.val(op.new_name("state"), each, []) for each in types]
    inputs.append(ir.val(op.new_name("state"), dtype))
    power = op.Mul(inputs[2], 2)
    outputs = [op.Less(power, limit), power, step(*inputs[2:])]
    for output, carried in zip(outputs, inputs[1:], strict=True):
        output.dtype = dtype_of(carried)
    body = ir.Graph(inputs, outputs, nodes=op.nodes[first:], name=op.new_name("round"))
    del op.nodes[first:]
    return op.emit("Loop", 2, _MOST_DOUBLINGS, op.constant(True), start, state, body=body)[1]
