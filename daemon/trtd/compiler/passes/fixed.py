"""Turns the inputs that `fixed` names into constants, and folds what follows from them."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from trtd.compiler.graph.constants import bind_inputs, fold_constants
from trtd.compiler.passes.base import Context


def apply(model: ir.Model, context: Context) -> None:
    graph = model.graph
    names = [output.name for output in graph.outputs]
    bind_inputs(graph, context.settings["fixed"])
    # An exporter's recorded shapes may hold for one branch only, and folding would trust them.
    for node in graph.all_nodes():
        for output in node.outputs:
            output.shape = None if output not in graph.outputs else output.shape
    fold_constants(model, infers=False)
    RemoveUnusedNodesPass()(model)
    assert names == [output.name for output in graph.outputs]
