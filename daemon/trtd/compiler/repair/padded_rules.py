"""Each operator on padded tensors. See `padding.py`."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

import numpy as np
import onnx_ir as ir
import sympy

from trtd.compiler.graph.operators import BROADCASTING, MOVING
from trtd.compiler.graph.structure import operand, operands
from trtd.compiler.repair.combined_axes import axes_combined
from trtd.compiler.repair.counts import Count
from trtd.compiler.repair.padding import Padding, Tensor, product
from trtd.compiler.repair.replacement import (
    END,
    INT64,
    Unrepairable,
    Value,
    constant_of,
    dtype_of,
    known,
)
from trtd.compiler.repair.rules.masks import ELEMENTWISE, REDUCTIONS, masked_reduction
from trtd.compiler.repair.selections import scatter_some
from trtd.compiler.repair.simplification import OPSET
from trtd.compiler.repair.suppression import chosen_boxes

Made = Tensor | Sequence[Tensor]
_ROW_BY_ROW = ELEMENTWISE | MOVING | {"Gemm", "LayerNormalization", "LogSoftmax", "Softmax"}


def apply(p: Padding) -> Sequence[Tensor]:
    node = p.op.node
    _require(not node.domain and (node.op_type in _RULES or node.op_type in _ROW_BY_ROW))
    made = _RULES.get(node.op_type, _row_by_row)(p)
    return [made] if isinstance(made, Tensor) else made


def _first(p: Padding) -> Tensor:
    return p.tensor(operand(p.op.node))


def _combines_rows(p: Padding) -> bool:
    x = _first(p)
    if (axis := p.axis(x)) is None:
        return False
    return not {axis, axis - len(x.sizes)}.isdisjoint(axes_combined(p.op.node, OPSET))


def _row_by_row(p: Padding) -> Made:
    _require(not _combines_rows(p))
    made = p.repeated()
    _require(all(p.axis(each) is not None for each in made))
    return made


def _broadcast(p: Padding) -> Made:
    """As in `x[mask] + y`, where `y` has a row for each that is selected, or only one is."""
    op, given = p.op, list(map(p.tensor, operands(p.op.node)))
    x, axis = next((each, at) for each in given if (at := p.axis(each)) is not None)
    axis -= len(x.sizes)
    spans = (each.sizes[axis] for each in given if len(each.sizes) >= -axis)
    whole = next((size for size in spans if size != 1 and not p.counts.varies(size)), None)
    if whole is None:
        return _row_by_row(p)
    count, own = whole, x.sizes[axis]
    if not whole.is_Integer:
        either = op.Where(op.Equal(p.actual(own), 1), p.actual(whole), p.actual(own))
        count = p.counts.new(either, sympy.Max(own, whole))
    for at, each in enumerate(given):
        _require(p.axis(each) in (None, len(each.sizes) + axis))
        if len(each.sizes) >= -axis and (size := each.sizes[axis]) != 1:
            _require(size == own or not p.counts.varies(size))
            places = op.Min(op.arange(p.room(count)), op.Sub(p.actual(size), 1))
            given[at] = p.rows(each, len(each.sizes) + axis, count, places)
    result = op.emit(op.node.op_type, 1, *(each.value for each in given), **op.attributes())[0]
    columns = zip_longest(*(each.sizes[::-1] for each in given), fillvalue=sympy.Integer(1))
    return p.broadcast(result, list(columns)[::-1])


def _non_zero(p: Padding) -> Made:
    op, x = p.op, _first(p)
    _require(bool(x.sizes))
    flags = p.filled(x._replace(value=op.Cast(x.value, to=ir.DataType.BOOL)), op.constant(False))
    places, count = p.selected(flags, product(x.sizes))
    # Exporters search a mask anew for each tensor that it selects from.
    count = p.searches.setdefault(operand(op.node), count)
    if len(x.sizes) == 1:  # TensorRT can fail on a Gather from a single row.
        indices = op.Unsqueeze(places, [0])
    else:
        indices = op.Gather(op.places(flags, len(x.sizes)), places, axis=1)
    return Tensor(indices, (sympy.Integer(len(x.sizes)), count))


def _suppression(p: Padding) -> Made:
    op, scores = p.op, p.tensor(operand(p.op.node, 1))
    _require(p.axis(scores) in (None, 2))
    most = op.inputs(3)[2]
    limits = 0 if most is None else max(constant_of(most).item(), 0), _rows_read(op.node.outputs[0])
    rounds = p.counts.most(sympy.Min(scores.sizes[2], *limits))
    chosen = chosen_boxes(op, p.inputs(), p.is_row(scores), p.actual(rounds))
    is_taken = op.GreaterOrEqual(chosen, np.int32(0))
    places, count = p.selected(is_taken, product((*scores.sizes[:2], rounds)))
    boxes = op.reshape(op.Cast(chosen, to=INT64), 1, -1)
    columns = op.Concat(op.slice(op.places(chosen, 3), 0, 0, 2), boxes, axis=0)
    return Tensor(op.Gather(op.Transpose(columns), places), (count, sympy.Integer(3)))


def _rows_read(boxes: Value) -> int:
    """Exporters ask for every box, and then keep the first few hundred."""
    while len(readers := boxes.consumers()) == 1 and readers[0].inputs[0] is boxes:
        node = readers[0]
        given = [None if each is None else each.tolist() for each in map(known, node.inputs[1:])]
        if node.op_type == "Slice" and given[:1] + given[2:] in ([[0], [0]], [[0], [0], [1]]):
            return given[1][0] if given[1] and given[1][0] > 0 else END
        is_column = node.op_type == "Gather" and node.attributes.get_int("axis") == 1
        if not is_column and (node.op_type, given) != ("Squeeze", [[1]]):
            break
        boxes = node.outputs[0]
    return END


def _indices(p: Padding, sizes: Sequence[Count]) -> Tensor:
    """The node's, none of them negative. `sizes` are those of the axes that they index."""
    op, at = p.op, p.tensor(operand(p.op.node, 1))
    given, ends = op.Cast(at.value, to=INT64), p.actual(*sizes)
    ends = ends if op.node.op_type.endswith("ND") else op.scalar(ends)
    return at._replace(value=op.Where(op.Less(given, 0), op.Add(given, ends), given))


