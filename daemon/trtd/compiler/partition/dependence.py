"""Finds the nodes that no engine may hold, by following what derives from data.

A tensor is data if its values depend on the values of an input. The others follow from constants
and shapes alone, so any piece can compute them for itself, and TensorRT can size tensors by them.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum

import onnx_ir as ir

from trtd.compiler.graph.float64 import lossy_nodes
from trtd.compiler.graph.labels import is_exempt
from trtd.compiler.graph.operators import COUNTING, MEASURING, RANDOM
from trtd.compiler.graph.structure import (
    bodies,
    element_type,
    operands,
    results,
    sizing_inputs,
    walk,
)
from trtd.compiler.partition.inference import axes_of


class Reason(Enum):
    """Why a node stays on ONNX Runtime, the most telling first."""

    ASKED = "named in cpu_nodes"
    REFUSED = "refused by the backend"
    SIZED_BY_DATA = "output shape depends on data"
    NOT_NUMERIC = "works on values that are not numeric tensors"
    CALL = "a function left whole"
    NEEDS_FLOAT64 = "needs the digits of float64"
    RANDOM = "random"
    FLOAT64 = "gives float64"


# An engine's random numbers cannot be checked, and it hands on float64 as float32, which the next
# piece would refuse. Neither is a reason to cut a model that could stay whole.
_ONLY_IF_CUT_ANYWAY = frozenset({Reason.RANDOM, Reason.FLOAT64})


@dataclass(frozen=True)
class Dependence:
    barred: dict[ir.Node, Reason]
    data: frozenset[ir.Value]
    sized_by_data: frozenset[ir.Node]  # whatever other reason there is to bar them


def analyse(
    model: ir.Model, cpu_nodes: Sequence[str], unparsable: Collection[str], bounded: Collection[str]
) -> Dependence:
    """`bounded` names the inputs whose values the profile covers, which count as shapes."""
    data = {v for scope in model.graphs() for v in scope.inputs if v.name not in bounded}

    lossy = lossy_nodes(model.graph)

    def reasons(node: ir.Node) -> set[Reason]:
        applies = {
            Reason.ASKED: is_exempt(node, cpu_nodes),
            Reason.REFUSED: node.name in unparsable,
            Reason.SIZED_BY_DATA: _is_sized_by_data(node, data),
            Reason.NOT_NUMERIC: not all(map(_may_be_numeric, (*operands(node), *node.outputs))),
            Reason.CALL: node.op_identifier() in model.functions,
            Reason.NEEDS_FLOAT64: node in lossy,
            Reason.RANDOM: node.op_type in RANDOM,
        }
        return {reason for reason in applies if applies[reason] and node.op_type != "Constant"}

    found: dict[ir.Node, set[Reason]] = {}
    for outer in model.graph:
        for node in walk([outer]):
            if own := reasons(node):
                found.setdefault(outer, set()).update(own)
            # An engine would get a barred node's output as an input, and cannot size by that.
            if own or node in found or not data.isdisjoint(_sources(node)):
                data.update(results(node))

    for outer in model.graph:
        if ir.DataType.DOUBLE in map(element_type, data.intersection(outer.outputs)):
            found.setdefault(outer, set()).add(Reason.FLOAT64)

    if all(each <= _ONLY_IF_CUT_ANYWAY for each in found.values()):
        found = {}
    barred = {node: min(each, key=list(Reason).index) for node, each in found.items()}
    sized = frozenset(node for node in found if Reason.SIZED_BY_DATA in found[node])
    return Dependence(barred, frozenset(data), sized)


def _sources(node: ir.Node) -> list[ir.Value]:
    """The tensors whose values reach the node's outputs."""
    if node.op_type in MEASURING:
        return []
    return [*operands(node), *(value for body in bodies(node) for value in body.outputs)]


def _is_sized_by_data(node: ir.Node, data: set[ir.Value]) -> bool:
    if node.op_type in COUNTING or not data.isdisjoint(sizing_inputs(node)):
        return True
    if node.op_type == "If":
        return node.inputs[0] in data and not _branches_agree(node)
    # Outputs beyond those of the carried values have a row for each iteration.
    stacks_rows = node.op_type == "Loop" and len(node.outputs) > len(node.inputs[2:])
    return stacks_rows and _may_break(node, data)


def _branches_agree(node: ir.Node) -> bool:
    """Inference gives each axis that it cannot work out a name of its own, so those differ."""
    first, second = ([(v.type, axes_of(v)) for v in body.outputs] for body in bodies(node))
    return first == second and all(axes is not None for _, axes in first)


def _may_break(loop: ir.Node, data: set[ir.Value]) -> bool:
    (body,) = bodies(loop)
    unchanged = {body.inputs[1]}
    for node in body:
        if node.op_type == "Identity" and node.inputs[0] in unchanged:
            unchanged.update(node.outputs)
    return body.outputs[0] in data - unchanged


def _may_be_numeric(value: ir.Value) -> bool:
    """No engine takes or gives a sequence, a map, an optional or a string."""
    is_tensor = isinstance(value.type, ir.TensorType | None)
    return is_tensor and element_type(value) != ir.DataType.STRING
