"""Loops and branches that carry sequences, and the forms of Loop that TensorRT mishandles."""

from collections.abc import Sequence
from functools import reduce

import onnx_ir as ir

from trtd.compiler.graph.loops import Counter, counters_of
from trtd.compiler.graph.structure import inputs_behind, operands
from trtd.compiler.repair.replacement import (
    INT64,
    Outputs,
    Replacement,
    Rule,
    Unrepairable,
    Value,
    known,
    producer,
)
from trtd.compiler.repair.rules.sequences import items_of, stack

_MOST_UNROLLED = 256


def loop(op: Replacement) -> Outputs:
    body: ir.Graph = op.attribute("body")
    count, condition, *carried = op.inputs(max(len(op.node.inputs), 2))
    if not _only_counts(op, body):
        if condition is not None and (counters := counters_of(op.node)):
            return _counted(op, body, counters)
        return _lists_as_rows(op, body)
    # TensorRT cannot size a scan output if a condition may end the loop, and gives the body no
    # condition unless the node has one.
    if carried and (condition is not None or body.inputs[1].uses()):
        always = op.constant(True)
        body.insert_before(body[0], op.nodes.pop())
        body.inputs[1].replace_all_uses_with(always, replace_graph_outputs=True)
        return op.emit("Loop", len(op.node.outputs), count, None, *carried, body=body)
    carries_sequence = any(isinstance(each.type, ir.SequenceType) for each in carried)
    rounds = known(count)
    is_short = rounds is not None and 0 < rounds.item() <= _MOST_UNROLLED
    # A loop of known length is written out, which also serves rows whose shapes differ.
    if rounds is not None and is_short and (carries_sequence or op.is_blamed):
        return _unrolled(op, body, rounds.item())
    return _lists_as_rows(op, body)


def branch(op: Replacement) -> Outputs:
    """A sequence of one length in both branches becomes an output for each item."""
    bodies: list[ir.Graph] = [op.attribute(name) for name in ("then_branch", "else_branch")]
    for index in range(len(op.node.outputs)):
        lists = [producer(body.outputs[index], "SequenceConstruct") for body in bodies]
        if not (lists[0] and lists[1]) or len(lists[0].inputs) != len(lists[1].inputs):
            continue
        for body in bodies:
            items = items_of(body.outputs[index])
            del body.outputs[index]
            for item in items:
                _add_output(op, body, item)
        kept = len(op.node.outputs) - 1
        outputs = list(op.emit("If", len(bodies[0].outputs), *op.node.inputs, **op.attributes()))
        return [*outputs[:index], op.SequenceConstruct(*outputs[kept:]), *outputs[index:kept]]
    pairs = zip(*(body.outputs for body in bodies), strict=True)
    if any(_differ(*pair) for pair in pairs) and (inputs := inputs_behind(operands(op.node))):
        raise Unrepairable(f'input "{inputs[0].name}" picks between branches of different shapes')
    return _unnested(op) if op.is_blamed and not inputs_behind(operands(op.node)) else None


def _unnested(op: Replacement) -> Outputs:
    """TensorRT fails on an `elif` on sizes. A branch with an If is run ahead, at every size."""
    branches: dict[str, ir.Graph] = {n: op.attribute(n) for n in ("then_branch", "else_branch")}
    nesting = {n: g for n, g in branches.items() if any(node.op_type == "If" for node in g)}
    for name, body in nesting.items():
        branches[name] = ir.Graph([], [], nodes=[], name=op.new_name(name))
        for old, new in zip(body.outputs, _inlined(op, body, []), strict=True):
            new.type = old.type
            _add_output(op, branches[name], new)
    return op.emit("If", len(op.node.outputs), *op.node.inputs, **branches) if nesting else None


def _differ(one: Value, other: Value) -> bool:
    """Whether their shapes are known to."""
    if one.shape is None or other.shape is None:
        return False
    sizes = zip(one.shape, other.shape, strict=False)
    is_unequal = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
    return is_unequal or len(one.shape) != len(other.shape)


def sequence_map(op: Replacement) -> Outputs:
    inputs = operands(op.node)
    length = len(items_of(inputs[0]))
    columns = [items_of(x) if isinstance(x.type, ir.SequenceType) else [x] * length for x in inputs]
    rows = [_inlined(op, op.attribute("body"), row) for row in zip(*columns, strict=True)]
    return [op.SequenceConstruct(*column) for column in zip(*rows, strict=True)]


