"""Makes a CPU compute an fp16 or bf16 graph as a GPU would.

ONNX Runtime runs a chain of fp16 nodes in fp32 from end to end, which hides both rounding and
overflow, and it has few kernels for bf16. Here each node computes in fp32 and its result is rounded
by an explicit Cast.
"""

from collections.abc import Iterator

from onnx import GraphProto, NodeProto, TensorProto, helper

from trtd.compiler.graph.operators import RESHAPING
from trtd.compiler.graph.traversal import bodies, set_nodes
from trtd.compiler.passes.halves import half_of
from trtd.compiler.passes.interface import widen_inputs

# Their results are among their operands' values, which are rounded already.
_EXACT = RESHAPING | {"Concat", "Expand", "Gather", "MaxPool", "Relu", "Slice", "Split"}


def make_runnable(converted: GraphProto, original: GraphProto) -> None:
    """On a CPU, and on the original's inputs."""
    widen_inputs(converted, narrowed(converted, original, "input"))
    round_every_node(converted)


def narrowed(converted: GraphProto, original: GraphProto, kind: str) -> set[str]:
    """The inputs, or the outputs, that `io_precision` made fp16."""

    def of_type(graph: GraphProto, wanted: int) -> set[str]:
        return {v.name for v in getattr(graph, kind) if v.type.tensor_type.elem_type == wanted}

    return of_type(original, TensorProto.FLOAT) & of_type(converted, TensorProto.FLOAT16)


def round_every_node(graph: GraphProto) -> None:
    """Afterwards each 16-bit tensor that a node makes is fp32, and holds the rounded values."""
    _round_scope(graph, {tensor.name for tensor in graph.initializer if half_of(tensor.name)})


def _round_scope(graph: GraphProto, stored: set[str]) -> None:
    set_nodes(graph, [each for node in graph.node for each in _rounded(node, stored)])
    graph.ClearField("value_info")


def _rounded(node: NodeProto, stored: set[str]) -> Iterator[NodeProto]:
    for body in bodies(node):
        _round_scope(body, stored)
    reader = next(filter(None, node.output))
    # An embedding table is large, and only the rows that are read need to be widened.
    stays_narrow = node.op_type == "Cast" or (node.op_type == "Gather" and node.input[0] in stored)
    is_exact = node.op_type in _EXACT and half_of(node.input[0]) and not stays_narrow
    for index, name in enumerate(node.input):
        if name in stored and not stays_narrow:
            node.input[index] = f"{reader}.operand{index}"
            yield _cast(name, node.input[index], TensorProto.FLOAT)
    if _widens(node) and node.input[0] not in stored:  # Its operand is fp32 by now.
        node.op_type = "Identity"
        node.ClearField("attribute")
    after = []
    for index, name in enumerate(node.output):
        if (half := half_of(name)) and not is_exact:
            narrow = node.output[index] = f"{name}.narrow"
            if not stays_narrow:
                node.output[index] = f"{name}.unrounded"
                after.append(_cast(node.output[index], narrow, half.element_type))
            after.append(_cast(narrow, name, TensorProto.FLOAT))
    yield node
    yield from after


def _widens(node: NodeProto) -> bool:
    reads_half = node.op_type == "Cast" and half_of(node.input[0]) is not None
    return reads_half and helper.get_node_attr_value(node, "to") == TensorProto.FLOAT


def _cast(source: str, target: str, to: int) -> NodeProto:
    return helper.make_node("Cast", [source], [target], to=to)