def _indexed_sizes(p: Padding) -> Sequence[Count]:
    op, x = p.op, _first(p)
    if not op.node.op_type.endswith("ND"):
        return [x.sizes[op.attribute("axis", 0)]]
    depth = p.tensor(operand(op.node, 1)).sizes[-1]
    _require(depth.is_Integer and not op.attribute("batch_dims"))
    return x.sizes[: int(depth)]


def _gather(p: Padding) -> Made:
    at = _indices(p, _indexed_sizes(p))
    return p.repeated([_first(p).value, p.filled(at, p.op.constant(0))])


def _scatter(p: Padding) -> Made:
    op, x, sizes = p.op, _first(p), _indexed_sizes(p)
    at, updates = _indices(p, sizes), p.tensor(operand(op.node, 2))
    _require(p.axis(x) is None or (p.axis(x) or 0) < len(sizes))
    axis = p.axis(at)
    if axis is not None and len(updates.sizes) > axis and updates.sizes[axis] != at.sizes[axis]:
        updates = p.rows(updates, axis, at.sizes[axis])  # The original runs only with as many.
    _require(axis == p.axis(updates))
    is_left_out = op.constant(False) if (is_row := p.is_row(at)) is None else op.Not(is_row)
    return x._replace(
        value=scatter_some(op, x.value, at.value, updates.value, is_left_out, len(sizes))
    )


def _reshape(p: Padding) -> Made:
    op, x = p.op, _first(p)
    sizes = p.sizes_in(operand(op.node, 1))
    if not op.attribute("allowzero"):
        sizes = [x.sizes[at] if size == 0 else size for at, size in enumerate(sizes)]
    rest = sympy.cancel(product(x.sizes) / -product(sizes))
    y = Tensor(x.value, tuple(rest if size == -1 else size for size in sizes))
    before, after = p.axis(x), p.axis(y)
    _require(before is not None)
    if before == 0 and after and product(y.sizes[:after]) != 1:
        return _dealt_out(p, x, y.sizes, after)
    # Otherwise the padding would come between the rows.
    _require(product(x.sizes[:before]) == product(y.sizes[: after or 0]))
    if after is None:  # The original runs only if it has just so many rows.
        y = p.rows(Tensor(op.reshape(x.value, -1), (rest,)), 0, product(y.sizes))._replace(
            sizes=y.sizes
        )
    return y._replace(value=op.Reshape(y.value, p.room(*y.sizes)))


