"""Finds the tensors that skip a quantised layer and are added to its result.

TensorRT fuses that sum into the layer, and keeps the tensor in eight bits only if it comes through
Q/DQ nodes too. Otherwise it writes the tensor twice, once in each type.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from trtd.compiler.graph.structure import name_of, operands
from trtd.compiler.precision.layers import Layer

# These work on each value of a layer's result alone, so they run in the layer's kernel.
_POINTWISE = frozenset(
    {"Add", "BatchNormalization", "Clip", "HardSigmoid", "HardSwish", "Identity", "LeakyRelu"}
    | {"Mul", "Relu", "Sigmoid"}
)


class Residual(NamedTuple):
    output: str  # Of the Add.
    position: int  # Among its inputs.
    source: str
    layer: Layer  # It is quantised if this is: the tensor's first reader, or else its maker.


def find_residuals(graph: ir.Graph, layers: Sequence[Layer]) -> list[Residual]:
    """Those that a layer reads in eight bits anyway, and the results of shortcuts' convolutions.

    The stream of a transformer that normalises before its layers is neither, and has outliers.
    """
    by_output = {layer.output: layer for layer in layers}
    readers = {layer.source: layer for layer in reversed(layers)}
    varying, found = set(graph.inputs), []
    made_by: dict[ir.Value, Layer] = {}
    depth: Counter[ir.Value] = Counter()  # How many of the layers precede a tensor.
    for node in graph:
        if not (given := [value for value in operands(node) if value in varying]):
            continue
        varying.update(node.outputs)
        result, makers = node.outputs[0], [made_by.get(value) for value in given]
        depth[result] = max(depth[value] for value in given)
        if layer := by_output.get(name_of(result)):
            made_by[result] = layer
            depth[result] += 1
        elif node.op_type in _POINTWISE and makers[0] and len(set(makers)) == 1:
            made_by[result] = makers[0]
        elif node.op_type == "Add" and len(given) == 2:
            skipping, main = sorted(given, key=depth.__getitem__)
            is_shortcut = all(each and each.operator == "Conv" for each in makers)
            layer = readers.get(name_of(skipping)) or (made_by[skipping] if is_shortcut else None)
            if layer and main in made_by:
                position = given.index(skipping)
                found.append(Residual(name_of(result), position, name_of(skipping), layer))
    return found
