"""Takes the names "?" and "-1" off dynamic axes, since TensorRT holds axes of one name equal."""

import onnx_ir as ir

from trtd.base.patterns import AXIS_PLACEHOLDERS
from trtd.compiler.passes.base import Context


def apply(model: ir.Model, context: Context) -> None:
    inner = (output for node in model.graph.all_nodes() for output in node.outputs)
    for value in (*model.graph.inputs, *inner):
        if value.shape is not None:
            axes = [None if str(axis) in AXIS_PLACEHOLDERS else axis for axis in value.shape]
            value.shape = ir.Shape(axes)