def _dealt_out(p: Padding, x: Tensor, sizes: tuple[Count, ...], axis: int) -> Tensor:
    """As in `rows.view(batch, -1, width)`: each sample gets as many, and then its own padding."""
    op, samples, count = p.op, product(sizes[:axis]), sizes[axis]
    _require(product(x.sizes[1:]) == product(sizes[axis + 1 :]))
    starts = op.Unsqueeze(op.Mul(op.arange(p.actual(samples)), p.actual(count)), [1])
    dealt = p.rows(x, 0, count, op.Add(starts, op.arange(p.room(count))))
    return Tensor(op.Reshape(dealt.value, p.room(*sizes)), sizes)


def _expand(p: Padding) -> Made:
    x, given = _first(p), p.sizes_in(operand(p.op.node, 1))
    one, rank = sympy.Integer(1), max(len(given), len(x.sizes))
    old, new = ([*[one] * (rank - len(each)), *each] for each in (x.sizes, given))
    sizes = tuple(b if a == 1 else a for a, b in zip(old, new, strict=True))
    _require(
        all(
            b in (1, size) or not p.counts.varies(size + b)
            for b, size in zip(new, sizes, strict=True)
        )
    )
    return Tensor(p.op.Expand(x.value, p.room(*sizes)), sizes)


def _fill(p: Padding) -> Made:
    sizes = p.sizes_in(operand(p.op.node))
    return Tensor(p.op.ConstantOfShape(p.room(*sizes), **p.op.attributes()), tuple(sizes))


def _range(p: Padding) -> Made:
    op = p.op
    (start,), (end,), (step,) = map(p.sizes_in, operands(op.node))
    _require(step == 1)
    count = p.counts.settled(sympy.Max(end - start, 0))
    numbers = op.Add(op.arange(p.room(count)), p.actual(start))
    return Tensor(op.Cast(numbers, to=dtype_of(op.node.outputs[0])), (count,))


def _slice(p: Padding) -> Made:
    op, x = p.op, _first(p)
    _, starts, ends, axes, steps = op.inputs(5)
    given = range(len(p.sizes_in(starts))) if axes is None else constant_of(axes).tolist()
    cut = [axis % len(x.sizes) for axis in given]
    if p.axis(x) not in cut and known(starts) is not None and known(ends) is not None:
        return _row_by_row(p)
    _require(steps is None or bool((constant_of(steps) == 1).all()))
    bounds = [
        p.numbers(each) if each in p.counting or known(each) is not None else None
        for each in (starts, ends)
    ]
    for at, axis in enumerate(cut):
        size = x.sizes[axis]
        start, end = (None if each is None else each.flat[at] for each in bounds)
        if start == 0 and end is not None and end.is_nonnegative:
            x = p.rows(x, axis, size if end.is_Integer and end >= END else sympy.Min(size, end))
            continue
        length, limits = p.actual(size), []
        for bound in p.inputs()[1:3]:
            place = op.slice(op.Cast(bound, to=INT64), 0, at, at + 1)
            place = op.Where(op.Less(place, 0), op.Add(place, length), place)
            limits.append(op.Min(op.Max(place, 0), length))
        count = p.counts.new(op.Max(op.Sub(limits[1], limits[0]), 0), size)
        x = p.rows(x, axis, count, op.Add(op.arange(p.room(count)), limits[0]))
    return x


def _concat(p: Padding) -> Made:
    op = p.op
    x, *parts = map(p.tensor, operands(op.node))
    axis = op.attribute("axis") % len(x.sizes)
    if all(p.axis(each) != axis for each in (x, *parts)):
        return _row_by_row(p)
    for part in parts:
        _require({p.axis(x), p.axis(part)} <= {None, axis})
        count = p.counts.settled(x.sizes[axis] + part.sizes[axis])
        places, end = op.arange(p.room(count)), p.actual(x.sizes[axis])
        later = op.Add(op.Sub(places, end), op.size(x.value, axis))
        both = x._replace(value=op.Concat(x.value, part.value, axis=axis))
        x = p.rows(both, axis, count, op.Where(op.Less(places, end), places, later))
    return x


