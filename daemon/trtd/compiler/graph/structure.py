"""Walking and editing graphs, into the bodies of If, Loop and Scan too.

A clone shares its types, attributes and tensors with its original, so replace those and never
change them: set `value.type`, not `value.dtype`.
"""

import gc
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.operators import MEASURING, sizing_positions
from trtd.runtime.arrays import Array

Constants = dict[ir.Value | None, ir.TensorProtocol]  # So that an absent input may be looked up.

_SELECTING_POSITIONS = {("", "If"): 0, ("", "RotaryEmbedding"): 3}


@contextmanager
def collector_paused() -> Iterator[None]:
    """For making a graph's many objects, which the garbage collector would scan again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", 0)


def name_of(value: ir.Value | None) -> str:
    """Empty for an optional input or output that is left out."""
    return (value and value.name) or ""


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    """An input that the operator requires."""
    if (value := node.inputs[index]) is None:
        raise IndexError(f'{node.op_type} node "{node.name}" has no input {index}')
    return value


def operands(node: ir.Node) -> list[ir.Value]:
    """The inputs that are not left out."""
    return [value for value in node.inputs if value is not None]


def results(node: ir.Node) -> list[ir.Value]:
    """The outputs that are not left out."""
    return [value for value in node.outputs if value.name]


def bodies(node: ir.Node) -> list[ir.Graph]:
    attributes = node.attributes.data.values()
    return [a.value for a in attributes if a.type is ir.AttributeType.GRAPH and not a.is_ref()]


def walk(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """Every node in the order it runs: one with bodies comes after the nodes inside them."""
    for node in nodes:
        if node.attributes.data:
            for body in bodies(node):
                yield from walk(body)
        yield node


def scopes(graph: ir.Graph) -> list[ir.Graph]:
    """The graph and every body inside it."""
    return [graph, *(body for node in walk(graph) for body in bodies(node))]


def reads(node: ir.Node) -> list[ir.Value]:
    """The tensors that a node or anything inside it reads."""
    values = operands(node)
    for body in bodies(node):
        values += [value for inner in body for value in reads(inner)]
        values.extend(body.outputs)
    return values


def readers(value: ir.Value, through: Collection[str]) -> Iterator[tuple[ir.Node, int]]:
    """Each node that reads a tensor, or what these operators make of it, and as which operand."""
    copies = [value]
    while copies:
        for node, index in copies.pop().uses():
            if node.op_type in through and index == 0:
                copies.append(node.outputs[0])
            else:
                yield node, index


def downstream(graph: ir.Graph, is_source: Callable[[ir.Node], bool]) -> set[ir.Value]:
    """The tensors whose values depend on a source node."""
    reached: set[ir.Value] = set()
    for node in walk(graph):
        if is_source(node) or not reached.isdisjoint(reads(node)):
            reached.update(node.outputs)
    return reached


def inputs_behind(values: Iterable[ir.Value]) -> list[ir.Value]:
    """The inputs of the graph whose values, and not only whose shapes, these are computed from."""
    pending = list(values)
    seen: dict[ir.Value, None] = {}
    while pending:
        if (value := pending.pop()) not in seen:
            seen[value] = None
            if (source := value.producer()) and source.op_type not in MEASURING:
                pending += operands(source)
    return [value for value in seen if value.is_graph_input()]


def share_size(one: ir.Shape | None, other: ir.Shape | None, axis: int) -> bool:
    """Whether both are known to have the same size, or the same name, for this axis."""
    if one is None or other is None or axis >= min(len(one), len(other)):
        return False
    return one[axis] == other[axis] and not one.is_unknown_dim(axis)


def sizing_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs whose values, and not only whose shapes, decide the shape of an output."""
    positions = sizing_positions(node.op_type, len(node.inputs), len(node.outputs))
    return [value for at, value in enumerate(node.inputs) if value and at in positions]


def shape_sources(nodes: Iterable[ir.Node], selectors: Collection[str] = ()) -> set[ir.Value]:
    """The tensors whose values decide shapes, or the condition or indices of the `selectors`."""
    reached: set[ir.Value] = set()
    for node in reversed(list(walk(nodes))):
        reached.update(sizing_inputs(node))
        if node.op_type in selectors:
            at = _SELECTING_POSITIONS.get((node.domain, node.op_type), 1)
            reached.update(filter(None, node.inputs[at : at + 1]))
        if node.op_type not in MEASURING and not reached.isdisjoint(node.outputs):
            reached.update(operands(node))
            reached.update(output for body in bodies(node) for output in body.outputs)
    return reached


def constants(graph: ir.Graph) -> Constants:
    """Initializers and the tensors of Constant nodes, also as Identity passes them on."""
    found: Constants = {}

    def add_weights(scope: ir.Graph) -> None:
        weights = scope.initializers.values()
        found.update((each, each.const_value) for each in weights if each.const_value is not None)

    def visit(scope: ir.Graph) -> None:
        add_weights(scope)
        for node in scope:
            if node.op_type == "Constant":
                if (given := node.attributes.get("value")) and given.value is not None:
                    found[node.outputs[0]] = given.value
            elif node.op_type == "Identity":
                if node.inputs and node.inputs[0] in found:
                    found[node.outputs[0]] = found[node.inputs[0]]
            else:
                for body in bodies(node):
                    visit(body)

    visit(graph)
    return found


def element_type(value: ir.Value | None) -> ir.DataType | None:
    """None if it is not recorded. Sequences and maps have none."""
    if value is not None and isinstance(value.type, ir.TensorType):
        return value.type.dtype or None
    return None


def add_constant(
    graph: ir.Graph, name: str, content: Array | np.generic | ir.LazyTensor
) -> ir.Value:
    tensor = content if isinstance(content, ir.LazyTensor) else ir.Tensor(np.asarray(content))
    value = ir.Value(
        name=name, type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor
    )
    graph.register_initializer(value)
    return value


def new_node(
    operator: str, inputs: Iterable[ir.Value | None], output: str, **attributes: int
) -> ir.Node:
    """A node with one output and no name, and not yet in a graph."""
    given = [ir.AttrInt64(name, int(value)) for name, value in attributes.items()]
    return ir.Node("", operator, inputs, given, outputs=[ir.Value(name=output)], name="")


def new_constant(output: str, content: Array | np.generic) -> ir.Node:
    node = new_node("Constant", [], output)
    node.attributes.add(ir.AttrTensor("value", ir.Tensor(np.asarray(content))))
    return node


def drop_unused_constants(graph: ir.Graph) -> None:
    def is_unused(value: ir.Value) -> bool:
        return not (value.uses() or value.is_graph_output() or value.is_graph_input())

    for node in reversed(graph):
        if node.op_type in ("Constant", "Identity") and is_unused(node.outputs[0]):
            graph.remove(node, safe=True)
        for body in bodies(node):
            drop_unused_constants(body)
    for name, value in list(graph.initializers.items()):
        if is_unused(value):
            del graph.initializers[name]


def forget_types(graph: ir.Graph) -> None:
    """Of all that nodes make, but for the outputs of the graph and of its bodies."""
    for node in walk(graph):
        for value in node.outputs:
            if not value.is_graph_output():
                value.type = value.shape = value.doc_string = None
                value.metadata_props.clear()


def declare_like(value: ir.Value, other: ir.Value) -> None:
    """For a value that takes the place of `other` among a graph's outputs."""
    value.type, value.shape, value.doc_string = other.type, other.shape, other.doc_string
    value.metadata_props.update(other.metadata_props)
