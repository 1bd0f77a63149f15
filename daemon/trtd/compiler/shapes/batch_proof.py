"""Whether a graph can be batched, for an engine whose builder did not settle that."""

from pathlib import Path

from onnx import helper

from trtd.compiler.graph.fixing import bind_inputs
from trtd.compiler.graph.inference import UNKNOWN, Value
from trtd.compiler.graph.inputs import model_inputs
from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.session import CannotRunGraph
from trtd.compiler.shapes.tracing import Tracer
from trtd.runtime.batching import Shapes, are_batchable
from trtd.runtime.profiles import profiles_of
from trtd.runtime.protocol import Recipe


def prove_batch(path: Path, recipe: Recipe) -> bool:
    model = OnnxModel.read(path)
    bind_inputs(model.graph, recipe["settings"]["fixed"])
    model = model.in_normal_form(())
    try:
        types = {
            i.name: helper.np_dtype_to_tensor_dtype(i.dtype) for i in model_inputs(model.graph)
        }
    except CannotRunGraph:
        return False
    tracer = Tracer(model)

    def infer(shapes: Shapes) -> list[list[int]]:
        # No input is given values, so a size that depends on them stays unknown.
        trace = tracer.trace({n: Value(types.get(n, 0), shape) for n, shape in shapes.items()})
        outputs = (trace.values.get(output.name, UNKNOWN) for output in model.graph.output)
        return [[-1 if size is None else size for size in each.shape or ()] for each in outputs]

    return bool(are_batchable([each["shapes"] for each in profiles_of(recipe)], infer))
