"""Finds norms, variances and sums of squares, however they are spelled.

A value of 256 squares past fp16's range, and real inputs may hold one where no sample does.
"""

import math
from enum import Enum, auto
from typing import NamedTuple

import onnx_ir as ir

from trtd.base.patterns import is_mask
from trtd.compiler.graph.operators import HEAVY, MEASURING
from trtd.compiler.graph.storage import array, element_count
from trtd.compiler.graph.structure import (
    bodies,
    constants,
    element_type,
    name_of,
    operands,
    results,
    walk,
)

_Tensor = ir.Value | None  # An input may be left out.

# They give the values that they are given, or their sizes.
_SAME_SIZES = frozenset(
    {"Abs", "Cast", "Expand", "Flatten", "Identity", "Neg", "Reshape", "Squeeze", "Tile"}
    | {"Transpose", "Unsqueeze"}
)
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)
_MOST_COMPARED = 16  # Elements of a constant. Larger ones are never taken for equal.
_WHOLE_NORMS = frozenset(
    {"GroupNormalization", "InstanceNormalization", "LayerNormalization", "LpNormalization", "LRN"}
    | {"MeanVarianceNormalization", "RMSNormalization", "GlobalLpPool", "LpPool"}
)
_MEANS = frozenset({"AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceSum"})
_SQUASHING = frozenset({"Erf", "Exp", "HardSigmoid", "Log", "Sigmoid", "Softmax", "Tanh"})
# Of a division by a root.
_GUARDS = frozenset({"Add", "Clip", "Max", "Min", "Reciprocal", "ReduceMax", "Where"})
_PRODUCTS: tuple[str, ...] = ("Einsum", "Gemm", "MatMul")
_MOST_IN_A_WINDOW = 4096  # A layer with no more weights than this may be a sum over a window.


class _Holds(Enum):
    SQUARES = auto()
    ROOT = auto()


class Norms(NamedTuple):
    outputs: set[ir.Value]  # Of every node from a square to the division by its root.
    normalised: set[ir.Value]  # The results of those divisions.


def find_norms(graph: ir.Graph) -> Norms:
    search = _Search(graph)
    return Norms({value for value in search.found if value}, search.normalised)


class _Origins:
    """Traces a tensor back through copies and scalings, and tells when two hold the same values."""

    def __init__(self, graph: ir.Graph) -> None:
        self.constants = constants(graph)
        self._settings: set[_Tensor] = {each for each in graph.inputs if is_mask(name_of(each))}
        self._settings.update(self.constants)
        self._first: dict[_Tensor, _Tensor] = {}  # Of those that are computed in the same way.
        seen: dict[object, _Tensor] = {}
        for value, tensor in self.constants.items():
            if element_count(tensor) <= _MOST_COMPARED:
                self._first[value] = seen.setdefault(_content(tensor), value)
        for node in walk(graph):
            if node.inputs and not bodies(node):
                self._visit(node, seen)

    def _visit(self, node: ir.Node, seen: dict[object, _Tensor]) -> None:
        is_layer = node.op_type in HEAVY or (
            node.op_type == "Gather" and node.inputs[0] in self.constants
        )
        if node.op_type in MEASURING or (
            not is_layer and all(map(self.is_setting, operands(node)))
        ):
            self._settings.update(node.outputs)
        attributes = tuple(
            (
                name,
                _content(each.value) if each.type is ir.AttributeType.TENSOR else str(each.value),
            )
            for name, each in node.attributes.data.items()
        )
        sources = tuple(self._first.get(value, value) for value in node.inputs)
        for index, value in enumerate(node.outputs):
            first = seen.setdefault((node.op_type, attributes, sources, index), value)
            self._first.setdefault(value, first)

    def is_setting(self, value: _Tensor) -> bool:
        """It does not grow with the activations: a constant, a size, a count or a mask."""
        return value in self._settings or element_type(value) not in (None, *_FLOATS)

    def multiples(self, value: _Tensor) -> list[_Tensor]:
        """Like `_copies`, and also through a product with a setting, such as 1/n or a mask."""
        path = _copies(value)
        while (node := _maker(path[-1])) and node.op_type in ("Div", "Mul"):
            scaled = [each for each in node.inputs if not self.is_setting(each)]
            if len(scaled) != 1 or (node.op_type == "Div" and scaled[0] is not node.inputs[0]):
                break
            path += _copies(scaled[0])
        return path

    def of(self, value: _Tensor) -> _Tensor:
        """One tensor for all the multiples of one, even if it is computed twice."""
        origin = self.multiples(value)[-1]
        return self._first.get(origin, origin)


def _content(tensor: ir.TensorProtocol) -> object:
    return tensor.dtype, tensor.shape.numpy(), array(tensor).tobytes()


def _maker(value: _Tensor) -> ir.Node | None:
    return value.producer() if value else None


def _copies(value: _Tensor) -> list[_Tensor]:
    """The tensor, and those that it is a reshaped copy of, the first one last."""
    path = [value]
    while (node := _maker(path[-1])) and node.op_type in _SAME_SIZES:
        path.append(node.inputs[0])
    return path


