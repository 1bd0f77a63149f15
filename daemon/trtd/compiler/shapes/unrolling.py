"""Finds a loop over the batch that an exporter unrolled for its one example."""

from onnx import GraphProto, NodeProto

from trtd.compiler.graph.inference import UNKNOWN
from trtd.compiler.graph.operators import MEASURING
from trtd.compiler.graph.traversal import reads
from trtd.compiler.shapes.roles import FLOATS
from trtd.compiler.shapes.tracing import Trace


def items_taken(graph: GraphProto, one: Trace, other: Trace) -> int | None:
    """How many items of a batch the graph picks out by index. The traces differ in the batch."""

    def follows_batch(name: str) -> bool:
        shape, again = (trace.values.get(name, UNKNOWN).shape for trace in (one, other))
        return bool(shape and again and shape[0] != again[0])

    whole = {each.name for each in graph.input}  # What every item of the batch reaches.
    taken: dict[str, set[int]] = {}
    for node in (each for each in graph.node if each.op_type not in MEASURING):
        items = set[int]().union(*(taken.get(name, ()) for name in reads(node)))
        if (index := _fixed_index(node, one)) is not None and follows_batch(node.input[0]):
            items |= {index} if one.values[node.input[0]].dtype in FLOATS else set()
        elif not whole.isdisjoint(reads(node)):
            whole.update(node.output)
        taken |= dict.fromkeys(node.output, items)
    # An output such as `x - x[0]` picks an item, and drops none.
    outputs = (each.name for each in graph.output)
    short = [name for name in outputs if name not in whole or not follows_batch(name)]
    indices = set[int]().union(*(taken.get(name, ()) for name in short))
    return max(indices) + 1 if indices and min(indices) == 0 else None


def _fixed_index(node: NodeProto, trace: Trace) -> int | None:
    if node.op_type != "Gather" or any(each.i for each in node.attribute):
        return None
    index = trace.values.get(node.input[1], UNKNOWN)
    is_fixed = index.is_weight and not index.shape
    return int(index.data) if is_fixed and index.data is not None else None
