"""Finds norms, variances and sums of squares, however they are spelled.

A value of 256 squares past fp16's range, and real inputs may hold one where no sample does.
"""

import math
from enum import Enum, auto

from onnx import NodeProto

from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.operators import HEAVY, MEASURING
from trtd.compiler.graph.traversal import bodies, walk
from trtd.compiler.passes.origins import SAME_SIZES, Origins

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


def norm_outputs(model: OnnxModel) -> set[str]:
    """The outputs of every node from a square to the division by its root."""
    return _Search(model).found


class _Search:
    def __init__(self, model: OnnxModel) -> None:
        self._model = model
        self._origins = Origins(model)
        self._constants = self._origins.constants
        self._holds: dict[str, _Holds] = {}
        self._squared: set[str] = set()
        self.found: set[str] = set()
        for node in walk(model.graph.node):
            for body in bodies(node):  # A loop's body gives its condition first.
                for outer, inner in zip(node.output[::-1], body.output[::-1], strict=False):
                    if holds := self._holds.get(inner.name):
                        self._holds[outer] = holds
            if node.input and not bodies(node) and node.op_type not in MEASURING:
                self._visit(node)

    def _visit(self, node: NodeProto) -> None:
        read = {self._holds.get(name) for name in node.input}
        holds = None
        if self._squares(node) or self._sums_sizes(node):
            is_root = node.op_type in ("ReduceL1", "ReduceL2") or node.op_type in _MEANS
            holds = _Holds.ROOT if is_root else _Holds.SQUARES
            self._squared.add(self._origins.of(node.input[0]))
            for name in node.input[:2]:
                self._add_scalings(name)
                self._add_centring(name)
        elif _Holds.SQUARES in read and not self._is_layer(node):
            holds = self._after_squares(node)
        elif _Holds.ROOT in read and self._takes_roots(node):
            scales = node.op_type in ("Div", "Mul") and not self._has_only_factors(node)
            holds = None if scales else _Holds.ROOT
        elif node.op_type not in _WHOLE_NORMS:
            return
        self.found.update(node.output)
        if node.op_type == "Div" or (holds is _Holds.SQUARES and node.op_type in ("Add", "Sub")):
            for name in node.input:
                self._add_dot_product(name)
        if holds:
            self._holds |= dict.fromkeys(filter(None, node.output), holds)

    def _squares(self, node: NodeProto) -> bool:
        if node.op_type == "Pow":
            return self._exponent(node) > 1
        if node.op_type in (*_PRODUCTS, "Mul") and len(node.input) > 1:
            one, other = map(self._origins.of, node.input[:2])
            return one == other and one not in self._origins.settings
        return node.op_type in ("ReduceL1", "ReduceL2", "ReduceSumSquare")

    def _sums_sizes(self, node: NodeProto) -> bool:
        """An L1 norm."""
        maker = self._origins.makers.get(node.input[0])
        return node.op_type == "ReduceSum" and maker is not None and maker.op_type == "Abs"

    def _after_squares(self, node: NodeProto) -> _Holds | None:
        if node.op_type == "Sqrt" or (node.op_type == "Pow" and abs(self._exponent(node)) < 1):
            return _Holds.ROOT
        divides = node.op_type == "Div" and self._holds.get(node.input[1]) is _Holds.SQUARES
        is_ratio = divides and node.input[0] not in self._constants
        return None if is_ratio or node.op_type in _SQUASHING else _Holds.SQUARES

    def _takes_roots(self, node: NodeProto) -> bool:
        if node.op_type in _PRODUCTS:
            return all(name in self._holds for name in node.input)
        return node.op_type in _GUARDS | SAME_SIZES | _MEANS | {"Div", "Mul", "Pow"}

    def _add_centring(self, name: str) -> None:
        """A mean that is rounded to fp16 leaves nothing of a small spread around a large value."""
        path, makers = self._origins.multiples(name), self._origins.makers
        if (node := makers.get(path[-1])) and node.op_type == "Sub":
            path += self._origins.multiples(node.input[1])
        if (node := makers.get(path[-1])) and node.op_type in _MEANS:
            self.found.update(path)

    def _add_dot_product(self, name: str) -> None:
        """That of two vectors, in a cosine or a distance, is as large as their squares."""
        if name in self._holds or self._origins.of(name) in self._squared:
            return
        path, makers, products = self._origins.multiples(name), self._origins.makers, _PRODUCTS
        if (node := makers.get(path[-1])) and node.op_type in _MEANS:
            path, products = path + self._origins.multiples(node.input[0]), ("Mul",)
        node = makers.get(path[-1])
        if node and node.op_type in products and self._origins.settings.isdisjoint(node.input[:2]):
            self.found.update(path)
            for operand in node.input[:2]:
                self._add_scalings(operand)

    def _add_scalings(self, factor: str) -> None:
        if len(path := self._origins.multiples(factor)) > len(self._origins.copies(factor)):
            self.found.update(path[:-1])

    def _exponent(self, power: NodeProto) -> float:
        """One that is not a constant may be anything."""
        tensor = self._constants.get(self._origins.copies(power.input[1])[-1])
        return max(self._model.array(tensor).ravel().tolist(), default=1) if tensor else math.inf

    def _has_only_factors(self, node: NodeProto) -> bool:
        return all(name in self._holds or name in self._constants for name in node.input)

    def _is_layer(self, node: NodeProto) -> bool:
        """Learned weights have both signs. Those of a sum, such as a mel filter bank, do not."""
        if node.op_type not in HEAVY:
            return False
        weights = (self._constants[name] for name in node.input if name in self._constants)
        large = (each for each in weights if math.prod(each.dims) > _MOST_IN_A_WINDOW)
        return not self._has_only_factors(node) or any(
            self._model.array(each).min() < 0 for each in large
        )
