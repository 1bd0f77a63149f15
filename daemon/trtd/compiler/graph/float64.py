"""Finds the float64 nodes whose result would be another in float32, which is all TensorRT has.

Seven digits are enough until a node shows the lower ones of a large number, as the difference of
two Unix times does. Made-up inputs are small, so this is told from the graph.
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.operators import COMPARING, MOVING
from trtd.compiler.graph.storage import array
from trtd.compiler.graph.structure import bodies, constants, element_type, operands, walk
from trtd.runtime.arrays import Array

NARROWED = "float64 is computed in float32, which keeps about seven digits"

_T = ir.DataType
_WIDE = (_T.DOUBLE, _T.INT32, _T.INT64, _T.UINT32, _T.UINT64)
# A number that is this many times what matters in it keeps only four good digits in float32.
_LARGE = 1024
_WHOLE = 2**24  # float32 has every integer up to this.
_SINGLE = np.finfo(np.float32)
# With a large number among their inputs, these may give one.
_KEEPING = MOVING | {
    *("Abs", "Add", "Ceil", "Clip", "CumSum", "Floor", "Max", "Mean", "Min", "Mul", "Neg", "Pow"),
    *("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "Relu", "Round", "Sub", "Sum", "TopK"),
    *("AveragePool", "Div", "MaxPool", "Pad", "Tile", "Where"),
}
_ROUNDING = ("Ceil", "Floor", "Round")
_PERIODIC = ("Cos", "Sin", "Tan")
_CENTRING = ("InstanceNormalization", "LayerNormalization", "MeanVarianceNormalization")
_ORDERING = ("ArgMax", "ArgMin", "TopK")


def has_float64(graph: ir.Graph) -> bool:
    return any(element_type(x) == _T.DOUBLE for node in walk(graph) for x in operands(node))


def lossy_nodes(graph: ir.Graph) -> dict[ir.Node, str]:
    """Each with what it does. The graph's types must be recorded."""
    return _Digits(graph).lossy if has_float64(graph) else {}