def _pad(p: Padding) -> Made:
    op, x = p.op, _first(p)
    data, pads, given, axes = op.inputs(4)
    _require(op.attribute("mode", "constant") == "constant")
    filler = op.constant(0, dtype_of(data)) if given is None else p.inputs()[2]
    padded, amounts = (
        range(len(x.sizes)) if axes is None else constant_of(axes).tolist(),
        p.sizes_in(pads),
    )
    for axis, before, after in zip(padded, amounts, amounts[len(padded) :], strict=False):
        if before != 0 or after != 0:
            size = x.sizes[axis := axis % len(x.sizes)]
            count = p.counts.settled(before + size + after)
            places = op.Sub(op.arange(p.room(count)), p.actual(before))
            is_kept = op.And(op.GreaterOrEqual(places, 0), op.Less(places, p.actual(size)))
            x = p.rows(x, axis, count, places)
            is_kept = op.reshape(is_kept, -1, *[1] * (len(x.sizes) - 1 - axis))
            x = x._replace(value=op.Where(is_kept, x.value, filler))
    return x


def _reduce(p: Padding) -> Made:
    if not _combines_rows(p):
        return _row_by_row(p)
    op, x = p.op, _first(p)
    rank, is_row = len(x.sizes), p.is_row(x)
    assert is_row is not None
    combined = axes_combined(op.node, OPSET)
    axes = [axis for axis in range(rank) if axis in combined or axis - rank in combined]
    return p.repeated()[0]._replace(value=masked_reduction(op, x.value, is_row, axes, op.Identity))


def _running_sum(p: Padding) -> Made:
    """Zeros add nothing, in either direction."""
    op, (x, axis) = p.op, operands(p.op.node)
    return p.repeated(
        [p.filled(p.tensor(x), op.constant(0, dtype_of(x))), p.copies.get(axis, axis)]
    )


def _matrix_product(p: Padding) -> Made:
    """If it sums over the rows, zeros in the padding add nothing."""
    a, b = map(p.tensor, operands(p.op.node))
    if p.axis(a) != len(a.sizes) - 1:
        return _row_by_row(p)
    _require(p.axis(b) == max(len(b.sizes) - 2, 0) and a.sizes[-1] in b.sizes)
    zero = p.op.constant(0, dtype_of(operand(p.op.node)))
    return p.repeated([p.filled(a, zero), p.filled(b, zero)])


def _rank(p: Padding) -> Made:
    """The padding comes last in the order."""
    op, x = p.op, _first(p)
    dtype, is_top_k = dtype_of(operand(op.node)), op.node.op_type == "TopK"
    if not _combines_rows(p):
        return _row_by_row(p)
    _require(not op.attribute("select_last_index"))
    is_falling = op.attribute("largest", op.node.op_type != "ArgMin")
    last = op.constant(dtype.min if is_falling else dtype.max, dtype)
    if dtype.is_floating_point():  # Even after rows that are masked with an infinity.
        finite = x._replace(value=(op.Max if is_falling else op.Min)(x.value, last))
        keys = p.filled(finite, op.constant(-np.inf if is_falling else np.inf, dtype))
    else:
        keys = p.filled(x, last)
    if not is_top_k:
        return p.repeated([keys])
    (count,), axis = p.sizes_in(operand(op.node, 1)), p.axis(x) or 0
    _require(not (p.counts.most(count) - p.counts.most(x.sizes[axis])).is_positive)
    sizes = (*x.sizes[:axis], count, *x.sizes[axis + 1 :])
    order = op.emit("TopK", 2, keys, p.room(count), **op.attributes())[1]
    return [Tensor(op.GatherElements(x.value, order, axis=axis), sizes), Tensor(order, sizes)]


def _require(holds: bool) -> None:
    if not holds:
        raise Unrepairable("it has no form for a number of rows that depends on the data")


_RULES: dict[str, Callable[[Padding], Made]] = {
    **dict.fromkeys(BROADCASTING, _broadcast),
    **dict.fromkeys(("ArgMax", "ArgMin", "TopK"), _rank),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND"), _gather),
    **dict.fromkeys(REDUCTIONS, _reduce),
    "Concat": _concat,
    "ConstantOfShape": _fill,
    "CumSum": _running_sum,
    "Expand": _expand,
    "MatMul": _matrix_product,
    "NonMaxSuppression": _suppression,
    "NonZero": _non_zero,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "ScatterND": _scatter,
    "Slice": _slice,
}
