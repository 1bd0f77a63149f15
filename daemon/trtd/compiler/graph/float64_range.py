"""Finds the float64 nodes that divide by, or take the logarithm of, what float32 may lose whole.

A density or a product of probabilities can be far below float32's least number, and the rest of a
probability near 1 below its last digit. Either becomes 0, and the result infinity or NaN.
"""

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph import flow
from trtd.compiler.graph.storage import array
from trtd.compiler.graph.structure import constants, element_type, operand, operands, walk

# A constant of this size, added or set as a floor, hides what was lost.
_BELOW_RANGE, _BELOW_DIGITS = 1e-30, 1e-4
_PROBABILITIES = frozenset({"Sigmoid", "Softmax"})
_SATURATING = _PROBABILITIES | {"Erf", "Tanh"}
_FLOORS = frozenset({"Add", "Clip", "Max", "Sum"})
_TOTALS = frozenset({"ReduceL1", "ReduceMax", "ReduceMean", "ReduceSum"})
_SCALING = flow.MOVING | {"Abs", "Gemm", "MatMul", "Min", "Mul", "Neg", "Pow", "ReduceMin", "Sqrt"}
_DIVISORS = {"Div": 1, "Log": 0, "Reciprocal": 0}


def out_of_range(graph: ir.Graph) -> dict[ir.Node, str]:
    return _Range(graph).lossy


class _Range:
    def __init__(self, graph: ir.Graph) -> None:
        self.lossy: dict[ir.Node, str] = {}
        self._constants = constants(graph)
        self._growing: set[ir.Value] = set()
        self._vanishing: dict[ir.Value, float] = {}  # With the floor that it would need.
        self._shares: set[ir.Value] = set()  # Any of them may vanish, but not their total.
        self._near_one: set[ir.Value] = set()
        for node in walk(graph):
            if node.outputs and element_type(node.outputs[0]) == ir.DataType.DOUBLE:
                self._visit(node)

    def _visit(self, node: ir.Node) -> None:
        kind, given, result = node.op_type, flow.sources(node), node.outputs[0]
        if kind in ("Div", "Log") and given[0] in self._growing:
            self.lossy[node] = "it takes a power or a product that may leave the range of float32"
        elif kind in _DIVISORS and given[_DIVISORS[kind]] in self._vanishing:
            self.lossy[node] = "it takes a number that may be too small for float32"
        if self._grows(node):
            self._growing.add(result)
        is_kept = kind in flow.MOVING | {"Clip", "Max", "Min"}
        if kind in _SATURATING or (is_kept and not self._near_one.isdisjoint(given)):
            self._near_one.add(result)
        if floor := self._floor_needed(node):
            self._vanishing[result] = floor
            sources = (each for each in given if each in self._vanishing)
            if (
                kind in _PROBABILITIES
                or _is_less_its_peak(node)
                or (kind != "Exp" and self._shares.issuperset(sources))
            ):
                self._shares.add(result)

    def _grows(self, node: ir.Node) -> bool:
        if node.op_type == "Exp":  # Less its maximum, or negated, an exponent is seldom large.
            source = operand(node).producer()
            return not source or source.op_type not in ("Neg", "Sub")
        is_kept = node.op_type in flow.MOVING | {"Add", "Mul", "ReduceSum", "Sum"}
        return node.op_type == "ReduceProd" or (
            is_kept and not self._growing.isdisjoint(node.inputs)
        )

    def _floor_needed(self, node: ir.Node) -> float:
        """0 if its result does not vanish."""
        kind, given = node.op_type, flow.sources(node)
        if kind in _PROBABILITIES or kind == "Exp":
            return _BELOW_RANGE
        if kind == "Sub" and given[0] in self._constants and given[1] in self._near_one:
            return _BELOW_DIGITS if (array(self._constants[given[0]]) == 1).any() else 0
        given = given[:1] if kind == "Div" else given
        needed = max((self._vanishing.get(each, 0) for each in given), default=0)
        if kind in _TOTALS:
            return 0 if given[0] in self._shares else needed
        if kind in _FLOORS:
            floors = node.inputs[1:2] if kind == "Clip" else operands(node)
            return 0 if any(self._is_floor(each, needed) for each in floors) else needed
        return needed if kind in _SCALING or kind == "Div" else 0

    def _is_floor(self, value: ir.Value | None, needed: float) -> bool:
        if value in self._constants:
            return bool((np.abs(array(self._constants[value])) >= needed).all())
        return value is not None and value not in self._vanishing


def _is_less_its_peak(node: ir.Node) -> bool:
    """As in a softmax that is written out."""
    difference = operand(node).producer()
    if node.op_type != "Exp" or not difference or difference.op_type != "Sub":
        return False
    source = operand(difference, 1).producer()
    while source and source.op_type in flow.MOVING:
        source = operand(source).producer()
    return bool(source and source.op_type in ("ReduceLogSumExp", "ReduceMax"))
