"""Graphs in which a CPU loses precision as a GPU would.

ONNX Runtime runs a chain of fp16 nodes in fp32 from end to end, which hides both rounding and
overflow, and it has few kernels for bf16. Here each node computes in fp32 and its result is rounded
by an explicit Cast.

In a `Switchable` graph an input turns each part's loss off. One session then serves a whole search,
where converting again would cost seconds for each trial.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.labels import aliases, exempt_outputs
from trtd.compiler.graph.operators import RESHAPING
from trtd.compiler.graph.storage import array
from trtd.compiler.graph.structure import (
    constants,
    drop_unused_constants,
    element_type,
    forget_types,
    name_of,
    new_node,
    operand,
    results,
    walk,
)
from trtd.compiler.precision.halves import Half, half_of
from trtd.compiler.precision.layers import Layer
from trtd.compiler.precision.masks import clamp_masks
from trtd.compiler.precision.plan import HalvedPositions, Planner
from trtd.compiler.precision.quantisation import Made, Quantisation
from trtd.compiler.precision.residuals import Residual
from trtd.compiler.samples.dataset import Case
from trtd.compiler.verify.stages import in_even_stages
from trtd.runtime.arrays import Array

_FP32, _FP16 = ir.DataType.FLOAT, ir.DataType.FLOAT16
# Their results are among their operands' values, which are rounded already.
_EXACT = RESHAPING | {"Concat", "Expand", "Gather", "MaxPool", "Relu", "Slice", "Split"}


def make_runnable(converted: ir.Graph, original: ir.Graph) -> None:
    """On a CPU, and on the original's inputs: it takes in fp32 those that are fp16."""
    names = narrowed(converted.inputs, original.inputs)
    for value in (each for each in converted.inputs if each.name in names):
        uses, cast = value.uses(), _cast(value, f"{value.name}__trtd_narrow", _FP16)
        for reader, index in uses:
            reader.replace_input_with(index, cast.outputs[0])
        value.type = ir.TensorType(_FP32)
        if uses:
            converted.insert_before(converted[0], cast)
    round_every_node(converted)


def narrowed(converted: Iterable[ir.Value], original: Iterable[ir.Value]) -> set[str]:
    """The inputs, or the outputs, that `io_precision` made fp16."""
    wide = {each.name for each in original if element_type(each) == _FP32}
    return {name_of(x) for x in converted if x.name in wide and element_type(x) == _FP16}


def round_every_node(graph: ir.Graph) -> None:
    """Afterwards each 16-bit tensor that a node makes is fp32, and holds the rounded values."""
    stored = {value for name, value in graph.initializers.items() if half_of(name)}
    for node in list(walk(graph)):
        _round(node, stored)
    forget_types(graph)


def _round(node: ir.Node, stored: Collection[ir.Value | None]) -> None:
    first, is_cast = next(iter(node.inputs), None), node.op_type == "Cast"
    reads_half = bool(half_of(name_of(first)))
    # An embedding table is large, and only the rows that are read need to be widened.
    stays_narrow = is_cast or (node.op_type == "Gather" and first in stored)
    is_exact = node.op_type in _EXACT and reads_half and not stays_narrow
    for index, value in enumerate(node.inputs):
        if value in stored and not stays_narrow:
            node.prepend(cast := _cast(value, f"{results(node)[0].name}.operand{index}", _FP32))
            node.replace_input_with(index, cast.outputs[0])
    if is_cast and reads_half and first not in stored and node.attributes.get_int("to") == _FP32:
        node.op_type = "Identity"  # Its operand is fp32 by now.
        node.attributes.clear()
    for value in reversed(node.outputs):
        if (half := half_of(name := name_of(value))) and not is_exact:
            if stays_narrow:
                _follow(node, value, ".narrow", [_cast(value, name, _FP32)])
            else:
                _follow(node, value, ".unrounded", _rounding(value, name, half))


def without_steps(model: ir.Model) -> ir.Model | None:
    """A clone whose activations pass by their Q/DQ nodes, if it has such nodes."""

    def pairs(graph: ir.Graph) -> list[tuple[ir.Node, ir.Node]]:
        restoring = (node for node in walk(graph) if node.op_type == "DequantizeLinear")
        found, stored = ((operand(node).producer(), node) for node in restoring), constants(graph)
        return [
            (first, second)
            for first, second in found
            if first and first.op_type == "QuantizeLinear" and first.inputs[0] not in stored
        ]

    if not pairs(model.graph):
        return None
    for first, second in pairs((model := model.clone()).graph):
        second.op_type, second.domain = "Identity", ""
        second.attributes.clear()
        second.resize_inputs(1)
        second.replace_input_with(0, first.inputs[0])
    return model


@dataclass
class Part:
    name: str
    weights: dict[str, int] = field(default_factory=dict)  # The size of each.
    feeds: dict[ir.Value, tuple[Array, Array]] = field(default_factory=dict)  # Kept, and not.

    def __post_init__(self) -> None:
        self._is_kept = self.feed(f"{self.name}.trtd_kept", np.array(True), np.array(False))

    def feed(self, name: str, exact: Array, rounded: Array) -> ir.Value:
        """A new input of the graph."""
        dtype = ir.DataType.from_numpy(exact.dtype)
        value = ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(exact.shape))
        self.feeds[value] = exact, rounded
        return value

    def either(self, exact: ir.Value, rounded: ir.Value, name: str) -> ir.Node:
        return new_node("Where", [self._is_kept, exact, rounded], name)


