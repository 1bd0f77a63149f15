"""Turns the inputs that `fixed` names into constants, and folds what follows from them."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from trtd.compiler.passes.base import GraphPass
from trtd.compiler.passes.folding import fold_constants


class Pass(GraphPass, ir.passes.InPlacePass):
    def call(self, model: ir.Model) -> ir.passes.PassResult:
        fixed, graph = self.settings["fixed"], model.graph
        names = [output.name for output in graph.outputs]
        for value in [each for each in graph.inputs if each.name in fixed]:
            assert value.dtype
            assert value.shape is not None
            data = np.resize(np.array(fixed[value.name], value.dtype.numpy()), value.shape.numpy())
            graph.inputs.remove(value)
            value.const_value = ir.tensor(data, name=value.name)
            graph.register_initializer(value)
        # An exporter's recorded shapes may hold for one branch only, and folding would trust them.
        for node in graph.all_nodes():
            for output in node.outputs:
                output.shape = None if output not in graph.outputs else output.shape
        fold_constants(model, infers=False)
        RemoveUnusedNodesPass()(model)
        assert names == [output.name for output in graph.outputs]
        return ir.passes.PassResult(model, modified=True)
