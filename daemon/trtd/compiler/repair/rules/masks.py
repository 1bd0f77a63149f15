"""NonZero and Compress, where they only select values that are then assigned or reduced.

Their output's size depends on the data. The same work can be done at every place, and masked.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.operators import BROADCASTING
from trtd.compiler.graph.structure import operands
from trtd.compiler.repair.replacement import (
    INT32,
    Outputs,
    Replacement,
    Rule,
    Value,
    constant_of,
    dtype_of,
    known,
    producer,
    rank_of,
)
from trtd.compiler.repair.rules.quantisation import is_one

ELEMENTWISE = BROADCASTING | {
    *("Abs", "Cast", "Ceil", "Clip", "Cos", "Erf", "Exp", "Floor", "Identity", "Log", "Neg", "Not"),
    *("Reciprocal", "Relu", "Round", "Sigmoid", "Sign", "Sin", "Softplus", "Sqrt", "Tanh"),
    *("Elu", "Gelu", "HardSigmoid", "HardSwish", "IsInf", "IsNaN", "LeakyRelu", "Mish", "Selu"),
}
Origin = tuple[Value, tuple[object, ...]]  # Masks with equal origins select alike.
REDUCTIONS = tuple(
    f"Reduce{kind}" for kind in ("L1", "L2", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
)


def assign(op: Replacement) -> Outputs:
    x, indices, updates = op.inputs(3)
    if (source := _mask_of(indices)) is None or not _covers(source, x):
        return None
    mask, extra = op.cast(source, ir.DataType.BOOL), rank_of(x) - rank_of(source)
    spread = _dense(op, updates, source, extra)
    if spread is None and _depends_on_search(updates):
        return None
    if spread is None:  # The nth update goes to the nth place.
        if cut := producer(updates, "Slice"):
            starts, _, *rest = (known(each) for each in operands(cut)[1:])
            given = [None if each is None else each.tolist() for each in (starts, *rest)]
            updates = operands(cut)[0] if given == [[0], [0], [1]][: len(given)] else updates
        counts = op.CumSum(op.reshape(op.cast(mask, INT32), -1), 0)
        order = op.Max(op.Sub(counts, np.int32(1)), np.int32(0))
        spare = op.Expand(op.constant(0, dtype_of(x)), op.sizes(1, op.Shape(updates, start=1)))
        updates = op.Concat(updates, spare, axis=0)  # The mask may select nothing.
        spread = op.Gather(updates, op.Reshape(order, op.Shape(mask)))
    combine = {"add": op.Add, "mul": op.Mul, "max": op.Max, "min": op.Min}
    if (reduction := op.attribute("reduction", "none")) != "none":
        spread = combine[reduction](x, spread)
    return op.Where(_trailing(op, mask, extra), spread, x)


def reduce(op: Replacement) -> Outputs:
    x, axes = op.inputs(2)
    if axes is None and op.attribute("noop_with_empty_axes"):
        return None
    if (gather := producer(x, "Gather")) and (search := _search_of_vector(gather.inputs[1])):
        return _reduce_selected(op, gather, search)
    if not (found := _selection(x)):
        return None
    source, rank = found
    extra = rank - rank_of(source)
    given = list(range(extra + 1)) if axes is None else (constant_of(axes) % (extra + 1)).tolist()
    if 0 not in given or (values := _dense(op, x, source, extra)) is None:
        return None
    mask = _trailing(op, op.cast(source, ir.DataType.BOOL), extra)
    row = op.Shape(values, start=rank - extra)
    return masked_reduction(op, values, mask, given, lambda each: op.reshape(each, -1, row))


def compress(op: Replacement) -> Outputs:
    x, condition = op.inputs(2)
    if (axis := op.attribute("axis")) is None:
        x, axis = op.reshape(x, -1), 0
    if (given := known(condition)) is not None:
        return op.Gather(x, np.flatnonzero(given), axis=axis)
    return op.Gather(x, op.Squeeze(op.NonZero(condition), [0]), axis=axis)


def take(op: Replacement) -> Outputs:
    """Gather and ScatterElements with the places of a vector, as their forms for any mask."""
    x, indices, updates = op.inputs(3)
    if not (search := _search_of_vector(indices)) or op.attribute("axis", 0):
        return None
    places = op.Transpose(search.outputs[0], perm=[1, 0])
    if updates is None:
        return op.GatherND(x, places)
    return op.ScatterND(x, places, updates, **op.attributes("axis"))


def _search_of_vector(indices: Value | None) -> ir.Node | None:
    flatten = producer(indices, "Reshape", "Squeeze")
    source = operands(flatten)[0] if flatten else None
    turned = producer(source, "Transpose")
    search = producer(turned.inputs[0] if turned else source, "NonZero")
    is_vector = search and indices and rank_of(operands(search)[0]) == rank_of(indices) == 1
    return search if is_vector else None


def _reduce_selected(op: Replacement, gather: ir.Node, search: ir.Node) -> Outputs:
    """Along any axis, where a vector selects."""
    x, given = operands(gather)[0], op.inputs(2)[1]
    rank = rank_of(x)
    axis = gather.attributes.get_int("axis", 0) % rank
    axes = list(range(rank)) if given is None else (constant_of(given) % rank).tolist()
    if axis not in axes:
        return None
    mask = op.cast(operands(search)[0], ir.DataType.BOOL)
    # The condition of a Compress may be shorter or longer than the axis.
    x, mask = op.slice(x, axis, 0, op.size(mask, 0)), op.slice(mask, 0, 0, op.size(x, axis))
    mask = _trailing(op, mask, rank - 1 - axis)
    return masked_reduction(op, x, mask, axes, op.Identity)


def masked_reduction(
    op: Replacement, values: Value, mask: Value, axes: list[int], view: Callable[[Value], Value]
) -> Value:
    dtype, kind = dtype_of(op.inputs(1)[0]), op.node.op_type
    least, most = (-np.inf, np.inf) if dtype.is_floating_point() else (dtype.min, dtype.max)
    neutral = {"ReduceMax": least, "ReduceMin": most, "ReduceProd": 1}.get(kind, 0)

    def reduced(operator: str, each: Value) -> Value:
        return op.emit(operator, 1, view(each), axes, keepdims=op.attribute("keepdims", 1))[0]

    kept = op.Where(mask, values, op.constant(neutral, dtype))
    if kind != "ReduceMean":
        return reduced(kind, kept)
    count = reduced("ReduceSum", op.Expand(op.cast(mask, dtype), op.Shape(kept)))
    return op.Div(reduced("ReduceSum", kept), op.Max(count, op.constant(1, dtype)))


def _mask_of(indices: Value | None) -> Value | None:
    transpose = producer(indices, "Transpose")
    search = transpose and producer(transpose.inputs[0], "NonZero")
    return search.inputs[0] if search else None


def _covers(mask: Value, x: Value) -> bool:
    """A smaller mask selects from a corner of `x`, and must not be broadcast over it."""
    sizes = zip(mask.shape or (), x.shape or (), strict=False)
    return all(a == b for a, b in sizes if isinstance(a, int) and isinstance(b, int))


def _selection(x: Value, depth: int = 8) -> tuple[Value, int] | None:
    """The mask that selected what `x` is computed from, and the rank of what it selected from."""
    node = x.producer()
    if node and node.op_type == "GatherND" and (mask := _mask_of(node.inputs[1])) is not None:
        return mask, rank_of(operands(node)[0])
    if node and node.op_type in ELEMENTWISE and depth:
        return next(filter(None, (_selection(each, depth - 1) for each in operands(node))), None)
    return None


def _dense(op: Replacement, x: Value, mask: Value, extra: int) -> Value | None:
    """What `x` would hold at every place of the mask, were none left out."""
    if x.shape is not None and (len(x.shape) <= extra or is_one(x)):
        return x
    if not (node := x.producer()):
        return None
    inputs = operands(node)
    if node.op_type == "GatherND":
        other = _mask_of(inputs[1])
        is_alike = other is not None and origin(other) == origin(mask) and _covers(other, inputs[0])
        return inputs[0] if is_alike else None
    if node.op_type == "Expand":
        return _dense(op, inputs[0], mask, extra)
    if node.op_type == "ConstantOfShape":
        fill = node.attributes.get_tensor("value")
        return op.constant(np.float32(0) if fill is None else fill.numpy().reshape(()))
    if node.op_type in ("Reshape", "Slice") and not extra and (fill_of := _filled(x)):
        return _dense(op, fill_of, mask, extra)
    if node.op_type not in ELEMENTWISE:
        return None
    parts = [each and _dense(op, each, mask, extra) for each in node.inputs]
    if parts.count(None) > node.inputs.count(None):
        return None
    return op.emit(node.op_type, 1, *parts, **node.attributes)[0]


def _filled(x: Value) -> Value | None:
    """The one repeated number that `x` is a view or a part of."""
    while node := producer(x, "Reshape", "Slice"):
        x = operands(node)[0]
    expand = producer(x, "Expand")
    is_repeated = expand and is_one(operands(expand)[0])
    return x if is_repeated or producer(x, "ConstantOfShape") else None


def origin(mask: Value) -> Origin:
    """Exporters expand and cast a mask anew for each use, and add axes at its end."""
    moves: list[object] = []
    while (node := producer(mask, "Cast", "Expand", "Identity", "Unsqueeze")) and (
        operands(node)[0].dtype == ir.DataType.BOOL
    ):
        source = operands(node)[0]
        if node.op_type in ("Expand", "Unsqueeze") and (move := _axes_added(node, source)):
            moves.append(move)
        mask = source
    return mask, tuple(moves)


def _axes_added(node: ir.Node, source: Value) -> object:
    """Those before the source's last axis, which change what it selects."""
    result = node.outputs[0]
    if source.shape is None or result.shape is None:
        return (node.op_type, str(known(node.inputs[1])))
    rank, whole = len(source.shape), len(result.shape)
    if node.op_type == "Expand":
        return tuple(range(whole - rank))
    if (axes := known(node.inputs[1])) is None:
        return node
    added = sorted((axes.ravel() % whole).tolist())
    return () if added == list(range(rank, whole)) else tuple(added)


def _depends_on_search(updates: Value) -> bool:
    """Whether they come from a NonZero that would stay, and not only their number."""
    cut = producer(updates, "Slice")
    pending, seen = [operands(cut)[0] if cut else updates], set()
    while pending:
        if (node := pending.pop().producer()) and node not in seen:
            seen.add(node)
            pending += operands(node)[:1] if node.op_type == "ScatterND" else operands(node)
    return any(node.op_type == "NonZero" for node in seen)


def _trailing(op: Replacement, mask: Value, count: int) -> Value:
    return op.Unsqueeze(mask, list(range(-count, 0))) if count else mask


RULES: dict[str, Rule] = {
    **dict.fromkeys(REDUCTIONS, reduce),
    "Compress": compress,
    "Gather": take,
    "ScatterElements": take,
    "ScatterND": assign,
}
