"""Finds the sums that grow with a dynamic axis.

A converted graph serves every profile, so such a sum may have any number of terms.
"""

from collections.abc import Iterable

import onnx_ir as ir

from trtd.compiler.graph.flow import LAYERS, MOVING, SCALING, reached, sources
from trtd.compiler.graph.operators import COUNTING
from trtd.compiler.graph.storage import array, element_count
from trtd.compiler.graph.structure import Constants, operands, walk

_SUMS = frozenset({"ReduceL1", "ReduceL2", "ReduceProd", "ReduceSum", "ReduceSumSquare"})
_MEANS = frozenset({"ReduceLogSum", "ReduceLogSumExp", "ReduceMean"})
_COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
_TO_SCORES = (
    MOVING | SCALING | {"Clip", "Max", "Min", "Tanh", "Trilu", "QuantizeLinear", "DequantizeLinear"}
)
_REGROUPING = frozenset(
    {
        "DepthToSpace",
        "Flatten",
        "Gather",
        "GatherND",
        "Reshape",
        "SpaceToDepth",
        "Squeeze",
        "Unsqueeze",
    }
)
_MOST_IN_A_SETTING = 16  # Elements. A larger constant is taken for learned weights.


class Sums:
    def __init__(self, graph: ir.Graph, constants: Constants) -> None:
        self._constants = constants
        nodes = list(walk(graph))
        open_axes = [
            (axis, str(size))
            for value in graph.inputs
            for axis, size in enumerate([None] * 2 if value.shape is None else value.shape)
            if not _is_static(size)
        ]
        is_counted = any(node.op_type in COUNTING | {"Loop", "Range"} for node in nodes)
        self._named = {name for _, name in open_axes}
        # Inference loses many static sizes. Only these may hide a dynamic one.
        self._first_is_open = is_counted or bool(open_axes)
        self._all_are_open = is_counted or any(
            axis or "batch" not in name.lower() for axis, name in open_axes
        )
        self._weights = {v for v, t in constants.items() if element_count(t) > _MOST_IN_A_SETTING}
        # Their sum is at most 1, or they weigh a mean, along this axis from the end, if known.
        self._shares: dict[ir.Value | None, int | None] = {}
        self._counted: set[ir.Value] = set()
        self._attention: set[ir.Node] = set()  # Its products of scores, and their Softmax nodes.
        for node in nodes:
            self._visit(node)

    def grows(self, node: ir.Node) -> bool:
        """Whether its result may be as large as a dynamic axis is long."""
        operator = node.op_type
        if operator.startswith("Scatter"):
            adds = node.attributes.get_string("reduction") in ("add", "mul")
            return adds and self._is_open(node.inputs[2], None)
        if operator == "CumSum":
            return self._is_open(node.inputs[0], self._axes(node))
        if operator in _SUMS:
            summed = node.inputs[0]
            axes = self._axes(node) or range(_rank(summed) or 1)
            long = [axis for axis in axes if self._is_open(summed, [axis])]
            is_mean = summed in self._shares and all(self._is_shared(summed, x) for x in long)
            return not is_mean and self.is_long(node)
        if operator not in ("Einsum", "Gemm", "MatMul"):
            return False
        factors = operands(node)[: None if operator == "Einsum" else 2]
        if not self._weights.isdisjoint(factors):
            return False
        is_long = any(
            all(self._is_open(value, [at]) and not self._is_shared(value, at) for value, at in axis)
            for axis in _contracted(node)
        )
        return is_long and node not in self._attention

    def is_long(self, node: ir.Node) -> bool:
        """Whether it adds up a dynamic axis, as a mean does too. TensorRT fuses attention's."""
        if node.op_type in ("LogSoftmax", "Softmax"):
            axis = node.attributes.get_int("axis", -1)
            return node not in self._attention and self._is_open(node.inputs[0], [axis])
        if node.op_type == "GlobalAveragePool":
            return self._is_open(node.inputs[0], range(2, _rank(node.inputs[0])))
        return node.op_type in _SUMS | _MEANS and self._is_open(node.inputs[0], self._axes(node))

    def _visit(self, node: ir.Node) -> None:
        operator, given = node.op_type, sources(node)
        if operator in ("Einsum", "MatMul") and self._weights.isdisjoint(given):
            # Scores sum over a head's width, though inference seldom knows it.
            after = reached(node.outputs[0], _TO_SCORES)
            if softmaxes := [each for each in after if each.op_type == "Softmax"]:
                self._attention.update([node, *softmaxes])
        if operator in LAYERS or not given:
            return
        if all(each in self._constants or each in self._weights for each in given):
            if operator != "Gather" and not self._weights.isdisjoint(given):
                self._weights.update(node.outputs)
            return
        is_counted = not self._counted.isdisjoint(given)
        shared = [self._shares[each] for each in given if each in self._shares]
        if operator in ("Hardmax", "Softmax"):
            axis = node.attributes.get_int("axis", -1)
            # Shares among a fixed number of classes bound no sum over a dynamic axis.
            if node in self._attention or self._is_open(given[0], [axis]):
                self._shares[node.outputs[0]] = _from_end(given[0], axis)
        elif is_counted and operator in _COMPARISONS:
            # An alignment picks one row by comparing places with a running total of durations.
            self._shares[node.outputs[0]] = None
        elif shared and operator in MOVING | {"And", "Mul", "Sub", "Xor"}:
            axis_after = _moved(node, shared[0]) if len(set(shared)) == 1 else None
            self._shares.update(dict.fromkeys(node.outputs, axis_after))
        elif is_counted or operator == "CumSum":
            self._counted.update(node.outputs)

    def _is_shared(self, value: ir.Value | None, axis: int) -> bool:
        """Whether it holds shares along this axis, or along one that cannot be told from it."""
        if value not in self._shares:
            return False
        own, asked = self._shares[value], _from_end(value, axis)
        return own is None or asked is None or own == asked

    def _axes(self, node: ir.Node) -> list[int] | None:
        """None for all of them, or for any."""
        if axes := node.attributes.get_ints("axes"):
            return list(axes)
        given = self._constants.get(node.inputs[1]) if node.inputs[1:] else None
        return (array(given).ravel().tolist() or None) if given is not None else None

    def _is_open(self, value: ir.Value | None, axes: Iterable[int] | None) -> bool:
        if value in self._constants:
            return False
        if value is None or value.shape is None:
            return self._all_are_open or (self._first_is_open and (axes is None or 0 in axes))
        rank = len(shape := value.shape)
        return any(
            not _is_static(size := shape[axis])
            and (self._all_are_open or str(size) in self._named or self._first_is_open > axis)
            for axis in (range(rank) if axes is None else (each % rank for each in axes if rank))
        )


