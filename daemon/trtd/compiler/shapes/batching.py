"""What a graph does with its batch: whether it keeps it, or has a loop over it unrolled."""

from pathlib import Path

import onnx_ir as ir

from trtd.compiler.graph.inference import Value
from trtd.compiler.graph.inputs import model_inputs
from trtd.compiler.graph.operators import MEASURING
from trtd.compiler.graph.session import CannotRunGraph
from trtd.compiler.graph.structure import reads
from trtd.compiler.graph.tracer import Trace, Tracer, load_for_tracing
from trtd.compiler.shapes.roles import FLOATS
from trtd.runtime.batching import Shapes, are_batchable
from trtd.runtime.protocol import Recipe, profiles_of


def prove_batch(path: Path, recipe: Recipe) -> bool:
    """Whether it can be batched, for an engine whose builder did not settle that."""
    model = load_for_tracing(path, recipe["settings"]["fixed"])
    try:
        types = {i.name: ir.DataType.from_numpy(i.dtype) for i in model_inputs(model.graph)}
    except CannotRunGraph:
        return False
    tracer = Tracer(model)

    def infer(shapes: Shapes) -> list[list[int]]:
        # No input is given values, so a size that depends on them stays unknown.
        trace = tracer.trace({n: Value(types.get(n, 0), shape) for n, shape in shapes.items()})
        outputs = map(trace.of, model.graph.outputs)
        return [[-1 if size is None else size for size in each.shape or ()] for each in outputs]

    return bool(are_batchable([each["shapes"] for each in profiles_of(recipe)], infer))


def items_taken(graph: ir.Graph, one: Trace, other: Trace) -> int | None:
    """How many items of a batch the graph picks out by index. The traces differ in the batch."""

    def follows_batch(tensor: ir.Value | None) -> bool:
        shape, again = one.of(tensor).shape, other.of(tensor).shape
        return bool(shape and again and shape[0] != again[0])

    whole = set(graph.inputs)  # What every item of the batch reaches.
    taken: dict[ir.Value, set[int]] = {}
    for node in (each for each in graph if each.op_type not in MEASURING):
        read = reads(node)
        items = set[int]().union(*(taken.get(tensor, ()) for tensor in read))
        if (index := _fixed_index(node, one)) is not None and follows_batch(node.inputs[0]):
            items |= {index} if one.of(node.inputs[0]).dtype in FLOATS else set()
        elif not whole.isdisjoint(read):
            whole.update(node.outputs)
        taken |= dict.fromkeys(node.outputs, items)
    # An output such as `x - x[0]` picks an item, and drops none.
    short = [each for each in graph.outputs if each not in whole or not follows_batch(each)]
    indices = set[int]().union(*(taken.get(tensor, ()) for tensor in short))
    return max(indices) + 1 if indices and min(indices) == 0 else None


def _fixed_index(node: ir.Node, trace: Trace) -> int | None:
    if node.op_type != "Gather" or node.attributes.get_int("axis") or len(node.inputs) < 2:
        return None
    index = trace.of(node.inputs[1])
    is_fixed = index.is_weight and not index.shape
    return int(index.data) if is_fixed and index.data is not None else None
