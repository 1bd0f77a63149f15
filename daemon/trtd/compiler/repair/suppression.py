"""NonMaxSuppression as a loop with fixed sizes. Each round takes one box of each class."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtd.compiler.repair.replacement import FLOAT, INT32, Replacement, Value

_Extent = tuple[Value, Value]  # The low and high ends along one axis of the image.


def chosen_boxes(
    op: Replacement, inputs: Sequence[Value | None], is_box: Value | None, rounds: Value
) -> Value:
    """Image, class, round: the number of the box that was taken, or -1.

    `inputs` stand for the node's. `is_box` leaves out the padding among the boxes.
    """
    boxes, scores, _, most_overlap, least_score = [*inputs, None, None, None][:5]
    assert boxes is not None
    assert scores is not None
    op.float_type = FLOAT
    shape, count = op.Shape(scores), op.cast(op.size(scores, 2), INT32)
    numbers = op.cast(op.arange(op.size(scores, 2)), INT32)
    turns = op.arange(rounds)
    extents = _extents(op, boxes)
    is_eligible = op.constant(True) if is_box is None else is_box
    if least_score is not None:
        is_eligible = op.And(is_eligible, op.Greater(scores, least_score))

    def take(turn: Value, is_left: Value, chosen: Value) -> list[Value]:
        is_open = op.And(is_left, is_eligible)
        best = op.ReduceMax(op.Where(is_open, scores, -np.inf), [2])
        # The first of equal scores, which an ArgMax in an engine need not give.
        is_best = op.And(is_open, op.Equal(scores, best))
        taken = op.ReduceMin(op.Where(is_best, numbers, count), [2])
        overlap = _overlap(op, extents, op.Min(taken, op.Sub(count, np.int32(1))))
        is_hidden = op.Greater(overlap, 0.0 if most_overlap is None else most_overlap)
        is_open = op.And(is_open, op.Not(op.Or(is_hidden, op.Equal(numbers, taken))))
        is_now = op.And(op.Equal(turns, turn), op.Less(taken, count))
        goes_on = op.Greater(op.ReduceMax(op.Cast(is_open, to=INT32), keepdims=0), np.int32(0))
        return [goes_on, is_open, op.Where(is_now, taken, chosen)]

    none = op.Expand(np.int32(-1), op.sizes(op.Shape(scores, end=2), rounds))
    # TensorRT fails on a loop with a condition whose first state is a view of a computed tensor.
    every = op.Expand(op.constant(True), shape)
    return op.loop(op.scalar(rounds), [(every, ir.DataType.BOOL), (none, INT32)], take)[1]


def _extents(op: Replacement, boxes: Value) -> list[_Extent]:
    """Each has a row for each image."""
    parts = [op.Gather(boxes, at, axis=2) for at in range(4)]
    pairs = zip(parts[:2], parts[2:], strict=True)
    if op.attribute("center_point_box"):
        halves = ((middle, op.Mul(size, 0.5)) for middle, size in pairs)
        return [(op.Sub(middle, half), op.Add(middle, half)) for middle, half in halves]
    return [(op.Min(one, other), op.Max(one, other)) for one, other in pairs]


def _overlap(op: Replacement, extents: list[_Extent], taken: Value) -> Value:
    """Intersection over union, of each class's box with every box."""
    at = op.Squeeze(taken, [2])
    shared, own, others = [], [], []
    for extent in extents:
        low, high = (op.Unsqueeze(op.GatherElements(end, at, axis=1), [2]) for end in extent)
        lows, highs = (op.Unsqueeze(end, [1]) for end in extent)
        shared.append(op.Max(op.Sub(op.Min(high, highs), op.Max(low, lows)), 0.0))
        own.append(op.Sub(high, low))
        others.append(op.Sub(highs, lows))
    both = op.Mul(*shared)
    union = op.Sub(op.Add(op.Mul(*own), op.Mul(*others)), both)
    return op.Where(op.Greater(both, 0.0), op.Div(both, union), 0.0)