def _is_static(size: object) -> bool:
    return isinstance(size, int) and size >= 0


def _rank(value: ir.Value | None) -> int:
    """0 if it is not known."""
    return len(value.shape or ()) if value else 0


def _from_end(value: ir.Value | None, axis: int) -> int | None:
    """Broadcasting does not change an axis that is counted so."""
    return axis if axis < 0 else axis - rank if (rank := _rank(value)) else None


def _moved(node: ir.Node, axis: int | None) -> int | None:
    """Where a node puts an axis of its input, both counted from the end."""
    if axis is None or node.op_type in _REGROUPING:
        return None
    if node.op_type != "Transpose":
        return axis
    order = list(node.attributes.get_ints("perm") or range(_rank(node.inputs[0]))[::-1])
    return order.index(at) - len(order) if (at := axis + len(order)) in order else None


def _contracted(node: ir.Node) -> list[list[tuple[ir.Value | None, int]]]:
    """For each axis that a product sums over, where each operand has it."""
    if node.op_type == "Gemm":
        first, second = (node.attributes.get_int(name, 0) for name in ("transA", "transB"))
        return [[(node.inputs[0], 1 - first), (node.inputs[1], second)]]
    if node.op_type == "MatMul":
        return [[(node.inputs[0], -1), (node.inputs[1], -2)]]
    equation = node.attributes.get_string("equation", "").replace(" ", "")
    left, arrow, right = equation.partition("->")
    kept = set(right) if arrow else {letter for letter in left if left.count(letter) == 1}
    terms = list(zip(node.inputs, left.split(","), strict=False))
    return [
        [(value, _place(letter, term)) for value, term in terms if letter in term]
        for letter in sorted(set(filter(str.isalpha, left)) - kept)
    ]


def _place(letter: str, term: str) -> int:
    index = term.index(letter)
    return index - len(term) if "." in term[:index] else index
