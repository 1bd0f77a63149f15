"""Rewrites a graph to compute in fp16 or bf16 behind its fp32 inputs and outputs.

A tensor is cast only where a reader needs the other type, so a value that passes between two fp32
nodes is never rounded. `keep_fp32` depends on that to cure an overflow, and ONNX Runtime's
converter, which casts around each exempt node, does not give it.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import onnx_ir as ir
from onnx import defs

from trtd.compiler.graph.labels import exempt_outputs, listing, record_label
from trtd.compiler.graph.normalisation import CannotRaiseOpset, infer_shapes, raise_opset
from trtd.compiler.graph.operators import HEAVY
from trtd.compiler.graph.storage import array, element_count
from trtd.compiler.graph.structure import (
    add_constant,
    bodies,
    collector_paused,
    constants,
    declare_like,
    drop_unused_constants,
    forget_types,
    name_of,
    new_node,
    operand,
    opset_of,
    walk,
)
from trtd.compiler.precision.halves import BF16, FP16, Half
from trtd.compiler.precision.masks import clamp_masks, given_masks
from trtd.compiler.precision.plan import HALF_SCALES_OPSET, Fp32Reason, HalvedPositions, Planner
from trtd.runtime.arrays import Array
from trtd.runtime.failures import Refused

_KEEP_FP32 = "trtd.keep_fp32"
_ROUNDED_AT_ONCE = 1 << 14  # Elements.
_BF16_FOR_MOST, _BF16_FOR_ALL = 16, 22


@collector_paused()
def to_half(
    model: ir.Model, keep_fp32: Sequence[str], half: Half, *, may_be_idle: bool = False
) -> list[str]:
    """Rewrite the model in place, and return notes. `may_be_idle` is for a fallback precision."""
    raise_for_own_scales(model, half)
    exempt = exempt_outputs(model.graph, keep_fp32)
    notes, name = [], half.name
    if clamped := clamp_masks(model, exempt, half):
        notes.append(
            f"{name}: constants that stand in for infinity were clamped, at {listing(clamped)}"
        )
    rewrite = _Rewrite(model, exempt, half)
    rewrite.scope(model.graph)
    notes += [
        f"{name}: some nodes stay in fp32 because {why.value.format(name)}: {listing(nodes)}"
        for why, nodes in rewrite.stayed.items()
    ]
    if not rewrite.halved and not may_be_idle:
        notes.append(f"{name} has no effect: no node is left that could compute in it")
    for node in rewrite.replaced:
        if node.graph is not None and not (
            node.outputs[0].uses() or node.outputs[0].is_graph_output()
        ):
            node.graph.remove(node, safe=True)
    drop_unused_constants(model.graph)
    forget_types(model.graph)
    model.graph.metadata_props[_KEEP_FP32] = json.dumps(sorted(set(keep_fp32)))
    return notes


def exemptions_used(converted: ir.Model) -> list[str]:
    """The `keep_fp32` that a model was converted with."""
    return list(json.loads(converted.graph.metadata_props.get(_KEEP_FP32, "[]")))


class _Rewrite:
    def __init__(self, model: ir.Model, exempt: set[ir.Value], half: Half) -> None:
        self._outermost = model.graph
        self._half = half
        self._exempt = exempt
        self._planner = Planner(model, half)
        self._constants = constants(model.graph)
        self._given_masks = given_masks(model.graph)
        self._reached: dict[ir.Graph, ir.Node] = {}  # The current node of each open scope.
        self._other_form: dict[ir.Value, ir.Value] = {}
        self._scales: dict[ir.Value, ir.Value] = {}
        self.replaced: list[ir.Node] = []  # The DQ nodes that have a twin in 16 bits.
        self.halved: set[ir.Value] = set()
        self.stayed: defaultdict[Fp32Reason, list[ir.Node]] = defaultdict(list)

    def scope(self, graph: ir.Graph) -> None:
        """Rewrite one graph or body. Its own inputs and outputs keep their types."""
        for node in list(graph):
            self._reached[graph] = node
            halved = self._plan(node)
            for index, value in enumerate(node.inputs):
                if node.op_type == "QuantizeLinear" and index == 1 and halved.inputs:
                    node.replace_input_with(index, self._scale_of(node))
                elif value and (index in halved.inputs) != (value in self.halved):
                    node.replace_input_with(index, self._converted(value))
            for body in bodies(node):
                self.scope(body)
            for value in (node.outputs[index] for index in halved.outputs):
                value.name = name_of(value) + self._half.suffix
                self.halved.add(value)
        self._reached.pop(graph, None)
        for index, value in enumerate(graph.outputs):
            if value in self.halved:
                graph.outputs[index] = self._converted(value)
                declare_like(graph.outputs[index], value)

    def _plan(self, node: ir.Node) -> HalvedPositions:
        if not self._exempt.isdisjoint(node.outputs):
            return HalvedPositions()
        if isinstance(plan := self._planner.plan(node), Fp32Reason):
            self.stayed[plan].append(node)
            return HalvedPositions()
        return plan

    def _converted(self, value: ir.Value) -> ir.Value:
        """In 16 bits if it is in fp32, and the other way round."""
        if value not in self._other_form:
            name, half = name_of(value), self._half
            if value in self.halved:
                other = self._cast(value, name.removesuffix(half.suffix), ir.DataType.FLOAT)
            elif value in self._constants:  # In the outermost graph, so that bodies share one copy.
                rounded = _rounded(self._constants[value], half)
                other = add_constant(self._outermost, name + half.suffix, rounded)
            elif (maker := value.producer()) and self._has_half_form(maker):
                inputs = [maker.inputs[0], self._scale_of(maker), *maker.inputs[2:]]
                twin = new_node(maker.op_type, inputs, name + half.suffix)
                twin.attributes.update(maker.attributes)
                maker.append(twin)
                self.replaced.append(maker)
                other = twin.outputs[0]
            else:
                source = self._clamped(value) if value in self._given_masks else value
                other = self._cast(source, name + half.suffix, half.element_type)
            self._other_form[value] = other
        return self._other_form[value]

    def _has_half_form(self, maker: ir.Node) -> bool:
        is_free = maker.op_type == "DequantizeLinear" and maker.outputs[0] not in self._exempt
        return is_free and self._planner.can_halve_scale(maker)

    def _scale_of(self, node: ir.Node) -> ir.Value:
        """That of a Q or DQ node, in 16 bits. TensorRT refuses a scale that has become zero."""
        if (scale := operand(node, 1)) not in self._scales:
            exact, half = array(self._constants[scale]), self._half
            rounded = half.round(np.copysign(np.maximum(np.abs(exact), half.smallest), exact))
            name = f"{name_of(scale)}.scale{half.suffix}"
            self._scales[scale] = add_constant(self._outermost, name, rounded)
        return self._scales[scale]

    def _clamped(self, mask: ir.Value) -> ir.Value:
        """A row that is all padding would otherwise be all -inf, and its softmax NaN."""
        name, lowest = f"{name_of(mask)}__trtd_clamped", np.float32(self._half.mask_ends[0])
        bound = add_constant(self._outermost, f"{name}.lowest", lowest)
        return self._add(new_node("Max", [mask, bound], name))

    def _cast(self, source: ir.Value, name: str, to: ir.DataType) -> ir.Value:
        return self._add(new_node("Cast", [source], name, to=to))

    def _add(self, node: ir.Node) -> ir.Value:
        """In its source's scope, where every later reader sees it."""
        scope = operand(node).graph
        graph = scope if isinstance(scope, ir.Graph) else self._outermost
        if graph in self._reached:
            graph.insert_before(self._reached[graph], node)
        else:
            graph.append(node)
        return node.outputs[0]


