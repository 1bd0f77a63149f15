"""Follows an amount in any one column of a table through a plain network.

Nothing in such a network scales it down, so its weights alone tell how large each tensor gets.
"""

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.storage import array
from trtd.compiler.graph.structure import Constants, operand
from trtd.compiler.precision.halves import Half
from trtd.runtime.arrays import Array

_AMOUNT = 100_000.0
# Far from zero, each of these is much like Relu.
_RECTIFIERS = frozenset(
    {"Celu", "Elu", "Gelu", "HardSwish", "LeakyRelu", "Mish", "PRelu", "Relu", "Selu", "Softplus"}
)
# Beside an amount, a bias counts for nothing. A gate, as in SiLU, is taken to be open.
_PASSING = frozenset({"Add", "Cast", "Dropout", "Identity", "Mul", "Sum"})


class Tables:
    def __init__(self, constants: Constants, half: Half) -> None:
        self._constants, self._half = constants, half
        self._rows: dict[ir.Value, Array] = {}  # One for each column and sign of the amount.

    def start(self, layer: ir.Node) -> None:
        """At the first layer on a table."""
        if (weights := self._matrix(layer)) is not None:
            self._rows[layer.outputs[0]] = np.concatenate([weights, -weights]) * _AMOUNT

    def overflows(self, node: ir.Node) -> bool:
        """Whether its result may not fit. Ask about each node, in running order."""
        rows = self.follow(node)
        return rows is not None and not self._half.holds(rows)

    def follow(self, node: ir.Node) -> Array | None:
        """Its result, with a row for each column and sign. Ask as of `overflows`."""
        if (made := self._made(node)) is not None:
            self._rows[node.outputs[0]] = made
        return self._rows.get(node.outputs[0])

    def _made(self, node: ir.Node) -> Array | None:
        given = [self._rows[each] for each in node.inputs if each in self._rows]
        if len({each.shape for each in given}) != 1:
            return None
        if node.op_type in _RECTIFIERS:
            return np.asarray(np.maximum(given[0], 0))
        if node.op_type in _PASSING:
            return np.asarray(sum(given))
        weights = self._matrix(node)
        if weights is None or len(weights) != given[0].shape[1]:
            return None
        return given[0] @ weights

    def _matrix(self, layer: ir.Node) -> Array | None:
        """A linear layer's weights, with a row for each value that it reads."""
        if layer.op_type not in ("Gemm", "MatMul") or operand(layer, 1) not in self._constants:
            return None
        weights = array(self._constants[operand(layer, 1)])
        weights = weights.T if layer.attributes.get_int("transB") else weights
        if weights.ndim > 2:
            return None
        alpha = np.float32(layer.attributes.get_float("alpha", 1.0))
        return np.asarray(weights.reshape(len(weights), -1) * alpha)
