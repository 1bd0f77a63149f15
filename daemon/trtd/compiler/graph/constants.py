"""Makes constants of inputs and of what follows from them, but none that is too large.

A few bytes of ConstantOfShape, Expand, Tile or Range can ask for any amount of memory.
"""

import math
from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from trtd.base.modes import UNREAD
from trtd.compiler.graph.inference import (
    ABSENT,
    MOST_ELEMENTS,
    UNKNOWN,
    NodeInference,
    Value,
    declared,
    literal,
)
from trtd.compiler.graph.labels import label
from trtd.compiler.graph.operators import MEASURING
from trtd.compiler.graph.storage import MOST_CONSTANT_BYTES, array
from trtd.compiler.graph.structure import (
    bodies,
    constants,
    name_of,
    operands,
    opset_of,
    results,
    shape_sources,
    walk,
)
from trtd.runtime.failures import Refused

_ALWAYS_ALLOWED = 4096 * 4096  # Elements: a causal mask for as many tokens.
_MOST_GROWTH = 64


class ConstantTooLarge(Refused):
    pass


@dataclass(frozen=True)
class Allowance:
    """How large a tensor a run may make from a shape. It is too large if it is past both."""

    elements: int
    byte_size: int

    @classmethod
    def of(cls, weights: Collection[ir.TensorProtocol], input_bytes: int) -> "Allowance":
        elements = max(_ALWAYS_ALLOWED, sum(each.size for each in weights))
        given = input_bytes + sum(each.nbytes for each in weights)
        return cls(elements, 4 * _ALWAYS_ALLOWED + _MOST_GROWTH * given)

    def check(self, node: ir.Node, made: Value) -> None:
        if made.byte_size > self.byte_size and math.prod(made.sizes or ()) > self.elements:
            raise ConstantTooLarge(
                f'{node.op_type} node "{label(node)}" makes {made.byte_size >> 20:,} MiB, and trtd '
                f"runs no graph of this size that makes over {self.byte_size >> 20:,} MiB. "
                "Export the model with a smaller tensor there, or with that one as a weight. "
                "If it grows with the inputs, give it a smaller profile."
            )


def bind_inputs(graph: ir.Graph, fixed: Mapping[str, object]) -> None:
    """Give inputs the constant values that `fixed` names."""
    if unread := {each for each in graph.inputs if fixed.get(name_of(each)) in (UNREAD, [])}:
        _remove_unread(graph, unread)
    for value in [each for each in graph.inputs if each.name in fixed]:
        assert value.dtype
        sizes = [size if isinstance(size, int) else 0 for size in value.shape or ()]
        content = np.resize(np.array(fixed[name_of(value)], value.dtype.numpy()), sizes)
        graph.inputs.remove(value)
        value.const_value = ir.Tensor(content, name=value.name)
        graph.register_initializer(value)


def _remove_unread(graph: ir.Graph, unread: set[ir.Value]) -> None:
    """A branch that reads one of these is never taken, so all that it needs is its types."""
    for node in list(walk(graph)):
        for name, attribute in list(node.attributes.items()) if node.op_type == "If" else ():
            body = attribute.as_graph()
            inner = list(walk(body))
            if not all(unread.isdisjoint(each.inputs) for each in inner):
                for each in inner:
                    each.resize_inputs(0)
                node.attributes[name] = ir.AttrGraph(name, _empty_like(body))
    for value in unread:
        graph.inputs.remove(value)


def _empty_like(body: ir.Graph) -> ir.Graph:
    nodes = []
    for index, output in enumerate(body.outputs):
        assert output.dtype
        empty = ir.Tensor(np.zeros([0] * len(output.shape or [0]), output.dtype.numpy()))
        value = ir.Value(name=f"{output.name}/never_{index}", type=output.type)
        nodes.append(ir.node("Constant", [], {"value": empty}, outputs=[value]))
    return ir.Graph([], [node.outputs[0] for node in nodes], nodes=nodes, name=body.name)


def fold_constants(
    model: ir.Model, *, infers: bool, wanted: Callable[[ir.Node], bool | None] = lambda _: None
) -> None:
    """Where `wanted` gives None, the library decides. It looks at a size only after computing."""
    from onnxscript import optimizer  # Slow to import, and few models need it.

    def should_fold(node: ir.Node) -> bool | None:
        return False if _grows_too_large(node, opset_of(model)) else wanted(node)

    optimizer.fold_constants(
        model, onnx_shape_inference=infers, output_size_limit=MOST_ELEMENTS, should_fold=should_fold
    )


def _grows_too_large(node: ir.Node, opset: int) -> bool:
    tensors = (value.const_value if value else None for value in node.inputs)
    inputs = [ABSENT if tensor is None else _described(tensor, True) for tensor in tensors]
    outputs = NodeInference(node, opset, needs_values=False).outputs(inputs)
    given, made = (sum(math.prod(v.sizes or ()) for v in side) for side in (inputs, outputs))
    return made > max(given, MOST_ELEMENTS)


def _described(tensor: ir.TensorProtocol, is_followed: bool) -> Value:
    data = array(tensor) if is_followed and tensor.size <= MOST_ELEMENTS else None
    return Value(int(tensor.dtype), tuple(tensor.shape.numpy()), data)


def check_constant_sizes(model: ir.Model) -> None:
    """Without making them, and whatever the values of the inputs are."""
    weights, every = constants(model.graph), list(walk(model.graph))
    literals = {node.outputs[0]: found for node in every if (found := literal(node))}
    # A static shape is a constant too.
    measured = (value for node in every if node.op_type in MEASURING for value in operands(node))
    static = {value: found for value in measured if (found := declared(value)).sizes is not None}
    nodes = _computed_from({None, *weights, *literals}, static, every)
    needed = shape_sources(nodes)
    values: dict[ir.Value | None, Value] = {None: ABSENT}
    values.update([*static.items(), *literals.items()])
    for read in weights.keys() & {value for node in nodes for value in node.inputs}:
        values[read] = _described(weights[read], read in needed)
    allowance = Allowance.of(
        weights.values(), sum(declared(x).byte_size for x in model.graph.inputs)
    )
    allowance = replace(allowance, byte_size=min(allowance.byte_size, MOST_CONSTANT_BYTES))
    for node in nodes:
        infer = NodeInference(node, opset_of(model), not needed.isdisjoint(node.outputs))
        outputs = infer.outputs([values.get(value, UNKNOWN) for value in node.inputs])
        for output, value in zip(node.outputs, outputs, strict=False):
            allowance.check(node, value)
            values[output] = value


def _computed_from(
    known: set[ir.Value | None], static: Container[ir.Value | None], nodes: list[ir.Node]
) -> list[ir.Node]:
    found = []
    for node in nodes:
        measures = node.op_type in MEASURING
        is_known = all(value in known or (measures and value in static) for value in node.inputs)
        if is_known and not known.issuperset(results(node)) and not bodies(node):
            known.update(node.outputs)
            found.append(node)
    return found
