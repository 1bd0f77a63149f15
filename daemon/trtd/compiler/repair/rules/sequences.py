"""Turns sequences into tensors. One of known length first becomes a SequenceConstruct."""

import onnx_ir as ir

from trtd.compiler.graph.structure import operands
from trtd.compiler.repair.replacement import (
    INT64,
    Outputs,
    Replacement,
    Rule,
    Unrepairable,
    Value,
    constant_of,
    known,
    producer,
    rank_of,
    static_size,
)


def insert(op: Replacement) -> Outputs:
    sequence, item, position = op.inputs(3)
    items = items_of(sequence)
    items.insert(len(items) if position is None else constant_of(position).item(), item)
    return op.SequenceConstruct(*items)


def erase(op: Replacement) -> Outputs:
    sequence, position = op.inputs(2)
    items = items_of(sequence)
    del items[-1 if position is None else constant_of(position).item()]
    return op.SequenceConstruct(*items) if items else op.SequenceEmpty(dtype=sequence.dtype)


def length(op: Replacement) -> Outputs:
    sequence = op.inputs(1)[0]
    if rows := _unbound(sequence):
        return op.scalar(op.size(operands(rows)[0], rows.attributes.get_int("axis", 0)))
    return op.constant(len(items_of(sequence)))


def at(op: Replacement) -> Outputs:
    sequence, position = op.inputs(2)
    if rows := _unbound(sequence):
        keeps_axis = rows.attributes.get_int("keepdims", 1)
        index = op.reshape(position, 1) if keeps_axis else op.scalar(position)
        return op.Gather(operands(rows)[0], index, axis=rows.attributes.get_int("axis", 0))
    items = items_of(sequence)
    if (given := known(position)) is not None:
        return op.Identity(items[given.item()])
    return op.Gather(stack(op, items, 0), op.scalar(position))


def concat(op: Replacement) -> Outputs:
    sequence, axis, is_new = op.inputs(1)[0], op.attribute("axis"), op.attribute("new_axis")
    if not (rows := _unbound(sequence)):
        items = items_of(sequence)
        return stack(op, items, axis) if is_new else op.Concat(*items, axis=axis)
    x = operands(rows)[0]
    rank = rank_of(x)
    source = rows.attributes.get_int("axis", 0) % rank
    if rows.attributes.get_int("keepdims", 1):
        x, rank = op.Unsqueeze(x, [source + 1]), rank + 1
    axis %= rank if is_new else rank - 1
    order = [each for each in range(rank) if each != source]
    order.insert(axis, source)
    x = op.Transpose(x, perm=order)
    return x if is_new else op.reshape(x, op.Shape(x, end=axis), -1, op.Shape(x, start=axis + 2))


def split(op: Replacement) -> Outputs:
    x, sizes = op.inputs(2)
    axis = op.attribute("axis", 0)
    if sizes is None:  # Reading and joining its items needs no list of them.
        users = {node.op_type for node in op.node.outputs[0].consumers()}
        if users <= {"ConcatFromSequence", "SequenceAt", "SequenceLength"}:
            return None
        indices = (
            [at] if op.attribute("keepdims", 1) else at for at in range(static_size(x, axis))
        )
        return op.SequenceConstruct(*(op.Gather(x, index, axis=axis) for index in indices))
    if rank_of(sizes):
        count = static_size(sizes, 0)
        return op.SequenceConstruct(*op.emit("Split", count, x, op.cast(sizes, INT64), axis=axis))
    step = constant_of(sizes).item()
    starts = range(0, static_size(x, axis), step)
    return op.SequenceConstruct(*(op.slice(x, axis, start, start + step) for start in starts))


def optional(op: Replacement) -> Outputs:
    value = op.inputs(1)[0]
    if wrapper := producer(value, "Optional"):
        value = next(iter(operands(wrapper)), None)
    elif value is not None and not isinstance(value.type, ir.TensorType):
        return None
    if op.node.op_type == "OptionalHasElement":
        return op.constant(value is not None)
    return None if value is None else op.Identity(value)


def items_of(sequence: Value) -> list[Value]:
    while copy := producer(sequence, "Identity"):
        sequence = operands(copy)[0]
    if not (node := producer(sequence, "SequenceConstruct", "SequenceEmpty")):
        raise Unrepairable(f'the length of the sequence "{sequence.name}" is not fixed')
    return operands(node)


def _unbound(sequence: Value) -> ir.Node | None:
    """The node that made it from the slices of one tensor, one by one."""
    node = producer(sequence, "SplitToSequence")
    return node if node and len(operands(node)) == 1 else None


def stack(op: Replacement, items: list[Value], axis: int) -> Value:
    return op.Concat(*(op.Unsqueeze(item, [axis]) for item in items), axis=axis)


RULES: dict[str, Rule] = {
    "ConcatFromSequence": concat,
    "OptionalGetElement": optional,
    "OptionalHasElement": optional,
    "SequenceAt": at,
    "SequenceErase": erase,
    "SequenceInsert": insert,
    "SequenceLength": length,
    "SplitToSequence": split,
}
