"""Follows sizes that depend on the data through a graph, and plans its padded form."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import onnx_ir as ir
import sympy

from trtd.compiler.graph.operators import MEASURING
from trtd.compiler.graph.structure import bodies, inputs_behind, operand, reads, sizing_inputs, walk
from trtd.compiler.repair import counts, padded_rules
from trtd.compiler.repair.padding import Padding, Tensor, product
from trtd.compiler.repair.replacement import INT64, Replacement, Unrepairable, Value, known
from trtd.runtime.arrays import Array

Step = tuple[Replacement, Sequence[Value]]

_SEARCHES = ("NonMaxSuppression", "NonZero")
_COST = "what the data selects is computed at the most rows that it can have, and then masked"


def plan(graph: ir.Graph, blamed: Collection[str], names: Iterator[int]) -> list[Step]:
    """What replaces each node. Nothing, unless every size in the graph can be fixed."""
    planner = _Planner(blamed, names)
    if not any(map(planner.is_source, walk(graph))):
        return []
    try:
        steps = [step for node in graph if (step := planner.replace(node))]
        if planner.padding.padded.isdisjoint(graph.outputs):
            return steps
    except Unrepairable:
        pass
    for op in planner.written:
        op.discard()
    return []


class _Planner:
    def __init__(self, blamed: Collection[str], names: Iterator[int]) -> None:
        self.padding = Padding()
        self.written: list[Replacement] = []
        self._blamed, self._names = blamed, names

    def is_source(self, node: ir.Node) -> bool:
        if node.op_type == "Slice":
            return "Slice" in self._blamed and bool(inputs_behind(sizing_inputs(node)))
        return node.op_type in _SEARCHES and any(each in self._blamed for each in _SEARCHES)

    def replace(self, node: ir.Node, *, is_moved: bool = False) -> Step | None:
        """None if it can stay. A node that `is_moved` out of a branch cannot."""
        p = self.padding
        is_affected = not p.padded.isdisjoint(reads(node)) or any(
            (self.is_source(each) and (each is node or node.op_type == "If"))
            or self._is_sized_by_count(each)
            for each in walk([node])
        )
        is_counting = node.op_type not in MEASURING and any(x in p.counting for x in node.inputs)
        if not (is_affected or is_counting or is_moved):
            return None
        p.op = op = Replacement(node, self._names)
        self.written.append(op)
        if is_affected and node.op_type in MEASURING:
            return op, [self._measure(op)]
        if is_affected:
            op.notes.append(_COST)
            made = self._either(op) if node.op_type == "If" else padded_rules.apply(p)
            for old, new in zip(node.outputs, made, strict=True):
                p.record(old, new)
            return op, [each.value for each in made]
        if bodies(node) or node.domain:
            if is_moved:
                raise Unrepairable("it cannot leave its branch")
            return None
        if is_counting:
            found = counts.computed(node, list(map(p.numbers, node.inputs)))
            p.counting.update(dict.fromkeys(node.outputs, found))
            if (
                found is not None
                and not self._varies(node.outputs[0])
                and node.outputs[0].dtype == INT64
            ):
                return op, [self._stated(op, found)]
        copies = op.emit(node.op_type, len(node.outputs), *p.inputs(), **op.attributes())
        p.copies.update(zip(node.outputs, copies, strict=True))
        return op, copies

    def _is_sized_by_count(self, node: ir.Node) -> bool:
        return any(map(self._varies, sizing_inputs(node)))

    def _varies(self, value: Value) -> bool:
        p = self.padding
        if value not in p.counting:
            return False
        return (numbers := p.counting[value]) is None or any(map(p.counts.varies, numbers.flat))

    def _measure(self, op: Replacement) -> Value:
        p = self.padding
        sizes = p.tensor(operand(op.node)).sizes[op.attribute("start") : op.attribute("end")]
        return self._stated(
            op, np.array(product(sizes) if op.node.op_type == "Size" else sizes, object)
        )

    def _stated(self, op: Replacement, numbers: Array) -> Value:
        """The node's output, from its counts alone."""
        p, (result,) = self.padding, op.node.outputs
        value = op.Reshape(p.actual(*numbers.flat), np.array(numbers.shape, np.int64))
        p.counting[result], p.copies[result] = numbers, value
        return value

    def _either(self, op: Replacement) -> list[Tensor]:
        """Exporters skip a search if it has nothing to take. Padded, both branches can be run."""
        p = self.padding
        condition = op.scalar(p.inputs()[0] or operand(op.node))
        branches: list[ir.Graph] = [op.attribute(name) for name in ("then_branch", "else_branch")]
        for branch in branches:
            for weight in branch.initializers.values():
                p.copies[weight] = op.constant(known(weight))
            for node in branch:
                step = self.replace(node, is_moved=True)
                assert step
                op.nodes += step[0].nodes
        p.op = op
        pairs = zip(*(map(p.tensor, branch.outputs) for branch in branches), strict=True)
        return [self._one_of(condition, *pair) for pair in pairs]

    def _one_of(self, condition: Value, one: Tensor, other: Tensor) -> Tensor:
        p, op = self.padding, self.padding.op
        if len(one.sizes) != len(other.sizes):
            raise Unrepairable("its branches give different numbers of axes")
        axis = p.axis(one) if p.axis(other) is None else p.axis(other)
        for at, pair in enumerate(zip(one.sizes, other.sizes, strict=True)):
            if all(size.is_Integer for size in pair) and len(set(pair)) > 1:
                raise Unrepairable("its branches give different shapes")
            if axis is None and pair.count(1) == 1:  # A Where would broadcast it.
                axis = at
        if axis is None or one.sizes == other.sizes:
            return one._replace(value=op.Where(condition, one.value, other.value))
        sizes = one.sizes[axis], other.sizes[axis]
        count = p.counts.new(op.Where(condition, *map(p.actual, sizes)), sympy.Max(*sizes))
        both = one._replace(value=op.Concat(one.value, other.value, axis=axis))
        start = op.Where(condition, 0, op.size(one.value, axis))
        return p.rows(both, axis, count, op.Add(op.arange(p.room(count)), start))
