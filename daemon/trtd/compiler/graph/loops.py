"""Finds the Loops that only count, though they have a condition, as TensorFlow's do."""

from typing import NamedTuple

import onnx_ir as ir

from trtd.compiler.graph.structure import operands, scopes

_T = ir.DataType
_HOLD_COUNTS = (_T.INT32, _T.INT64, _T.FLOAT, _T.DOUBLE)


class Counter(NamedTuple):
    """It rises by one each round, and the loop goes on while it is below its limit."""

    inner: ir.Value  # An input of the body.
    start: ir.Value | None  # None for the loop's own count of rounds, which starts at 0.
    limit: ir.Value  # A constant, or a tensor from outside the body.


def counters_of(loop: ir.Node) -> list[Counter] | None:
    """All that the body's condition tests. None if it tests anything else."""
    body = loop.attributes["body"].as_graph()
    carried = dict(
        zip(body.inputs[2:], zip(loop.inputs[2:], body.outputs[1:], strict=False), strict=False)
    )
    inside = set(scopes(body))

    def counter(left: ir.Value, right: ir.Value) -> Counter | None:
        raised, limit = _source(left, casts=True), _source(right, casts=True)
        is_integer = _is_integer(limit)
        if limit in carried and _source(carried[limit][1]) is limit:
            limit = carried[limit][0] or limit
        step = raised.producer()
        if not step or step.op_type != "Add" or (limit.graph in inside and _number(limit) is None):
            return None
        inner, one = _source(operands(step)[0], casts=True), operands(step)[1]
        if _number(_source(one)) != 1 or not (is_integer and _is_integer(inner)):
            return None
        if inner is body.inputs[0]:
            return Counter(inner, None, limit)
        start, result = carried.get(inner, (None, None))
        return (
            Counter(inner, start, limit) if start and result and _source(result) is raised else None
        )

    found, pending = [], [body.outputs[0]]
    while pending:
        node = _source(pending.pop()).producer()
        if node and node.op_type == "And":
            pending += operands(node)
        elif node and node.op_type == "Less" and (each := counter(*operands(node))):
            found.append(each)
        else:
            return None
    return found


def _source(value: ir.Value, casts: bool = False) -> ir.Value:
    """What it is a copy of."""
    while node := value.producer():
        is_cast = node.op_type == "Cast" and node.attributes.get_int("to") in _HOLD_COUNTS
        if node.op_type != "Identity" and not (casts and is_cast):
            break
        value = operands(node)[0]
    return value


def _is_integer(value: ir.Value) -> bool:
    tensor = ir.convenience.get_const_tensor(value)
    return (value.dtype if tensor is None else tensor.dtype) in (_T.INT32, _T.INT64)


def _number(value: ir.Value) -> float | None:
    tensor = ir.convenience.get_const_tensor(value)
    return tensor.numpy().item() if tensor is not None and tensor.size == 1 else None
