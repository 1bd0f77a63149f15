"""Loads a model in the form that cutting assumes.

Beyond the normal form, every node has a name of its own and leads to an output. What exporters
leave behind is folded, where it hides a shape or trips TensorRT-RTX.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from trtd.compiler.graph.normalisation import load_model
from trtd.compiler.graph.operators import RANDOM
from trtd.compiler.graph.session import CannotRunGraph, Session
from trtd.compiler.graph.storage import array
from trtd.compiler.graph.structure import (
    bodies,
    name_of,
    operands,
    opset_of,
    results,
    sizing_inputs,
    walk,
)
from trtd.compiler.partition.subgraphs import extract_upstream, needed_by, upstream
from trtd.runtime.failures import Refused

_FIRST_WITH_INTEGER_CONSTANTS = 9


def load_simplified(path: Path, cpu_nodes: Sequence[str]) -> ir.Model:
    model = load_model(path, cpu_nodes)
    _check_whole(model.graph)
    _name_nodes(model.graph)
    _fold_added_zeros(model.graph)
    _fold_constant_sizes(model)
    unused = set(model.graph) - upstream(model.graph.outputs)
    for node in walk(unused):
        node.resize_inputs(0)
    model.graph.remove(unused)
    return model


def _check_whole(graph: ir.Graph) -> None:
    if not graph.outputs:
        raise Refused("the model has no outputs. Export or copy it again.")
    for value in (*graph.outputs, *(value for node in walk(graph) for value in operands(node))):
        if value.producer() is None and not (value.is_graph_input() or value.is_initializer()):
            raise Refused(f'nothing in the graph makes tensor "{value.name}". Export it again.')


def _name_nodes(graph: ir.Graph) -> None:
    """The parser blames nodes by name. A number would change with edits to other pieces."""
    uses = Counter(node.name for node in walk(graph))
    for node in walk(graph):
        if not node.name or uses[node.name] > 1:
            node.name = f"{node.name or node.op_type}:{name_of(next(iter(results(node)), None))}"


def _fold_added_zeros(graph: ir.Graph) -> None:
    """`Add(x, zeros(shape))` is `x` broadcast to that shape, or just `x` if it is its own."""
    nodes = [node for node in graph if not node.domain and node.inputs]
    zeros: dict[ir.Value | None, ir.Value | None] = {
        node.outputs[0]: node.inputs[0] for node in nodes if _makes_zeros(node)
    }
    measured: dict[ir.Value | None, ir.Value | None] = {
        n.outputs[0]: n.inputs[0] for n in nodes if n.op_type == "Shape" and not n.attributes
    }
    for node in nodes:
        if node.op_type != "Add" or zeros.keys().isdisjoint(node.inputs):
            continue
        kept, zero = node.inputs if node.inputs[1] in zeros else reversed(node.inputs)
        if measured.get(zeros[zero]) is kept:
            _become(node, "Identity", kept)
        else:
            _become(node, "Expand", kept, zeros[zero])


def _makes_zeros(node: ir.Node) -> bool:
    return node.op_type == "ConstantOfShape" and not any(
        array(each.as_tensor()).any() for each in node.attributes.values()
    )


def _fold_constant_sizes(model: ir.Model) -> None:
    """Work out pads and the like: inference reads them only from a literal constant."""
    fixed = set(model.graph.initializers.values())
    for node in model.graph:
        is_pure = not (node.domain or bodies(node) or node.op_type in RANDOM)
        if is_pure and fixed.issuperset(needed_by([node])):
            fixed.update(node.outputs)
    sizing = fixed & {value for node in model.graph for value in sizing_inputs(node)}
    makers = {
        node.outputs[0]: node
        for node in model.graph
        if len(node.outputs) == 1 and node.outputs[0] in sizing and node.op_type != "Constant"
    }
    if not makers or opset_of(model) < _FIRST_WITH_INTEGER_CONSTANTS:
        return
    try:
        found = Session(extract_upstream(model, [], list(makers))).run({})
    except CannotRunGraph:  # The pieces are as right without it, though less is proved of them.
        return
    for value, node in makers.items():
        _become(node, "Constant")
        node.attributes.add(ir.AttrTensor("value", ir.Tensor(found[name_of(value)])))


def _become(node: ir.Node, operator: str, *inputs: ir.Value | None) -> None:
    node.op_type = operator
    node.attributes.clear()
    node.resize_inputs(len(inputs))
    for position, value in enumerate(inputs):
        node.replace_input_with(position, value)
