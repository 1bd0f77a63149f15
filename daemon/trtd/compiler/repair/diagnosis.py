"""Which nodes no plan may be able to hold, and which cures apply to the model."""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from trtd.compiler.graph.labels import label
from trtd.compiler.graph.operators import COUNTING, HEAVY
from trtd.compiler.graph.structure import inputs_behind, operands, sizing_inputs
from trtd.compiler.repair.replacement import INT32, INT64, Value, producer
from trtd.runtime.failures import ALSO_AN_INPUT
from trtd.runtime.protocol import Fault

_T = ir.DataType
_NOT_AT_THE_INTERFACE = frozenset(
    {_T.STRING, _T.INT16, _T.UINT16, _T.UINT32, _T.UINT64, _T.COMPLEX64, _T.COMPLEX128}
)
_FIXABLE_ELEMENTS = 16


def interface_faults(graph: ir.Graph) -> list[str]:
    """Each with its cure. A repair may not change the inputs or the outputs."""
    faults = []
    for kind, values in (("input", graph.inputs), ("output", graph.outputs)):
        for value in values:
            subject = f'{kind} "{value.name}"'
            if producer(value, "ZipMap"):
                faults.append(
                    f"{subject} is a list of maps, from ZipMap, which no plan can give. Export the "
                    'model with zipmap=False: in skl2onnx, options={"zipmap": False}.'
                )
            elif value.type is not None and not isinstance(value.type, ir.TensorType):
                faults.append(f"{subject} is not a tensor. Export the model with tensors for it.")
            elif value.dtype in _NOT_AT_THE_INTERFACE:
                other = "indices" if value.dtype == _T.STRING else "int32 or int64"
                faults.append(
                    f"{subject} is {value.dtype.name.lower()}, which no plan can have. "
                    f"Export the model with {other} in its place."
                )
            elif kind == "output" and value.is_graph_input():
                faults.append(ALSO_AN_INPUT.format(value.name))
    return faults


def node_faults(
    graph: ir.Graph, operators: Mapping[str, str], obstacles: Mapping[str, str]
) -> list[Fault]:
    """`operators` and `obstacles` are by the name of the node in the original."""
    faults: dict[str, Fault] = {}
    for node in graph.all_nodes():
        name = label(node)
        if name not in faults and (why := _why(node) or obstacles.get(name)):
            faults[name] = {"node": name, "operator": operators.get(name, node.op_type), "why": why}
    return list(faults.values())


def fixable_inputs(graph: ir.Graph, obstacles: Collection[str] = ()) -> list[str]:
    """The inputs to make constants, if they are all that any shape depends on."""
    if any(node.op_type in COUNTING for node in graph.all_nodes()):
        return []
    sources = {each for node in graph.all_nodes() for each in _sizing_data(node)}
    branches = (n for n in graph.all_nodes() if n.op_type == "If" and label(n) in obstacles)
    sources.update(inputs_behind(value for node in branches for value in operands(node)))
    are_small = all(
        each.shape is not None
        and each.shape.is_static()
        and sum(each.shape.numpy()) <= _FIXABLE_ELEMENTS
        for each in sources
    )
    is_enough = are_small and len(sources) < len(graph.inputs)
    return sorted(each.name or "" for each in sources) if is_enough else []


def heavy_nodes(graph: ir.Graph) -> list[str]:
    """Those that a partitioned model could give to an engine."""
    return [label(node) for node in graph if node.op_type in HEAVY and not node.domain]


def _why(node: ir.Node) -> str | None:
    if node.op_type in COUNTING:
        return "the size of its output depends on the data"
    if sources := _sizing_data(node):
        return f'the size of its output depends on the values of input "{sources[0].name}"'
    if any(value.dtype == _T.STRING for value in (*operands(node), *node.outputs)):
        return None if node.op_type == "Constant" else "it works on strings"
    return None


def _sizing_data(node: ir.Node) -> list[Value]:
    """The inputs of the model, other than integers, whose values decide the node's output shape."""
    sources = inputs_behind(sizing_inputs(node))
    return [value for value in sources if value.dtype not in (INT32, INT64, _T.BOOL)]
