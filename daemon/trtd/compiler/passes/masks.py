"""Constants that stand in for infinity, such as the -3.4e38 that attention adds to padding.

Their size means nothing, so they are the only values that may be clamped to fit 16 bits.
"""

import numpy as np
from onnx import NodeProto, TensorProto, numpy_helper

from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.traversal import constants, walk
from trtd.compiler.passes.fp16_range import FP16_MAX, MASK_BELOW, peak, too_large
from trtd.compiler.passes.halves import Half
from trtd.runtime.arrays import Array

_BOUND_ABOVE = 1e30
# To these operators a huge operand is a number like any other.
_ARITHMETIC = frozenset(
    {"BatchNormalization", "Conv", "ConvTranspose", "Div", "Einsum", "Gemm", "MatMul", "Pow"}
)


def find_masks(model: OnnxModel) -> dict[str, TensorProto]:
    """The constants whose only values beyond fp16's range are stand-ins."""
    candidates = constants(model.graph)
    operands: set[str] = set()
    for node in walk(model.graph.node):
        if node.op_type == "ConstantOfShape" and node.attribute:
            candidates[node.output[0]] = node.attribute[0].t
        elif node.op_type in _ARITHMETIC:
            operands.update(node.input)
    return {
        name: tensor
        for name, tensor in _without(candidates, operands).items()
        if tensor.data_type == TensorProto.FLOAT and _is_mask(model.array(tensor))
    }


def clamp_masks(model: OnnxModel, exempt: set[str], half: Half) -> list[NodeProto]:
    """Bring stand-ins into range, unless an exempt node reads them. Returns their readers."""
    nodes = list(walk(model.graph.node))
    spared = exempt.union(*(node.input for node in nodes if not exempt.isdisjoint(node.output)))
    masks = {
        name: tensor
        for name, tensor in _without(find_masks(model), spared).items()
        if half.too_large(model.array(tensor)).any()
    }
    for tensor in masks.values():
        values = model.array(tensor)
        ends = np.where(values < 0, *np.array(half.mask_ends, np.float32))
        clamped = np.where(half.too_large(values), ends, values)
        tensor.CopyFrom(numpy_helper.from_array(clamped, tensor.name))
    return [node for node in nodes if not masks.keys().isdisjoint(node.input)]


def _without(tensors: dict[str, TensorProto], names: set[str]) -> dict[str, TensorProto]:
    """Less those with one of these names, under every name that Identity gives them."""
    unwanted = {id(tensors[name]) for name in names & tensors.keys()}
    return {name: tensor for name, tensor in tensors.items() if id(tensor) not in unwanted}


def _is_mask(values: Array) -> bool:
    if peak(values) <= FP16_MAX:
        return False
    large = np.unique(values[too_large(values)])
    return 0 < large.size <= 2 and bool(np.all((large <= MASK_BELOW) | (large >= _BOUND_ABOVE)))