class _Digits:
    def __init__(self, graph: ir.Graph) -> None:
        self.lossy: dict[ir.Node, str] = {}
        self._constants = constants(graph)
        self._large = {value for value in graph.inputs if element_type(value) in _WIDE}
        self._unbounded: set[ir.Value] = set()  # These may leave the range of float32.
        self._visit(graph)

    def _visit(self, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            for body in bodies(node):
                # A loop's inputs and its body's line up from the end, and so do an If's outputs.
                self._pass_on(reversed(node.inputs), reversed(body.inputs))
                self._visit(body)
                self._pass_on(reversed(body.outputs), reversed(node.outputs))
            is_double = _T.DOUBLE in map(element_type, operands(node))
            if is_double and (why := self._loss(node)):
                self.lossy[node] = why
            if self._gives_large(node, is_double):
                self._large.add(node.outputs[0])
            if is_double and self._gives_unbounded(node):
                self._unbounded.add(node.outputs[0])

    def _pass_on(self, sources: Iterable[ir.Value | None], copies: Iterable[ir.Value]) -> None:
        pairs = zip(sources, copies, strict=False)
        self._large.update(copy for source, copy in pairs if source in self._large)

    def _loss(self, node: ir.Node) -> str | None:
        kind, inputs = node.op_type, operands(node)
        large = [value for value in inputs if self._is_large(value)]
        if kind in ("Add", "Div", "Mul", "Sub") and any(map(self._is_out_of_range, inputs)):
            return "it has a constant outside the range of float32"
        if kind in ("Div", "Log") and inputs[0] in self._unbounded:
            return "it takes a power or a product that may leave the range of float32"
        if kind in COMPARING or kind in ("Add", "Sub"):
            return self._cancellation(node, large)
        if inputs[0] not in large:
            return None
        if kind in _CENTRING or (kind in ("Conv", "Gemm", "MatMul") and self._differences(node)):
            return "it subtracts numbers that may be large and close"
        is_cast = kind == "Cast" and _T(node.attributes["to"].as_int()).is_integer()
        if kind == "Mod" or kind in _ROUNDING or is_cast:
            return "it needs the last digits of a number that may be large"
        # An input that is an angle as it stands is small. A time is scaled first.
        if kind in _PERIODIC and not inputs[0].is_graph_input():
            return "it takes an angle that may be large"
        if kind in _ORDERING and self._was_integer(inputs[0]):
            return "it compares numbers that may be large and close"
        return None

    def _cancellation(self, node: ir.Node, large: list[ir.Value]) -> str | None:
        inputs, kind = operands(node), node.op_type
        verb = "compares" if kind in COMPARING else "subtracts"
        if (offset := self._offset(node)) is None:
            is_negated = any(map(self._is_negated, inputs))
            cancels = len(large) == 2 and (kind != "Add" or is_negated)
            return f"it {verb} numbers that may be large and close" if cancels else None
        if node.outputs[0].is_graph_output() and kind not in COMPARING and offset.max() >= _WHOLE:
            return "it gives a number that has more digits than float32"
        if not any(value in self._large for value in inputs):
            return None
        # A threshold need only part whole numbers. Others are seldom within seven digits of it.
        limit = _WHOLE if kind in COMPARING else _LARGE
        is_lossy = self._scaled(offset, node.outputs[0]) > limit
        return f"it {verb} numbers near {offset.max():.6g}" if is_lossy else None

    def _gives_large(self, node: ir.Node, is_double: bool) -> bool:
        kind, inputs = node.op_type, operands(node)
        if kind == "Cast":
            return node.attributes["to"].as_int() in _WIDE and self._is_large(inputs[0])
        if is_double and kind in ("Add", "Sub") and (offset := self._offset(node)) is not None:
            if offset.max() > _LARGE:
                return True
            if offset.size > 1:  # Each feature has lost its own mean.
                return False
        # Running sums and sums of squares are why a graph turns to float64.
        is_square = kind in ("Pow", "ReduceSumSquare") or (kind == "Mul" and len(set(inputs)) == 1)
        if is_double and (kind == "CumSum" or is_square) and inputs[0] not in self._constants:
            return True
        if kind not in _KEEPING or (kind == "Div" and inputs[1] in self._large):
            return False
        is_variadic = kind in ("Add", "Concat", "Max", "Mean", "Min", "Mul", "Sub", "Sum", "Where")
        is_table = kind.startswith("Gather") and is_double and self._is_large(inputs[0])
        return is_table or not self._large.isdisjoint(inputs if is_variadic else inputs[:1])

    def _gives_unbounded(self, node: ir.Node) -> bool:
        source = operands(node)[0].producer()
        if node.op_type == "Exp":  # Less its maximum, or negated, an exponent is seldom large.
            return not source or source.op_type not in ("Neg", "Sub")
        is_kept = node.op_type in MOVING or node.op_type in ("Add", "Mul", "ReduceSum")
        return node.op_type == "ReduceProd" or (
            is_kept and not self._unbounded.isdisjoint(node.inputs)
        )

    def _is_large(self, value: ir.Value) -> bool:
        return value in self._large or self._sizes(value).max(initial=0) > _WHOLE

    def _is_out_of_range(self, value: ir.Value) -> bool:
        sizes = self._sizes(value)
        # A weight that is nearly zero may as well be zero.
        return bool(sizes.any() and not _SINGLE.tiny <= sizes.max() <= _SINGLE.max)

    def _is_negated(self, value: ir.Value) -> bool:
        if not (node := value.producer()) or node.op_type not in ("Mul", "Neg"):
            return False
        factors = (self._constants[each] for each in node.inputs if each in self._constants)
        return all((array(each) < 0).any() for each in factors) and (
            node.op_type == "Neg" or self._offset(node) is not None
        )

    def _was_integer(self, value: ir.Value) -> bool:
        while (node := value.producer()) and node.op_type in (*MOVING, "Cast", "Neg"):
            value = operands(node)[0]
        return element_type(value) not in (None, _T.DOUBLE)

    def _differences(self, node: ir.Node) -> bool:
        """Whether the weights of some result add up to nothing, as those of `a - b` do."""
        if (tensor := self._constants.get(node.inputs[1])) is None:
            return False
        weights = array(tensor)
        is_by_row = node.op_type == "Conv" or node.attributes.get_int("transB")
        axes = tuple(range(1, weights.ndim)) if is_by_row else max(weights.ndim - 2, 0)
        return bool((np.abs(weights.sum(axes)) * _WHOLE < np.abs(weights).sum(axes)).any())

    def _offset(self, node: ir.Node) -> Array | None:
        """The sizes in the constant among its inputs."""
        given = (self._sizes(value) for value in operands(node) if value in self._constants)
        return next((each for each in given if each.size), None)

    def _scaled(self, offset: Array, result: ir.Value) -> float:
        """An offset in the units that `result` is scaled to, which tell what matters in it."""
        largest = []
        for node in result.consumers():
            factor, is_divided = self._offset(node), node.op_type == "Div"
            if factor is None or node.op_type not in ("Div", "Gemm", "MatMul", "Mul"):
                largest.append(offset.max())
                continue
            factor = 1 / np.maximum(factor, _SINGLE.tiny) if is_divided else factor
            is_paired = factor.shape == offset.shape
            largest.append((offset * factor).max() if is_paired else offset.max() * factor.max())
        return float(max(largest, default=offset.max()))

    def _sizes(self, value: ir.Value) -> Array:
        """Of a constant's finite numbers."""
        if (tensor := self._constants.get(value)) is None or tensor.dtype not in _WIDE:
            return np.zeros(0)
        return np.nan_to_num(np.abs(array(tensor).astype(np.float64)), posinf=0)
