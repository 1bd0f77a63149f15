"""Finds the float64 nodes whose result would be another in float32, which is all TensorRT has.

Seven digits are enough until a node shows the lower ones of a large number, as the difference of
two Unix times does. Made-up inputs are small, so this is told from the graph. The lists here name
what is harmless: any other operator passes a large number on, and is taken to need its digits.
"""

from collections.abc import Iterable
from enum import Flag, auto
from functools import reduce
from operator import or_

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph import flow, weighting
from trtd.compiler.graph.float64_range import out_of_range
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

_CASTS = frozenset({"Cast", "CastLike"})
_ADDING = frozenset({"Add", "Mean", "Sub", "Sum"})
_LAYERS = frozenset({"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"})
_TOTALLING = frozenset({"AveragePool", "CumSum", "GlobalAveragePool", "ReduceMean", "ReduceSum"})
_ORDERING = frozenset({"ArgMax", "ArgMin", "Hardmax", "LogSoftmax", "Softmax", "TopK"})
_PERIODIC = frozenset({"Cos", "Sin", "Tan"})
# The result is small whatever the input, or only a small input makes sense.
_BOUNDED = (_ORDERING - {"TopK"}) | frozenset(
    {"Acos", "Asin", "Atan", "Atanh", "Cosh", "Erf", "Exp", "HardSigmoid", "IsInf", "IsNaN"}
    | {"GRU", "LSTM", "RNN", "NonZero", "Sigmoid", "Sign", "Sinh", "Softsign", "Tanh"}
)
# These undo the growth of a square or a sum.
_SHRINKING = frozenset(
    {"Acosh", "Asinh", "Log", "LpNormalization", "Reciprocal", "ReduceL2", "ReduceLogSum"}
    | {"ReduceLogSumExp", "Sqrt"}
)
# Seven good digits in the inputs give as many in the result.
_HARMLESS = (flow.MOVING | _BOUNDED | _SHRINKING) | frozenset(
    {"Abs", "Div", "Mul", "Neg", "Pow", "ReduceL1", "ReduceProd", "ReduceSumSquare"}
    | {"Clip", "GlobalMaxPool", "Max", "MaxPool", "Min", "ReduceMax", "ReduceMin"}
    | {"Celu", "Elu", "Gelu", "HardSwish", "LeakyRelu", "Mish", "PRelu", "Relu", "Selu", "Softplus"}
    | {"Compress", "Resize", "ReverseSequence", "ScatterElements", "ScatterND", "Trilu"}
    | {"ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceInsert", "SplitToSequence"}
)
_SELECTING = MOVING | _CASTS | {"Clip", "Max", "Min", "ReduceMax", "ReduceMin", "Where"}
_UNITS = np.array([60, 3600, 86_400, 1e3, 1e6, 1e9])  # Of time, in a smaller one.
_CANCELS = "it subtracts numbers that may be large and close"


class _Is(Flag):
    """What the numbers of a tensor may be."""

    SMALL = 0
    GIVEN = auto()  # A wide input, such as a time or an id, or what is made of one.
    GROWN = auto()  # A square, a running sum, or a number with a large constant added.
    BLENDED = auto()  # A learned sum of given numbers.
    INTEGER = auto()  # Given as integers, so neighbours may differ only in their last digit.
    LONG = auto()  # A float64 output of it is there for its last digits.
    NEGATED = auto()
    OPPOSED = auto()  # Negated in some places, and not in others.
    LARGE = GIVEN | GROWN


def has_float64(graph: ir.Graph) -> bool:
    values = (value for node in walk(graph) for value in (*operands(node), *node.outputs))
    return _T.DOUBLE in map(element_type, values)


def lossy_nodes(graph: ir.Graph) -> dict[ir.Node, str]:
    """Each with what it does. The graph's types must be recorded."""
    return _Digits(graph).lossy | out_of_range(graph) if has_float64(graph) else {}


