"""Folds constants, but computes no tensor that would be too large to keep."""

import math
from collections.abc import Callable

import onnx_ir as ir
from onnxscript import optimizer

from trtd.compiler.graph.inference import ABSENT, MOST_ELEMENTS, NodeInference, Value


def fold_constants(
    model: ir.Model, *, infers: bool, wanted: Callable[[ir.Node], bool | None] = lambda _: None
) -> None:
    """Where `wanted` gives None, the library decides. It looks at a size only after computing."""
    opset = model.opset_imports.get("", 0)

    def should_fold(node: ir.Node) -> bool | None:
        return False if _grows_too_large(node, opset) else wanted(node)

    optimizer.fold_constants(
        model, onnx_shape_inference=infers, output_size_limit=MOST_ELEMENTS, should_fold=should_fold
    )


def _grows_too_large(node: ir.Node, opset: int) -> bool:
    inputs = [_described(value) for value in node.inputs]
    outputs = NodeInference(ir.serde.serialize_node(node), opset, False).outputs(inputs)
    given, made = (sum(math.prod(v.sizes or ()) for v in side) for side in (inputs, outputs))
    return made > max(given, MOST_ELEMENTS)


def _described(value: ir.Value | None) -> Value:
    if value is None or (tensor := value.const_value) is None:
        return ABSENT
    data = tensor.numpy() if tensor.size <= MOST_ELEMENTS else None
    return Value(int(tensor.dtype), tuple(tensor.shape.numpy()), data)