def _rounded(tensor: ir.TensorProtocol, half: Half) -> Array | ir.LazyTensor:
    """A large weight is rounded when it is written, so that one at a time is in memory."""
    if element_count(tensor) <= _ROUNDED_AT_ONCE:
        return half.round(array(tensor))
    shape = ir.Shape(tensor.shape.numpy())
    return ir.LazyTensor(lambda: ir.Tensor(half.round(array(tensor))), half.element_type, shape)


def require_opset(model: ir.Model, opset: int, precision: str) -> None:
    """Raise a model in normal form to the opset that a precision's types and operators need."""
    before = opset_of(model)
    try:
        raise_opset(model, opset)
    except CannotRaiseOpset as error:
        raise Refused(
            f"{precision} needs opset {opset}, and the graph cannot be raised to it from "
            f"{before}. Export it with opset {opset} or later."
        ) from error
    if before < opset:
        for node in walk(model.graph):
            if not node.doc_string:
                record_label(node)
        infer_shapes(model)


def raise_for_own_scales(model: ir.Model, half: Half) -> None:
    """If that cannot be done, the graph's own Q/DQ layers stay in fp32."""
    if half is FP16 and any(node.op_type == "DequantizeLinear" for node in walk(model.graph)):
        with suppress(Refused):
            require_opset(model, HALF_SCALES_OPSET, half.name)


def raise_for_bf16(model: ir.Model) -> None:
    """No further than its layers need, since older TensorRT knows fewer opsets."""
    heavy = {node.op_type for node in walk(model.graph)} & HEAVY
    late = any(not _has_bf16(op, _BF16_FOR_MOST) and _has_bf16(op, _BF16_FOR_ALL) for op in heavy)
    require_opset(model, _BF16_FOR_ALL if late else _BF16_FOR_MOST, BF16.name)


def _has_bf16(operator: str, opset: int) -> bool:
    constraints = (
        defs.get_schema(operator, opset).type_constraints if defs.has(operator, opset) else ()
    )
    return any(BF16.in_schemas in each.allowed_type_strs for each in constraints)