def _are_units(factors: Array) -> bool:
    return bool(np.isclose(factors.reshape(-1, 1), [*_UNITS, *1 / _UNITS], atol=0).any(1).all())


def _is_cast_input(value: ir.Value) -> bool:
    while (node := value.producer()) and node.op_type in (*_CASTS, *MOVING, "Neg"):
        value = operands(node)[0]
    return value.is_graph_input() and element_type(value) == _T.FLOAT


class _Digits:
    def __init__(self, graph: ir.Graph) -> None:
        self.lossy: dict[ir.Node, str] = {}
        self._constants = constants(graph)
        self._traits = {
            value: _Is.GIVEN if dtype == _T.DOUBLE else _Is.GIVEN | _Is.INTEGER | _Is.LONG
            for value in graph.inputs
            if (dtype := element_type(value)) in _WIDE and value not in self._constants
        }
        self._visit(graph)
        for value in graph.outputs:
            is_long = _Is.LONG in self._of(value) or self._may_be_a_time(value)
            if is_long and element_type(value) == _T.DOUBLE and (node := value.producer()):
                self.lossy.setdefault(node, "it gives a number that may have over seven digits")

    def _may_be_a_time(self, result: ir.Value) -> bool:
        """Whether it is a float64 input that is only shifted, or put in another unit of time."""
        pending, seen = [(result, False)], set()
        while pending:
            value, is_changed = each = pending.pop()
            if each in seen or element_type(value) != _T.DOUBLE or _Is.GIVEN not in self._of(value):
                continue
            seen.add(each)
            if not (node := value.producer()):
                if is_changed:
                    return True
            elif node.op_type in _SELECTING:
                pending += ((source, is_changed) for source in flow.sources(node))
            elif (constant := self._offset(node)) is not None and (
                node.op_type in _ADDING or (node.op_type in ("Div", "Mul") and _are_units(constant))
            ):
                pending += ((source, True) for source in operands(node))
        return False

    def _visit(self, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            if inner := bodies(node):
                for body in inner:
                    self._visit_body(node, body)
                continue
            is_double = _T.DOUBLE in map(element_type, operands(node))
            if is_double and (why := self._loss(node)):
                self.lossy[node] = why
            traits = self._result(node, is_double)
            for value in node.outputs[: 1 if node.op_type in ("MaxPool", "TopK") else None]:
                if element_type(value) in (None, *_WIDE):
                    self._traits[value] = traits

    def _visit_body(self, node: ir.Node, body: ir.Graph) -> None:
        # A loop's inputs and its body's line up from the end, and so do an If's outputs.
        self._pass_on(reversed(node.inputs), reversed(body.inputs))
        self._visit(body)
        carried = body.inputs[1:] if node.op_type == "Loop" else body.inputs
        while self._pass_on(body.outputs, carried):
            self._visit(body)
        self._pass_on(reversed(body.outputs), reversed(node.outputs))

    def _pass_on(self, sources: Iterable[ir.Value | None], copies: Iterable[ir.Value]) -> bool:
        """Returns whether any of the copies gained a trait."""
        pairs = zip(sources, copies, strict=False)
        gained = {b: self._of(a, b) for a, b in pairs if a and self._of(a) not in self._of(b)}
        self._traits |= gained
        return bool(gained)

    def _loss(self, node: ir.Node) -> str | None:
        kind, inputs = node.op_type, flow.sources(node)
        if kind in flow.SCALING and any(map(self._is_out_of_range, inputs)):
            return "it has a constant outside the range of float32"
        if not (traits := self._of(*inputs)):
            return None
        if kind in COMPARING or kind in _ADDING:
            return self._cancellation(node)
        if kind in _LAYERS or kind in _TOTALLING or kind == "BatchNormalization":
            return _CANCELS if self._sum_cancels(node, traits) else None
        if kind in _ORDERING:
            return (
                "it compares numbers that may be large and close" if _Is.INTEGER in traits else None
            )
        if kind in _PERIODIC:
            # An input that is an angle as it stands is small. A time is scaled first.
            return None if inputs[0].is_graph_input() else "it takes an angle that may be large"
        dtype = element_type(node.outputs[0])
        if kind in _CASTS:
            is_harmless = dtype is not None and not dtype.is_integer()
        else:
            is_harmless = kind in _HARMLESS and not node.attributes.get_string("reduction")
        if is_harmless or (traits == _Is.BLENDED and kind != "Mod"):
            return None
        return "it works on a number that may have over seven digits"

    def _cancellation(self, node: ir.Node) -> str | None:
        inputs, kind = operands(node), node.op_type
        verb = "compares" if kind in COMPARING else "subtracts"
        if self._opposes(node):
            return f"it {verb} numbers that may be large and close"
        if (offset := self._offset(node)) is None:
            return None
        # A threshold need only part whole numbers. Others are seldom within seven digits of it.
        limit = _WHOLE if kind in COMPARING else _LARGE
        gain = max(self._gain(value.producer()) for value in inputs)
        is_lossy = self._scaled(offset, node.outputs[0]) > limit * gain
        return f"it {verb} numbers near {offset.max():.6g}" if is_lossy else None

    def _opposes(self, node: ir.Node) -> bool:
        """Whether it sets one number that may be large against another."""
        inputs = flow.sources(node)
        traits = self._of(*inputs)
        is_signed = node.op_type in ("Sub", *COMPARING) or _Is.NEGATED in traits
        # A float32 input may hold a date too, if a round one.
        sides = [x for x in inputs if self._of(x) or (_Is.GIVEN in traits and _is_cast_input(x))]
        return is_signed and bool(traits & _Is.LARGE) and len(sides) > 1

    def _sum_cancels(self, node: ir.Node, traits: _Is) -> bool:
        inputs = operands(node)
        if node.op_type == "BatchNormalization":
            mean, variance = map(self._sizes, inputs[3:5])
            return not (mean.size and variance.size) or bool((mean**2 > _LARGE**2 * variance).any())
        if node.op_type in _LAYERS and len(inputs) > 2:
            bias = self._sizes(inputs[2])
            if bias.size and self._scaled(bias, node.outputs[0]) > _LARGE * self._gain(node):
                return True
        if not traits & _Is.LARGE:
            return False
        if (rows := self._weights(node)) is None:
            return _Is.OPPOSED in traits
        # These may sum along any axis of their weights.
        is_free = node.op_type in ("ConvTranspose", "Einsum")
        is_opposed = _Is.OPPOSED in traits and not weighting.blends(rows)
        return is_opposed or weighting.subtracts(rows) or (is_free and weighting.subtracts(rows.T))

    def _result(self, node: ir.Node, is_double: bool) -> _Is:
        kind, inputs = node.op_type, flow.sources(node)
        traits = self._of(*inputs)
        if kind in _BOUNDED or kind in _PERIODIC or self._is_clipped(node):
            return _Is.SMALL
        if kind in _SHRINKING:
            return traits & (_Is.GIVEN | _Is.BLENDED)
        if kind in _ADDING:
            return self._sum(node, traits, is_double)
        if (rows := self._weights(node)) is not None and weighting.blends(rows):
            return _Is.BLENDED if traits & (_Is.GIVEN | _Is.BLENDED) else _Is.SMALL
        # Running sums and sums of squares are why a graph turns to float64.
        is_square = kind in ("Pow", "ReduceSumSquare") or (kind == "Mul" and len(set(inputs)) == 1)
        if is_double and (kind == "CumSum" or is_square) and inputs[0] not in self._constants:
            if is_square:
                return traits & (_Is.GIVEN | _Is.BLENDED) | _Is.GROWN
            return traits | _Is.GROWN | (_Is.LONG if _Is.GIVEN in traits else _Is.SMALL)
        if kind in ("Div", "Mul", "Neg") or kind in _LAYERS:
            return self._product(node, self._of(inputs[0]) if kind == "Div" else traits)
        if kind == "Mod":
            return traits & ~_Is.LONG
        if kind in MOVING and self._sizes(inputs[0]).max(initial=0) > _WHOLE and is_double:
            return traits | _Is.GIVEN  # A table of them.
        return traits | _Is.OPPOSED if self._opposes(node) else traits

    def _sum(self, node: ir.Node, traits: _Is, is_double: bool) -> _Is:
        inputs = operands(node)
        if self._opposes(node):  # What is left is a span, which may still be rounded or compared.
            return traits & _Is.LARGE
        if node.op_type == "Sub" and self._of(inputs[1]) & _Is.LARGE:
            traits |= _Is.NEGATED
        if (offset := self._offset(node)) is None:
            # A start and a span. What a network takes or what is squared is neither.
            is_shifted = traits & _Is.LARGE == _Is.GIVEN and not any(map(self._is_feature, inputs))
            return traits & ~_Is.INTEGER | _Is.LONG if is_shifted and is_double else traits
        if not traits:
            grown = _Is.GROWN | _Is.LONG if offset.max() >= _WHOLE else _Is.GROWN
            return grown if is_double and offset.max() > _LARGE else _Is.SMALL
        if offset.max() >= _WHOLE and self._takes_away(node):  # It counts from a date.
            return traits & ~_Is.LONG
        # Each feature has lost its own mean.
        is_centred = offset.size > 1 and (offset % 1).any() and _Is.INTEGER not in traits
        return _Is.SMALL if is_centred else traits

    def _product(self, node: ir.Node, traits: _Is) -> _Is:
        if not traits & _Is.LARGE:
            return traits
        if node.op_type == "Neg":
            return traits | _Is.NEGATED
        factors = [array(self._constants[x]) for x in operands(node) if x in self._constants]
        if not factors:  # A rate, or what a mask has left.
            return traits & ~(_Is.INTEGER | _Is.LONG)
        factor = factors[0]
        if (factor < 0).any():
            traits |= _Is.NEGATED
        return traits | _Is.OPPOSED if weighting.subtracts(factor.reshape(1, -1)) else traits

    def _of(self, *values: ir.Value) -> _Is:
        return reduce(or_, (self._traits.get(value, _Is.SMALL) for value in values), _Is.SMALL)

    def _is_out_of_range(self, value: ir.Value) -> bool:
        sizes = self._sizes(value)
        # A weight that is nearly zero may as well be zero.
        return bool(sizes.any() and not _SINGLE.tiny <= sizes.max() <= _SINGLE.max)

    def _is_clipped(self, node: ir.Node) -> bool:
        if node.op_type != "Clip":
            return False
        bounds = [array(self._constants[x]) for x in node.inputs[1:] if x in self._constants]
        return len(bounds) == 2 and all((np.abs(each) <= _LARGE).all() for each in bounds)

    def _is_feature(self, value: ir.Value) -> bool:
        weights = map(self._weights, value.consumers())
        return any(rows is not None and weighting.blends(rows) for rows in weights)

    def _takes_away(self, node: ir.Node) -> bool:
        given = (array(self._constants[x]) for x in node.inputs if x in self._constants)
        return node.op_type == "Sub" or any((each < 0).all() for each in given)

    def _weights(self, node: ir.Node | None) -> Array | None:
        """Of a layer, with a row for each result."""
        if not node or node.op_type not in _LAYERS:
            return None
        for place, value in enumerate(node.inputs[:2]):
            if value in self._constants:
                return weighting.by_result(node, place, array(self._constants[value]))
        return None

    def _gain(self, node: ir.Node | None) -> float:
        """A layer with large weights has a large bias for small inputs too."""
        rows = self._weights(node)
        return 1 if rows is None else float(np.abs(rows).max(initial=1))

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
