"""Leaves the graph as it is. It runs only so that `io_precision` has a graph to change."""

import onnx_ir as ir

from trtd.compiler.passes.base import Context, precision_pass


@precision_pass
def apply(model: ir.Model, context: Context) -> None:
    pass
