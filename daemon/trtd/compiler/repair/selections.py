"""Removes a NonZero whose rows are worked on one by one, and then scattered.

It gives a row for every place, and marks those that the mask leaves out with an index too large
for any tensor. Gathers clamp that index, and scatters send its row to a spare one. A proof on
made-up inputs may never select anything, so the graph's form must show that no rows are mixed.
"""

import math
from enum import Enum, auto

import onnx_ir as ir

from trtd.compiler.graph.structure import operands
from trtd.compiler.repair.replacement import (
    INT32,
    INT64,
    Outputs,
    Replacement,
    Rule,
    Value,
    known,
    producer,
    rank_of,
    static_size,
)
from trtd.compiler.repair.rules.masks import ELEMENTWISE, Origin, origin

_LEFT_OUT = 2**30
_MEMORY = "what a mask selects from is computed whole, and then masked"
_MOVING = ("Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_AXIS = {"Concat": 0, "Gather": 0, "Split": 0, "LogSoftmax": -1, "Softmax": -1, "ArgMax": 0}


class _Holds(Enum):
    PLACES = auto()  # The indices that NonZero gave, only moved about.
    ROWS = auto()  # Anything else with a row for each of them.
    SIZES = auto()  # Computed from the shape of either.


class _RowsMix(Exception):
    pass


def plan(graph: ir.Graph) -> list[tuple[ir.Node, Rule]]:
    """The nodes to replace for the first mask that allows it, in order."""
    searches: dict[Origin, list[ir.Node]] = {}
    for node in graph:
        if node.op_type == "NonZero" and (mask := operands(node)[0]).shape:
            searches.setdefault(origin(mask), []).append(node)
    for nodes in searches.values():
        try:
            return _trace(graph, nodes)
        except _RowsMix:
            continue
    return []


def _trace(graph: ir.Graph, searches: list[ir.Node]) -> list[tuple[ir.Node, Rule]]:
    held: dict[Value | None, _Holds] = {node.outputs[0]: _Holds.PLACES for node in searches}
    steps: list[tuple[ir.Node, Rule]] = [(node, _every_place) for node in searches]
    for node in graph:
        given = [held.get(value) for value in node.inputs]
        if not any(given):
            continue
        if node.op_type == "ScatterND" and given[:2] == [None, _Holds.PLACES]:
            _require(given[2] is _Holds.ROWS and _is_fixed(operands(node)[1], -1))
            steps.append((node, _scatter))
        elif (
            node.op_type in ("Gather", "GatherND") and not given[0] and given[1] is not _Holds.SIZES
        ):
            _require(node.op_type == "Gather" or _is_fixed(operands(node)[1], -1))
            _require(not node.attributes.get_int("batch_dims"))
            held[node.outputs[0]] = _Holds.ROWS
            steps.append((node, _gather))
        elif holds := _result(node, given):
            held.update(dict.fromkeys(node.outputs, holds))
    for value in filter(None, held):
        _require(not value.is_graph_output() and all(n.graph is graph for n in value.consumers()))
    # Last first, so that each rule sees the shapes of the inputs that were traced.
    return steps[::-1]


def _result(node: ir.Node, given: list[_Holds | None]) -> _Holds | None:
    kind, first, inputs = node.op_type, given[0], operands(node)
    _require(not node.domain)
    if kind == "Shape":
        return None if first is _Holds.SIZES else _Holds.SIZES
    if kind == "ConstantOfShape" or (kind == "Expand" and not first):
        _require(kind != "Expand" or _is_static(inputs[0]))
        return _Holds.ROWS
    if set(given) <= {None, _Holds.SIZES}:
        _require(kind in ELEMENTWISE or kind == "Concat" or first is _Holds.SIZES)
        _require(kind not in ("Range", "NonZero"))
        return _Holds.SIZES
    if kind in _MOVING and first is not _Holds.SIZES:
        _require(kind not in ("Flatten", "Reshape") or _keeps_order(inputs[0], node.outputs[0]))
        return first
    if kind == "Slice" and first and (starts := known(inputs[1])) is not None:
        axes = known(inputs[3]) if len(inputs) > 3 else range(len(starts))
        takes_all = given[2] is _Holds.SIZES and not starts.any() and len(inputs) < 5
        takes_all = takes_all and _is_measured(inputs[2])
        _require(takes_all or (axes is not None and _is_fixed(inputs[0], *axes)))
        return first
    _require(_Holds.SIZES not in given)
    others = [value for value, holds in zip(node.inputs, given, strict=True) if value and not holds]
    _require(all(map(_is_static, others)) or kind == "Concat")
    if kind == "Cast" and node.attributes.get_int("to") in (INT32, INT64):
        return first
    if kind in ELEMENTWISE:
        return _Holds.ROWS
    _require(_is_fixed(inputs[0], *_axes_mixed(node)) and (kind == "Concat" or not any(given[1:])))
    is_moved = kind in ("Concat", "Gather", "Split") and _Holds.PLACES in given
    return _Holds.PLACES if is_moved else _Holds.ROWS


def _axes_mixed(node: ir.Node) -> list[int]:
    kind, inputs = node.op_type, operands(node)
    if kind in _AXIS:
        return [node.attributes.get_int("axis", _AXIS[kind])]
    if kind == "MatMul" or (kind == "Gemm" and not node.attributes.get_int("transA")):
        return [-1]
    if kind == "LayerNormalization" and node.attributes.get_int("axis", -1) == -1:
        return [-1]
    if kind.startswith("Reduce") and inputs[1:] and (axes := known(inputs[1])) is not None:
        _require(bool(axes.size))
        return [int(axis) for axis in axes]
    raise _RowsMix


def _is_fixed(value: Value, *axes: int) -> bool:
    """An axis of a fixed size is not the one that has the rows."""
    return value.shape is not None and all(isinstance(value.shape[int(a)], int) for a in axes)


def _keeps_order(source: Value, view: Value) -> bool:
    """A view deals the values out to other rows if it changes the sizes around the rows."""
    if source.shape is None or view.shape is None:
        return True
    (before, after), (new_before, new_after) = map(_around_rows, (source.shape, view.shape))
    # A row may be cut into equal parts, but rows that were not neighbours may not be joined.
    return before == new_before and not (after and new_after and after % new_after)


def _around_rows(shape: ir.Shape) -> tuple[int, int | None]:
    """How many values come before the axis of the rows, and how many a row has if that is known."""
    fixed = [size if isinstance(size, int) else 0 for size in shape]
    rows = fixed.index(0) if 0 in fixed else len(fixed)
    return math.prod(fixed[:rows]), math.prod(fixed[rows + 1 :]) or None


def _is_measured(size: Value) -> bool:
    """Whether it is a size as it was read, with nothing added or taken away."""
    while node := producer(size, "Cast", "Gather", "Slice", *_MOVING):
        size = operands(node)[0]
    return bool(producer(size, "Shape"))


def _is_static(value: Value) -> bool:
    return value.shape is not None and value.shape.is_static()


def _require(holds: bool) -> None:
    if not holds:
        raise _RowsMix


def _every_place(op: Replacement) -> Outputs:
    mask = op.inputs(1)[0]
    op.notes.append(_MEMORY)
    is_selected = op.reshape(op.cast(mask, ir.DataType.BOOL), -1)
    return op.Where(is_selected, op.places(mask, rank_of(mask)), _LEFT_OUT)


def _gather(op: Replacement) -> Outputs:
    x, indices = op.inputs(2)
    if op.node.op_type == "Gather":
        sizes = op.scalar(op.size(x, op.attribute("axis", 0)))
    else:
        sizes = op.Shape(x, end=static_size(indices, -1))
    inside = op.Max(op.Min(op.cast(indices, INT64), op.Sub(sizes, 1)), op.Neg(sizes))
    return op.emit(op.node.op_type, 1, x, inside, **op.attributes())


def _scatter(op: Replacement) -> Outputs:
    x, indices, updates = op.inputs(3)
    is_left_out = op.GreaterOrEqual(op.ReduceMax(indices, [-1]), _LEFT_OUT)
    return scatter_some(op, x, indices, updates, is_left_out, static_size(indices, -1))


def scatter_some(
    op: Replacement, x: Value, indices: Value, updates: Value, is_left_out: Value, depth: int
) -> Value:
    """The node's ScatterND. The updates that are left out go to a spare row."""
    indices = op.Where(op.Less(indices, 0), op.Add(indices, op.Shape(x, end=depth)), indices)
    indices = op.Where(is_left_out, op.sizes(op.size(x, 0), *[0] * (depth - 1)), indices)
    padded = op.Concat(x, op.slice(x, 0, 0, 1), axis=0)
    return op.slice(op.ScatterND(padded, indices, updates, **op.attributes()), 0, 0, -1)
