"""Finds the nodes that no engine may hold, by following what derives from data.

A tensor is data if its values depend on the values of an input. The others follow from constants
and shapes alone, so any piece can compute them for itself, and TensorRT can size tensors by them.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum

from onnx import ModelProto, NodeProto, TensorProto, TypeProto

from trtd.compiler.graph.exemptions import is_exempt
from trtd.compiler.graph.operators import (
    COUNTING,
    MEASURING,
    RANDOM,
    sizing_inputs,
    stacks_iterations,
)
from trtd.compiler.graph.traversal import bodies, constants, element_types, scopes, walk


class Reason(Enum):
    """Why a node stays on ONNX Runtime, the most telling first."""

    ASKED = "named in cpu_nodes"
    REFUSED = "refused by the backend"
    SIZED_BY_DATA = "output shape depends on data"
    NOT_NUMERIC = "works on values that are not numeric tensors"
    CALL = "a function left whole"
    RANDOM = "random"
    FLOAT64 = "gives float64"


# An engine's random numbers cannot be checked, and it hands on float64 as float32, which the next
# piece would refuse. Neither is a reason to cut a model that could stay whole.
_ONLY_IF_CUT_ANYWAY = frozenset({Reason.RANDOM, Reason.FLOAT64})


@dataclass(frozen=True)
class Dependence:
    barred: dict[int, Reason]  # by position in the graph
    data: frozenset[str]
    sized_by_data: frozenset[int]  # whatever other reason there is to bar them


def analyse(
    model: ModelProto, cpu_nodes: Sequence[str], unparsable: Collection[str], bounded: Iterable[str]
) -> Dependence:
    """`bounded` names the inputs whose values the profile covers, which count as shapes."""
    graph = model.graph
    data = {value.name for scope in scopes(graph) for value in scope.input} - set(bounded)
    exotic = _not_numeric(model)
    calls = {(function.domain, function.name) for function in model.functions}

    def reasons(node: NodeProto) -> set[Reason]:
        applies = {
            Reason.ASKED: is_exempt(node, cpu_nodes),
            Reason.REFUSED: node.name in unparsable,
            Reason.SIZED_BY_DATA: _is_sized_by_data(node, data),
            Reason.NOT_NUMERIC: not exotic.isdisjoint((*node.input, *node.output)),
            Reason.CALL: (node.domain, node.op_type) in calls,
            Reason.RANDOM: node.op_type in RANDOM,
        }
        return {reason for reason in applies if applies[reason] and node.op_type != "Constant"}

    found: dict[int, set[Reason]] = {}
    for at, outer in enumerate(graph.node):
        for node in walk([outer]):
            if own := reasons(node):
                found.setdefault(at, set()).update(own)
            # An engine would get a barred node's output as an input, and cannot size by that.
            if own or (node is outer and at in found) or not data.isdisjoint(_sources(node)):
                data.update(filter(None, node.output))

    types = element_types(graph)
    for at, outer in enumerate(graph.node):
        if any(types.get(name) == TensorProto.DOUBLE for name in data.intersection(outer.output)):
            found.setdefault(at, set()).add(Reason.FLOAT64)

    if all(each <= _ONLY_IF_CUT_ANYWAY for each in found.values()):
        found = {}
    barred = {at: min(each, key=list(Reason).index) for at, each in found.items()}
    sized = frozenset(at for at in found if Reason.SIZED_BY_DATA in found[at])
    return Dependence(barred, frozenset(data), sized)


def shape_tensors(nodes: Iterable[NodeProto]) -> set[str]:
    """The tensors whose values these nodes turn into shapes."""
    found: set[str] = set()
    for node in reversed(list(walk(nodes))):
        found.update(sizing_inputs(node))
        if not found.isdisjoint(node.output):
            found.update(_sources(node))
    return found


def _sources(node: NodeProto) -> list[str]:
    """The tensors whose values reach the node's outputs."""
    if node.op_type in MEASURING:
        return []
    results = [value.name for body in bodies(node) for value in body.output]
    return [*filter(None, node.input), *results]


def _is_sized_by_data(node: NodeProto, data: set[str]) -> bool:
    if node.op_type in COUNTING or not data.isdisjoint(sizing_inputs(node)):
        return True
    if node.op_type == "If":
        return node.input[0] in data and not _branches_agree(node)
    return node.op_type == "Loop" and stacks_iterations(node) and _may_break(node, data)


def _branches_agree(node: NodeProto) -> bool:
    """Inference gives each axis that it cannot work out a name of its own, so those differ."""
    first, second = ([value.type for value in body.output] for body in bodies(node))
    return first == second and all(each.tensor_type.HasField("shape") for each in first)


def _may_break(loop: NodeProto, data: set[str]) -> bool:
    (body,) = bodies(loop)
    unchanged = {body.input[1].name}
    for node in body.node:
        if node.op_type == "Identity" and node.input[0] in unchanged:
            unchanged.update(node.output)
    return body.output[0].name in data - unchanged


def _not_numeric(model: ModelProto) -> set[str]:
    """Sequences, maps, optionals and strings, which no engine takes or gives."""
    graph = model.graph
    values = (
        v for scope in scopes(graph) for v in (*scope.input, *scope.value_info, *scope.output)
    )
    texts = {
        name for name, each in constants(graph).items() if each.data_type == TensorProto.STRING
    }
    return texts | {value.name for value in values if not _may_be_numeric(value.type)}


def _may_be_numeric(declared: TypeProto) -> bool:
    is_tensor = declared.WhichOneof("value") in (None, "tensor_type")
    return is_tensor and declared.tensor_type.elem_type != TensorProto.STRING
