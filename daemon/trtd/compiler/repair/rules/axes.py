"""Tensors with more axes than TensorRT has.

Each operator on one is done on a view with fewer, between two Reshapes. The Reshapes between two
such operators then cancel.
"""

import math
from collections.abc import Hashable, Sequence

import onnx_ir as ir

from trtd.compiler.graph.structure import operands
from trtd.compiler.repair.replacement import (
    Outputs,
    Replacement,
    Rule,
    Size,
    Unrepairable,
    Value,
    constant_of,
    producer,
    rank_of,
)
from trtd.compiler.repair.rules.masks import ELEMENTWISE

MOST_AXES = 8
_VIEWS = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_REDUCING = ("L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
_ALONG_AXIS = {"Concat": None, "Gather": 0, "LogSoftmax": -1, "Softmax": -1, "Split": 0}


def view(op: Replacement) -> Outputs:
    x = op.inputs(1)[0]
    if not _is_wide(x) or not producer(x, *_VIEWS):
        return None
    return _viewed(op, _source(x), _sizes(op, op.node.outputs[0]))


def measure(op: Replacement) -> Outputs:
    if not _is_wide(x := op.inputs(1)[0]):
        return None
    return op.sizes(*_sizes(op, x)[op.attribute("start") : op.attribute("end")])


def transpose(op: Replacement) -> Outputs:
    """With too many axes even so, it moves one at a time, which takes four."""
    if not _is_wide(x := op.inputs(1)[0]):
        return None
    sizes = _sizes(op, x)
    permutation = op.attribute("perm", range(len(sizes))[::-1])
    order = [axis for axis, size in enumerate(sizes) if size != 1]
    wanted, y = [axis for axis in permutation if sizes[axis] != 1], _source(x)
    if 0 < len(order) <= MOST_AXES:
        y = op.reshape(y, *(sizes[axis] for axis in order))
        y, order = op.Transpose(y, perm=[order.index(axis) for axis in wanted]), wanted
    for place, axis in enumerate(wanted):
        if (at := order.index(axis)) != place:
            groups = (order[:place], order[place:at], [axis], order[at + 1 :])
            y = op.Transpose(op.reshape(y, *_merged(op, sizes, groups)), perm=[0, 2, 1, 3])
            order.insert(place, order.pop(at))
    return _viewed(op, y, [sizes[axis] for axis in permutation])


def broadcast(op: Replacement) -> Outputs:
    """Merges neighbouring axes that broadcast alike. A MatMul's last two stay as they are."""
    result, kind = op.node.outputs[0], op.node.op_type
    if not _is_wide(result):
        return None
    rank, inputs = rank_of(result), [x for x in operands(op.node) if rank_of(x)]
    shapes = [_sizes(op, x) for x in inputs[: 1 if kind == "Expand" else None]]
    if kind == "Expand":
        shapes.append(constant_of(inputs.pop()).tolist())
    shapes = [[1] * (rank - len(shape)) + shape for shape in shapes]
    full = [next((size for size in sizes if size != 1), 1) for sizes in zip(*shapes, strict=True)]
    kinds: list[Hashable] = [tuple(s[axis] == 1 for s in shapes) for axis in range(rank)]
    if kind == "MatMul":
        full[-2:], kinds[-2:] = (shapes[0][-2], shapes[1][-1]), ("rows", "columns")
    groups = _groups(full, kinds, keep=range(rank - 2, rank) if kind == "MatMul" else ())
    narrow = {
        x: op.reshape(_source(x), *_merged(op, shape, groups))
        for x, shape in zip(inputs, shapes, strict=False)
    }
    given = [narrow.get(x, x) if x else None for x in op.node.inputs]
    if kind == "Expand":
        given[1] = op.sizes(*_merged(op, full, groups))
    return _viewed(op, op.emit(kind, 1, *given, **op.attributes())[0], full)


def reduce(op: Replacement) -> Outputs:
    x, given = op.inputs(2)
    if not _is_wide(x):
        return None
    sizes = _sizes(op, x)
    axes = range(len(sizes)) if given is None else (constant_of(given) % len(sizes)).tolist()
    groups = _groups(sizes, [axis in axes for axis in range(len(sizes))], keep=axes)
    y = op.reshape(_source(x), *_merged(op, sizes, groups))
    y = op.emit(op.node.op_type, 1, y, [at for at, each in enumerate(groups) if each[0] in axes])[0]
    kept = (1 if axis in axes else size for axis, size in enumerate(sizes))
    dropped = (size for axis, size in enumerate(sizes) if axis not in axes)
    return _viewed(op, y, list(kept if op.attribute("keepdims", 1) else dropped))


def along_axis(op: Replacement) -> Outputs:
    """On three axes: all before its own, its own, and all after."""
    inputs, kind = operands(op.node), op.node.op_type
    if not _is_wide(inputs[0]):
        return None
    sizes = _sizes(op, inputs[0])
    axis = op.attribute("axis", _ALONG_AXIS[kind]) % len(sizes)
    before, after = _merged(op, sizes, [range(axis), range(axis + 1, len(sizes))])
    narrow = [op.reshape(_source(x), before, -1, after) if _is_wide(x) else x for x in inputs]
    outputs = op.emit(kind, len(op.node.outputs), *narrow, **op.attributes("axis"), axis=1)
    own = [_sizes(op, inputs[1]) if kind == "Gather" else [op.size(y, 1)] for y in outputs]
    return [
        _viewed(op, y, [*sizes[:axis], *middle, *sizes[axis + 1 :]])
        for y, middle in zip(outputs, own, strict=True)
    ]


def by_axes(op: Replacement) -> Outputs:
    """Slice and Tile, which leave most axes alone."""
    x, *rest = op.inputs(5)
    if not _is_wide(x):
        return None
    sizes, is_tile = _sizes(op, x), op.node.op_type == "Tile"
    if is_tile:
        axes = [axis for axis, count in enumerate(constant_of(rest[0])) if count != 1]
    else:
        given = range(len(constant_of(rest[0]))) if rest[2] is None else constant_of(rest[2])
        axes = [int(axis) % len(sizes) for axis in given]
    groups = _groups(sizes, [axis if axis in axes else -1 for axis in range(len(sizes))], keep=axes)
    places = [groups.index([axis]) for axis in axes]
    if is_tile:
        rest[0] = [int(constant_of(rest[0])[group[0]]) for group in groups]
    else:
        rest[2] = places
    y = op.emit(op.node.op_type, 1, op.reshape(_source(x), *_merged(op, sizes, groups)), *rest)[0]
    for axis, place in zip(axes, places, strict=True):
        sizes[axis] = op.size(y, place)
    return _viewed(op, y, sizes)


def _is_wide(value: Value) -> bool:
    return value.shape is not None and len(value.shape) > MOST_AXES


def _sizes(op: Replacement, value: Value) -> list[Size]:
    """Measured only on tensors that TensorRT can hold."""
    rank_of(value)
    shape = list(value.shape or ())
    if all(isinstance(size, int) for size in shape):
        return [size for size in shape if isinstance(size, int)]
    node = producer(value, *_VIEWS)
    if node and (_is_wide(value) or node is op.node):
        found = _view_sizes(op, node, len(shape))
    elif _is_wide(value):
        raise Unrepairable(f"it has more than {MOST_AXES} axes, and their sizes are not known")
    else:
        found = [op.size(value, axis) for axis in range(len(shape))]
    return [a if isinstance(a, int) else b for a, b in zip(shape, found, strict=True)]


def _view_sizes(op: Replacement, node: ir.Node, rank: int) -> list[Size]:
    x, *rest = operands(node)
    sizes = _sizes(op, x)
    if node.op_type == "Flatten":
        axis, axes = node.attributes.get_int("axis", 1), range(len(sizes))
        return _merged(op, sizes, [axes[:axis], axes[axis:]])
    if node.op_type == "Squeeze":
        gone = constant_of(rest[0]) % len(sizes) if rest else ()
        return [s for at, s in enumerate(sizes) if (at not in gone if rest else s != 1)]
    if node.op_type == "Unsqueeze":
        others = iter(sizes)
        return [1 if axis in constant_of(rest[0]) % rank else next(others) for axis in range(rank)]
    old = op.sizes(*[*sizes, *[1] * rank][:rank])
    new = op.Where(op.Equal(rest[0], 0), old, rest[0])
    missing = op.Div(op.ReduceProd(op.sizes(*sizes, 1)), op.Abs(op.ReduceProd(new)))
    new = op.Where(op.Less(new, 0), missing, new)
    return [op.slice(new, 0, axis, axis + 1) for axis in range(rank)]


def _groups(sizes: list[Size], kinds: Sequence[Hashable], keep: Sequence[int]) -> list[list[int]]:
    """Neighbouring axes of one kind. Those of size 1 are dropped, unless they are in `keep`."""
    groups: list[list[int]] = []
    for axis in (axis for axis, size in enumerate(sizes) if size != 1 or axis in keep):
        if groups and kinds[groups[-1][0]] == kinds[axis]:
            groups[-1].append(axis)
        else:
            groups.append([axis])
    if len(groups) > MOST_AXES:
        raise Unrepairable(f"it needs more than {MOST_AXES} axes")
    return groups or [[0]]


def _merged(op: Replacement, sizes: list[Size], groups: Sequence[Sequence[int]]) -> list[Size]:
    merged: list[Size] = []
    for group in groups:
        parts = [sizes[axis] for axis in group]
        fixed = [part for part in parts if isinstance(part, int)]
        merged.append(math.prod(fixed) if fixed == parts else op.ReduceProd(op.sizes(*parts)))
    return merged


def _source(value: Value) -> Value:
    while _is_wide(value) and (node := producer(value, *_VIEWS)):
        value = operands(node)[0]
    return value


def _viewed(op: Replacement, x: Value, sizes: Sequence[Size]) -> Value:
    """With its shape, so that the next operator can be replaced in the same round."""
    y = op.reshape(x, *sizes) if sizes else op.scalar(x)
    y.shape = ir.Shape([size if isinstance(size, int) else None for size in sizes])
    return y


RULES: dict[str, Rule] = {
    **dict.fromkeys(_VIEWS, view),
    **dict.fromkeys((*ELEMENTWISE, "Expand", "MatMul"), broadcast),
    **{f"Reduce{kind}": reduce for kind in _REDUCING},
    **dict.fromkeys(_ALONG_AXIS, along_axis),
    "Shape": measure,
    "Slice": by_axes,
    "Tile": by_axes,
    "Transpose": transpose,
}
