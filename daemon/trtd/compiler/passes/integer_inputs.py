"""Makes int64 of the float inputs that `integer_inputs` names, since a plan's sizes must be."""

import onnx_ir as ir

from trtd.compiler.graph.structure import name_of, new_node
from trtd.compiler.passes.base import Context


def apply(model: ir.Model, context: Context) -> None:
    graph = model.graph
    for value in graph.inputs:
        if value.name in context.settings["integer_inputs"] and value.dtype:
            uses = value.uses()
            cast = new_node("Cast", [value], f"{name_of(value)}__trtd_float", to=value.dtype)
            for reader, index in uses:
                reader.replace_input_with(index, cast.outputs[0])
            graph.insert_before(graph[0], cast)
            value.type = ir.TensorType(ir.DataType.INT64)
