"""What a layer on raw values shows, by its weights and its readers, of what it is made for."""

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.flow import MOVING, SCALING, reached
from trtd.compiler.graph.norms import Norms
from trtd.compiler.graph.storage import array, element_count
from trtd.compiler.graph.structure import Constants, operand
from trtd.compiler.precision.halves import peak
from trtd.runtime.arrays import Array

SQUASHING = frozenset({"Atan", "Erf", "HardSigmoid", "Sigmoid", "Softmax", "Softsign", "Tanh"})
EXPONENTIALS = frozenset({"Cosh", "Exp", "Sinh", "Tan"})
# A small error in the argument of these is a large one in the result.
SENSITIVE = EXPONENTIALS | {"Acos", "Asin", "Atanh", "Cos", "Log", "Mod", "Reciprocal", "Sin"}

_AFTER_A_LAYER = MOVING | SCALING | {"Abs", "Clip", "Max", "Pow", "ReduceMean", "ReduceSum", "Sqrt"}
# The positions of the inputs that an operator adds or subtracts.
_OFFSETS = {"Add": (0, 1), "Sub": (0, 1), "Conv": (2,), "Gemm": (2,), "BatchNormalization": (3,)}
_LARGE_OFFSET = 64.0
_SMALL_LAYER = 1 << 16  # Weights. To keep it in fp32 costs little.
_LEAST_EMBEDDING = 256  # Fewer columns are more likely a table's, and worth a larger layer.
_SMALL_TABLE_LAYER = 1 << 18
_FOR_LARGE_VALUES = (1e-9, 1e-4)  # A column's largest weight. Below this range it is unused.
_MOST_UNEVEN = 32  # Columns whose largest weights differ by more are in units of their own.


class FirstLayers:
    def __init__(self, constants: Constants, norms: Norms) -> None:
        self._constants, self._norms = constants, norms

    def reads_table(self, layer: ir.Node) -> bool:
        """Whether it is cheap, and reads plain rows, which may hold an amount."""
        rows = list(operand(layer).shape or ())
        if layer.op_type not in ("Gemm", "MatMul") or len(rows) != 2:
            return False
        is_narrow = isinstance(columns := rows[1], int) and columns < _LEAST_EMBEDDING
        most = _SMALL_TABLE_LAYER if is_narrow else _SMALL_LAYER
        return (weights := self._weights(layer)) is not None and element_count(weights) <= most

    def is_exacting(self, layer: ir.Node) -> bool:
        """Whether something shows that it is made for large or exact values."""
        after = self._after(layer)
        is_squared = any(node.outputs[0] in self._norms.outputs for node in after)
        is_spectrum = is_squared and not self._is_compressed(after)
        if is_spectrum or {node.op_type for node in after} & SENSITIVE - {"Reciprocal"}:
            return True
        if (weights := self._weights(layer)) is None:
            return False
        if any(map(self._has_large_offset, (layer, *after))):
            return True
        # Training, or a scaler that was folded in, gives a column of large values tiny weights.
        peaks, (least, most) = _column_peaks(layer, weights), _FOR_LARGE_VALUES
        if self.reads_table(layer):
            most = max(most, peak(peaks) / _MOST_UNEVEN)
        return bool(((least < peaks) & (peaks < most)).any())

    def is_cheap_and_compressed(self, layer: ir.Node) -> bool:
        """In fp32 it then takes any values, at little cost."""
        weights = self._weights(layer)
        # An image's first layer does much of the work, and its pixels are exact in 16 bits.
        if weights is None or element_count(weights) > _SMALL_LAYER or len(weights.shape) >= 4:
            return False
        return self._is_compressed(self._after(layer))

    def _weights(self, layer: ir.Node) -> ir.TensorProtocol | None:
        return self._constants.get(layer.inputs[1]) if layer.inputs[1:] else None

    def _after(self, layer: ir.Node) -> list[ir.Node]:
        return reached(layer.outputs[0], _AFTER_A_LAYER, self._norms.normalised)

    def _is_compressed(self, after: list[ir.Node]) -> bool:
        return any(
            node.op_type in {*SQUASHING, "BatchNormalization"}
            or node.outputs[0] in self._norms.normalised
            for node in after
        )

    def _has_large_offset(self, node: ir.Node) -> bool:
        added = (node.inputs[at] for at in _OFFSETS.get(node.op_type, ()) if at < len(node.inputs))
        tensors = (self._constants[each] for each in added if each in self._constants)
        return any(peak(array(each)) > _LARGE_OFFSET for each in tensors)


def _column_peaks(layer: ir.Node, weights: ir.TensorProtocol) -> Array:
    """The largest weight for each column or channel that it reads."""
    by_operator = {"Conv": 1, "ConvTranspose": 0, "MatMul": -min(2, len(weights.shape))}
    axis = by_operator.get(layer.op_type, -1)
    if layer.op_type == "Gemm" and not layer.attributes.get_int("transB"):
        axis = 0
    values = np.moveaxis(array(weights), axis, 0)
    others = tuple(range(1, values.ndim))
    return np.asarray(np.maximum(values.max(others, initial=0), -values.min(others, initial=0)))
