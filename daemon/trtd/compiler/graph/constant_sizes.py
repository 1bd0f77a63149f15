"""How large a tensor made from constants will be, found without making it.

A few bytes of ConstantOfShape, Expand, Tile or Range can ask for any amount of memory.
"""

import math
from collections.abc import Container

from onnx import GraphProto, NodeProto

from trtd.compiler.graph.exemptions import label
from trtd.compiler.graph.inference import (
    ABSENT,
    MOST_ELEMENTS,
    NodeInference,
    Value,
    literal,
    value_of,
)
from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.operators import MEASURING
from trtd.compiler.graph.sizing import shape_sources
from trtd.compiler.graph.traversal import bodies, constants, scopes, walk
from trtd.runtime.failures import Refused

_MOST_BYTES = 512 << 20


class ConstantTooLarge(Refused):
    pass


def check_constant_sizes(model: OnnxModel) -> None:
    """A tensor with no more elements than the weights is never too large."""
    weights = constants(model.graph)
    literals = {n.output[0]: v for n in walk(model.graph.node) if (v := literal(n))}
    static = _static_tensors(model.graph)
    nodes = _computed_from({"", *weights, *literals}, static, model.graph)
    needed = shape_sources(GraphProto(node=nodes))
    values = {"": ABSENT} | static | literals
    for name in weights.keys() & {name for node in nodes for name in node.input}:
        tensor = weights[name]
        is_followed = name in needed and math.prod(tensor.dims) <= MOST_ELEMENTS
        data = model.array(tensor) if is_followed else None
        values[name] = Value(tensor.data_type, tuple(tensor.dims), data)
    stored = sum(math.prod(tensor.dims) for tensor in weights.values())
    for node in nodes:
        infer = NodeInference(node, model.opset, needs_values=not needed.isdisjoint(node.output))
        outputs = infer.outputs([values.get(name, Value()) for name in node.input])
        for name, value in zip(node.output, outputs, strict=False):
            if value.byte_size > _MOST_BYTES and math.prod(value.sizes or ()) > stored:
                raise ConstantTooLarge(
                    f'{node.op_type} node "{label(node)}" makes {value.byte_size >> 20:,} MiB from '
                    f"constants, and trtd runs no graph that makes over {_MOST_BYTES >> 20} MiB. "
                    "Export the model with a smaller tensor there, or with that one as a weight."
                )
            if name:
                values[name] = value


def _static_tensors(graph: GraphProto) -> dict[str, Value]:
    """Of those that are measured, since a static shape is a constant too."""
    measured = {name for n in walk(graph.node) if n.op_type in MEASURING for name in n.input}
    declared = (each for scope in scopes(graph) for each in (*scope.input, *scope.value_info))
    values = {each.name: value_of(each.type) for each in declared if each.name in measured}
    return {name: value for name, value in values.items() if value.sizes is not None}


def _computed_from(names: set[str], static: Container[str], graph: GraphProto) -> list[NodeProto]:
    nodes = []
    for node in walk(graph.node):
        is_known = all(
            name in names or (node.op_type in MEASURING and name in static) for name in node.input
        )
        if is_known and not names.issuperset(node.output) and not bodies(node):
            names.update(node.output)
            nodes.append(node)
    return nodes