class Switchable:
    def __init__(self, model: ir.Model, parts: Sequence[Part]) -> None:
        """Mutates the model."""
        self.parts = parts
        model.graph.inputs.extend(value for part in parts for value in part.feeds)
        drop_unused_constants(model.graph)
        feeds = {value: exact for part in parts for value, (exact, _) in part.feeds.items()}
        self._session = in_even_stages(model, feeds, sum(each.nbytes for each in feeds.values()))

    def run(self, case: Case, kept: Collection[int]) -> dict[str, Array]:
        feeds = {
            name_of(value): exact if index in kept else rounded
            for index, part in enumerate(self.parts)
            for value, (exact, rounded) in part.feeds.items()
        }
        return self._session.run(case | feeds)


def with_layer_switches(original: ir.Model, quantisation: Quantisation) -> Switchable:
    """The fallback precision's own rounding is left out, as it is far smaller."""
    model, quantiser = original.clone(), quantisation.quantiser
    nodes = {name_of(node.outputs[0]): node for node in model.graph if node.outputs}
    parts = {layer: Part(layer.name, {layer.weight: layer.size}) for layer in quantisation.layers}
    sums = {each.output: each for each in quantisation.residuals}
    layers, made = {layer.output: layer for layer in parts}, Made()

    def switch(node: ir.Node, read: Layer | Residual, part: Part) -> None:
        before = node.inputs
        position = quantiser.activation(node, read, None, made)
        exact, name = before[position], f"{read.output}.trtd_in"
        assert exact is not None
        node.prepend(either := part.either(exact, operand(node, position), name))
        node.replace_input_with(position, either.outputs[0])

    for output, node in nodes.items():
        if residual := sums.get(output):
            switch(node, residual, parts[residual.layer])
        if not (layer := layers.get(output)):
            continue
        part = parts[layer]
        both = quantiser.exact(layer), quantiser.dequantised(layer, quantisation.fallback)
        node.replace_input_with(1, part.feed(f"{layer.output}.trtd_weight", *both))
        if not quantisation.weights_only:
            switch(node, layer, part)
    return Switchable(model, list(parts.values()))


def with_node_switches(original: ir.Model, keep_fp32: Sequence[str], half: Half) -> Switchable:
    model = original.clone()
    exempt = exempt_outputs(model.graph, keep_fp32)
    clamp_masks(model, exempt, half)
    planner, weights = Planner(model, half), constants(model.graph)
    operators = {node.op_type for node in walk(model.graph)}
    plans = {n: planner.plan(n) for n in walk(model.graph) if exempt.isdisjoint(n.outputs)}
    parts: dict[str, Part] = {}
    forms: dict[ir.Value, tuple[Array, Array]] = {}  # Parts share those of one constant.

    def switch(part: Part, source: ir.Value, name: str) -> list[ir.Node]:
        casts = _rounding(source, f"{name}.trtd_rounded", half)
        return [*casts, part.either(source, casts[-1].outputs[0], name)]

    for node, plan in plans.items():
        if not isinstance(plan, HalvedPositions) or not plan.outputs:
            continue
        # As a pattern, a name that is also an operator would keep every node of that kind.
        name = next((each for each in aliases(node) if each not in operators), aliases(node)[0])
        part = parts.setdefault(name, Part(name))
        for index in plan.inputs:
            source = operand(node, index)
            name = f"{node.outputs[plan.outputs[0]].name}.trtd_operand{index}"
            if source in weights:
                if source not in forms:
                    exact = array(weights[source])
                    forms[source] = exact, np.asarray(half.round(exact), np.float32)
                node.replace_input_with(index, part.feed(name, *forms[source]))
                if weights[source].size > 1:
                    part.weights[name_of(source)] = weights[source].size
            else:
                node.prepend(added := switch(part, source, name))
                node.replace_input_with(index, added[-1].outputs[0])
        for value in (node.outputs[index] for index in plan.outputs):
            _follow(node, value, ".trtd_exact", switch(part, value, name_of(value)))
    return Switchable(model, list(parts.values()))


def _follow(node: ir.Node, value: ir.Value, suffix: str, added: list[ir.Node]) -> None:
    """Put nodes after one, so that the last stands for an output of it, whose name it has."""
    (result,) = added[-1].outputs
    for reader, index in value.uses():
        if reader not in added:
            reader.replace_input_with(index, result)
    value.name = name_of(value) + suffix
    node.append(added)
    if value.is_graph_output() and isinstance(graph := value.graph, ir.Graph):
        result.type, result.shape = value.type, value.shape
        graph.outputs[:] = [result if each is value else each for each in graph.outputs]


def _rounding(source: ir.Value, name: str, half: Half) -> list[ir.Node]:
    narrow = _cast(source, f"{name}.narrow", half.element_type)
    return [narrow, _cast(narrow.outputs[0], name, _FP32)]


def _cast(source: ir.Value | None, name: str, to: ir.DataType) -> ir.Node:
    return new_node("Cast", [source], name, to=to)