def _counted(op: Replacement, body: ir.Graph, counters: list[Counter]) -> Outputs:
    """The number of rounds is worked out ahead, and the condition is then always true."""
    count, condition, *carried = op.inputs(len(op.node.inputs))

    def whole(value: Value | None) -> Value:
        given = 0 if value is None else known(value)
        return op.cast(op.scalar(value if value and given is None else op.constant(given)), INT64)

    # The first round runs, if the node's own condition says so, before the body tests anything.
    rounds = [op.Max(op.Sub(whole(each.limit), whole(each.start)), 1) for each in counters]
    fewest = reduce(op.Min, [*rounds, *([] if count is None else [whole(count)])])
    count = op.Where(op.scalar(condition), fewest, 0)
    always = op.constant(True)
    body.insert_before(body[0], op.nodes.pop())
    body.inputs[1].replace_all_uses_with(always, replace_graph_outputs=True)
    _add_output(op, body, always)
    body.outputs[0] = body.outputs.pop()
    return op.emit("Loop", len(op.node.outputs), count, None, *carried, body=body)


def _unrolled(op: Replacement, body: ir.Graph, rounds: int) -> Outputs:
    carried, rows = op.inputs(len(op.node.inputs))[2:], []
    for step in range(rounds):
        _, *results = _inlined(op, body, [op.constant(step), op.constant(True), *carried])
        carried, row = results[: len(carried)], results[len(carried) :]
        rows.append(row)
    return [*carried, *(stack(op, list(column), 0) for column in zip(*rows, strict=True))]


def _inlined(op: Replacement, body: ir.Graph, inputs: Sequence[Value | None]) -> list[Value]:
    """Writes a copy of the body's nodes, and returns its outputs."""
    copies: dict[Value | None, Value | None] = dict(zip(body.inputs, inputs, strict=True))
    for weight in body.initializers.values():
        copies[weight] = op.constant(known(weight))
    for node in body:
        attributes = dict(node.attributes)
        for name, attribute in attributes.items():
            if attribute.type == ir.AttributeType.GRAPH:
                attributes[name] = ir.AttrGraph(name, _copied(op, attribute.as_graph(), copies))
        given = (copies.get(value, value) for value in node.inputs)
        outputs = op.emit(node.op_type, len(node.outputs), *given, **attributes)
        op.nodes[-1].domain, op.nodes[-1].doc_string = node.domain, node.doc_string
        copies.update(zip(node.outputs, outputs, strict=True))
    return [op.Identity(copies.get(value, value)) for value in body.outputs]


def _copied(op: Replacement, graph: ir.Graph, outer: dict[Value | None, Value | None]) -> ir.Graph:
    copy = graph.clone(allow_outer_scope_values=True)
    for node in copy.all_nodes():
        node.name = op.new_name(node.op_type)
        for index, value in enumerate(node.inputs):
            node.replace_input_with(index, outer.get(value, value))
    return copy


def _lists_as_rows(op: Replacement, body: ir.Graph) -> Outputs:
    """A list that is only appended to, once a round, becomes a scan output."""
    carried = list(op.node.inputs[2:])
    for index, start in enumerate(carried):
        inner, result = body.inputs[2 + index], body.outputs[1 + index]
        append = producer(result, "SequenceInsert")
        if not append or operands(append)[::2] != [inner] or len(inner.uses()) > 1 or result.uses():
            continue
        assert start is not None
        before = items_of(start)
        _add_output(op, body, operands(append)[1])
        del body.outputs[1 + index]
        body.remove(append, safe=True)
        del body.inputs[2 + index], carried[index]
        count = len(op.node.outputs)
        if not carried:  # ONNX wants one, where the node has no condition.
            carried, count = [op.constant(0.0)], count + 1
            body.inputs.append(ir.val(op.new_name("state"), op.float_type, []))
            _add_output(op, body, body.inputs[-1])
            body.outputs.insert(1, body.outputs.pop())
        *outputs, rows = op.emit("Loop", count, *op.node.inputs[:2], *carried, body=body)
        del outputs[: count - len(op.node.outputs)]
        if before:
            rows = op.Concat(stack(op, before, 0), rows, axis=0)
        outputs.insert(index, op.SplitToSequence(rows, axis=0, keepdims=0))
        return outputs
    return None


def _add_output(op: Replacement, body: ir.Graph, value: Value) -> None:
    copy = op.Identity(value)
    copy.type = value.type
    body.append(op.nodes.pop())
    body.outputs.append(copy)


def _only_counts(op: Replacement, body: ir.Graph) -> bool:
    count, condition = op.inputs(2)
    again = body.outputs[0]
    while copy := producer(again, "Identity"):
        again = operands(copy)[0]
    stays_true = again is body.inputs[1] or known(again)
    return bool(count is not None and (condition is None or known(condition)) and stays_true)


RULES: dict[str, Rule] = {"If": branch, "Loop": loop, "SequenceMap": sequence_map}
