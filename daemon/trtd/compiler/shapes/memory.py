"""What the activations of one run need, worked out from a trace."""

import math

import onnx_ir as ir

from trtd.compiler.graph.operators import BROADCASTING, RESHAPING
from trtd.compiler.graph.structure import downstream, reads, results, walk
from trtd.compiler.graph.tracer import Trace

# A builder fuses these with the layer before, or works in place.
_IN_PLACE = (BROADCASTING | RESHAPING) - {"Transpose"} | frozenset(
    {"BatchNormalization", "Cast", "Clip", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu"}
    | {"PRelu", "Relu", "Sigmoid", "Sqrt", "Tanh"}
)


class Activations:
    def __init__(self, graph: ir.Graph) -> None:
        self._inputs, self._outputs = set(graph.inputs), set(graph.outputs)
        moving = downstream(graph, lambda node: not self._inputs.isdisjoint(node.inputs))
        self._nodes = [node for node in walk(graph) if not moving.isdisjoint(node.outputs)]
        self._reads = {node: moving.intersection(reads(node)) for node in self._nodes}
        self._last = {value: node for node in self._nodes for value in self._reads[node]}

    def peak(self, trace: Trace) -> int:
        """The most that is alive at once, with the inputs and the outputs."""
        peak = alive = sum(trace.of(value).byte_size for value in self._inputs)
        for node in self._nodes:
            made = sum(trace.of(value).byte_size for value in results(node))
            ended = (each for each in self._reads[node] if self._last[each] is node)
            freed = sum(trace.of(each).byte_size for each in ended if each not in self._outputs)
            reused = min(made, freed) if node.op_type in _IN_PLACE else 0
            peak = max(peak, alive + made - reused + scratch(node, trace))
            alive += made - freed
        return peak

    def are_known(self, trace: Trace) -> bool:
        made = (trace.values.get(value) for node in self._nodes for value in results(node))
        return all(each is None or each.sizes is not None for each in made)


def scratch(node: ir.Node, trace: Trace) -> int:
    """Of the largest tensor inside a node: an attention's scores, or a recurrent layer's gates."""
    made = trace.of(node.outputs[0])
    if not made.byte_size or not (sizes := made.sizes):
        return 0
    if node.op_type in ("GRU", "LSTM"):
        return 4 * made.byte_size
    if node.op_type == "GroupQueryAttention":
        keys = (trace.of(node.inputs[3]).sizes or (0,) * 4)[2] + sizes[1]
        return made.byte_size // sizes[2] * node.attributes.get_int("num_heads", 1) * keys
    if node.op_type == "Attention" and (keys_shape := trace.of(node.inputs[1]).sizes):
        heads = node.attributes.get_int("q_num_heads", 1) if len(sizes) == 3 else 1
        return 4 * math.prod(sizes[:-1]) * heads * keys_shape[-2]
    return 0
