"""Constants that stand in for infinity, such as the -3.4e38 that attention adds to padding.

Their size means nothing, so they are the only values that may be clamped to fit 16 bits.
"""

import numpy as np
import onnx_ir as ir

from trtd.base.patterns import is_mask
from trtd.base.precisions import FP16_MAX, MASK_BELOW
from trtd.compiler.graph.flow import MOVING, reached
from trtd.compiler.graph.storage import array
from trtd.compiler.graph.structure import Constants, constants, element_type, name_of, walk
from trtd.compiler.precision.halves import FP16, Half, peak
from trtd.runtime.arrays import Array

_BOUND_ABOVE = 1e30
# To these operators a huge operand is a number like any other.
_ARITHMETIC = frozenset(
    {"BatchNormalization", "Conv", "ConvTranspose", "Div", "Einsum", "Gemm", "MatMul", "Pow"}
)


def find_masks(model: ir.Model) -> Constants:
    """The constants whose only values beyond fp16's range are stand-ins."""
    candidates = constants(model.graph)
    operands: set[ir.Value | None] = set()
    for node in walk(model.graph):
        if node.op_type == "ConstantOfShape" and "value" in node.attributes:
            candidates[node.outputs[0]] = node.attributes["value"].as_tensor()
        elif node.op_type in _ARITHMETIC:
            operands.update(node.inputs)
    return {
        value: tensor
        for value, tensor in _without(candidates, operands).items()
        if tensor.dtype == ir.DataType.FLOAT and _is_mask(array(tensor))
    }


def clamp_masks(model: ir.Model, exempt: set[ir.Value], half: Half) -> list[ir.Node]:
    """Bring stand-ins into range, unless an exempt node reads them. Returns their readers."""
    nodes = list(walk(model.graph))
    read = (value for node in nodes if not exempt.isdisjoint(node.outputs) for value in node.inputs)
    clamped = set()
    for value, tensor in _without(find_masks(model), {*exempt, *read}).items():
        if value and (outside := half.too_large(values := array(tensor))).any():
            ends = np.where(values < 0, *np.array(half.mask_ends, np.float32))
            _store(value, ir.Tensor(np.where(outside, ends, values)))
            clamped.add(value)
    return [node for node in nodes if not clamped.isdisjoint(node.inputs)]


def given_masks(graph: ir.Graph) -> set[ir.Value]:
    """The masks that a caller makes, with stand-ins of its own, and that the graph only adds."""
    found: set[ir.Value] = set()
    for value in graph.inputs:
        if is_mask(name_of(value)) and element_type(value) is ir.DataType.FLOAT:
            nodes = reached(value, MOVING)
            if any(node.op_type in ("Add", "Attention") for node in nodes):
                found |= {value, *(node.outputs[0] for node in nodes if node.op_type in MOVING)}
    return found


def _store(constant: ir.Value, tensor: ir.Tensor[Array]) -> None:
    if (maker := constant.producer()) is None:
        constant.const_value = tensor
    elif maker.op_type != "Identity":
        maker.attributes.add(ir.AttrTensor("value", tensor))


def _without(tensors: Constants, values: set[ir.Value | None]) -> Constants:
    """Less these, and all that Identity makes of them or them of."""
    unwanted = {id(tensors[value]) for value in values & tensors.keys()}
    return {value: tensor for value, tensor in tensors.items() if id(tensor) not in unwanted}


def _is_mask(values: Array) -> bool:
    if peak(values) <= FP16_MAX:
        return False
    large = np.unique(values[FP16.too_large(values)])
    return 0 < large.size <= 2 and bool(np.all((large <= MASK_BELOW) | (large >= _BOUND_ABOVE)))