class _Search:
    def __init__(self, graph: ir.Graph) -> None:
        self._origins = _Origins(graph)
        self._constants = self._origins.constants
        self._holds: dict[_Tensor, _Holds] = {}
        self._squared: set[_Tensor] = set()
        self.found: set[_Tensor] = set()
        self.normalised: set[ir.Value] = set()
        for node in walk(graph):
            for body in (nested := bodies(node)):  # A loop's body gives its condition first.
                for outer, inner in zip(node.outputs[::-1], reversed(body.outputs), strict=False):
                    if holds := self._holds.get(inner):
                        self._holds[outer] = holds
            if node.inputs and not nested and node.op_type not in MEASURING:
                self._visit(node)

    def _visit(self, node: ir.Node) -> None:
        read = {self._holds.get(value) for value in node.inputs}
        holds = None
        if self._squares(node) or self._sums_sizes(node):
            is_root = node.op_type in ("ReduceL1", "ReduceL2") or node.op_type in _MEANS
            holds = _Holds.ROOT if is_root else _Holds.SQUARES
            self._squared.add(self._origins.of(node.inputs[0]))
            for value in node.inputs[:2]:
                self._add_scalings(value)
                self._add_centring(value)
        elif _Holds.SQUARES in read and not self._is_layer(node):
            holds = self._after_squares(node)
        elif _Holds.ROOT in read and self._takes_roots(node):
            scales = node.op_type in ("Div", "Mul") and not self._has_only_factors(node)
            holds = None if scales else _Holds.ROOT
        elif node.op_type not in _WHOLE_NORMS:
            return
        self.found.update(node.outputs)
        if node.op_type == "Div" or (holds is _Holds.SQUARES and node.op_type in ("Add", "Sub")):
            for value in node.inputs:
                self._add_dot_product(value)
        if holds:
            self._holds |= dict.fromkeys(results(node), holds)
        elif node.op_type in ("Div", "Mul") or node.op_type.endswith("Normalization"):
            self.normalised.add(node.outputs[0])

    def _squares(self, node: ir.Node) -> bool:
        if node.op_type == "Pow":
            return self._exponent(node) > 1
        if node.op_type in (*_PRODUCTS, "Mul") and len(node.inputs) > 1:
            one, other = map(self._origins.of, node.inputs[:2])
            return one is other and not self._origins.is_setting(one)
        return node.op_type in ("ReduceL1", "ReduceL2", "ReduceSumSquare")

    def _sums_sizes(self, node: ir.Node) -> bool:
        """An L1 norm."""
        maker = _maker(node.inputs[0])
        return node.op_type == "ReduceSum" and maker is not None and maker.op_type == "Abs"

    def _after_squares(self, node: ir.Node) -> _Holds | None:
        if node.op_type == "Sqrt" or (node.op_type == "Pow" and abs(self._exponent(node)) < 1):
            return _Holds.ROOT
        divides = node.op_type == "Div" and self._holds.get(node.inputs[1]) is _Holds.SQUARES
        is_ratio = divides and node.inputs[0] not in self._constants
        return None if is_ratio or node.op_type in _SQUASHING else _Holds.SQUARES

    def _takes_roots(self, node: ir.Node) -> bool:
        if node.op_type in _PRODUCTS:
            return all(value in self._holds for value in node.inputs)
        return node.op_type in _GUARDS | _SAME_SIZES | _MEANS | {"Div", "Mul", "Pow"}

    def _add_centring(self, value: _Tensor) -> None:
        """A mean that is rounded to fp16 leaves nothing of a small spread around a large value."""
        path = self._origins.multiples(value)
        if (node := _maker(path[-1])) and node.op_type == "Sub":
            path += self._origins.multiples(node.inputs[1])
        if (node := _maker(path[-1])) and node.op_type in _MEANS:
            self.found.update(path)

    def _add_dot_product(self, value: _Tensor) -> None:
        """That of two vectors, in a cosine or a distance, is as large as their squares."""
        if value in self._holds or self._origins.of(value) in self._squared:
            return
        path, products = self._origins.multiples(value), _PRODUCTS
        if (node := _maker(path[-1])) and node.op_type in _MEANS:
            path, products = path + self._origins.multiples(node.inputs[0]), ("Mul",)
        node = _maker(path[-1])
        if (
            node
            and node.op_type in products
            and not any(map(self._origins.is_setting, node.inputs[:2]))
        ):
            self.found.update(path)
            for operand in node.inputs[:2]:
                self._add_scalings(operand)

    def _add_scalings(self, factor: _Tensor) -> None:
        if len(path := self._origins.multiples(factor)) > len(_copies(factor)):
            self.found.update(path[:-1])

    def _exponent(self, power: ir.Node) -> float:
        """One that is not a constant may be anything."""
        tensor = self._constants.get(_copies(power.inputs[1])[-1])
        return math.inf if tensor is None else max(array(tensor).ravel().tolist(), default=1)

    def _has_only_factors(self, node: ir.Node) -> bool:
        return all(value in self._holds or value in self._constants for value in node.inputs)

    def _is_layer(self, node: ir.Node) -> bool:
        """Learned weights have both signs. Those of a sum, such as a mel filter bank, do not."""
        if node.op_type not in HEAVY:
            return False
        weights = (self._constants[value] for value in node.inputs if value in self._constants)
        large = (each for each in weights if each.size > _MOST_IN_A_WINDOW)
        return not self._has_only_factors(node) or any(array(each).min() < 0 for each in large)
