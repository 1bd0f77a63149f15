"""Decides which nodes compute in fp16 or bf16."""

import functools
from dataclasses import dataclass
from enum import Enum

import onnx_ir as ir
from onnx import defs

from trtd.compiler.graph.labels import label
from trtd.compiler.graph.norms import find_norms
from trtd.compiler.graph.storage import array, element_count
from trtd.compiler.graph.structure import (
    bodies,
    constants,
    element_type,
    name_of,
    opset_of,
    reads,
    walk,
)
from trtd.compiler.precision.cancellation import cancelling_nodes
from trtd.compiler.precision.halves import FP16, Half, peak
from trtd.compiler.precision.magnitudes import Magnitudes
from trtd.compiler.samples.scales import Scale, scale_of

_ALWAYS_FP32 = frozenset(
    # These count, or hold coordinates, and fp16 skips integers above 2,048.
    {"CumSum", "DFT", "NonMaxSuppression", "OneHot", "Range", "RoiAlign", "STFT", "Upsample"}
    # The type of these operators' output cannot be read from their schema.
    | {"Bernoulli", "BitCast", "EyeLike", "LinearAttention"}
    | {"RandomNormalLike", "RandomUniformLike"}
)
_LAYERS = frozenset({"Conv", "ConvTranspose", "Gather", "Gemm"})
_PRODUCTS = frozenset({"Conv", "ConvTranspose", "Div", "Gemm", "MatMul", "Mul"})
_WEIGHT_ELEMENTS = 256  # a larger constant is taken for learned weights
HALF_SCALES_OPSET = 19
# Below the first, fp16 has under eight bits. Above the second, the last step would not fit.
_SCALES = (2.0**-16, 128.0)
_LARGEST_STEP = 4.0  # Of activations, which then reach about 500.
_BOUNDED = (Scale.MASK, Scale.CACHE, Scale.PIXELS)


class Fp32Reason(Enum):
    """Why a node stays in fp32, where that is worth a note."""

    OUT_OF_RANGE = "their weights are outside {}'s range"
    AFTER_SUM = "they read a sum over a dynamic axis, which may outgrow {}"
    QUANTISED = "they belong to the graph's own Q/DQ layers"
    LACKING = "TensorRT has no {} form of their operators"
    BEFORE_GRU = "they lead to a GRU, which TensorRT does not build in or after {}"
    UNKNOWN = "ONNX does not define their operators or the types of their tensors"


@dataclass(frozen=True)
class HalvedPositions:
    """The positions of a node's inputs and outputs that become 16-bit."""

    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()


def _feeding(graph: ir.Graph, operator: str) -> set[ir.Value]:
    """The tensors that any node of this operator depends on."""
    found: set[ir.Value] = set()
    for node in reversed(list(walk(graph))):
        if node.op_type == operator or not found.isdisjoint(node.outputs):
            found.update(reads(node))
    return found


def why_unbounded(graph: ir.Graph) -> str | None:
    """Why fp16 may overflow in a quantised graph, on values that generated inputs do not reach.

    `Magnitudes` guards a first layer by its weights, and cannot read quantised ones.
    """
    stored = constants(graph)
    for value in graph.inputs:
        if element_type(value) is ir.DataType.FLOAT and scale_of(value, stored) not in _BOUNDED:
            return f'input "{value.name}" could overflow, as nothing bounds its values'
    for node in walk(graph):
        scale = stored.get(node.inputs[1]) if node.op_type == "QuantizeLinear" else None
        if scale is not None and peak(array(scale)) > _LARGEST_STEP:
            return f'the layer after "{label(node)}" could overflow, as it takes large values'
    return None


@functools.cache
def _signature(operator: str, opset: int, dtype: str) -> tuple[list[str], list[str], set[str]]:
    """The type parameters of an operator's inputs, of its outputs, and that may be `dtype`."""
    schema = defs.get_schema(operator, opset)
    given, made = ([each.type_str for each in side] for side in (schema.inputs, schema.outputs))
    allowing = (each for each in schema.type_constraints if dtype in each.allowed_type_strs)
    return given, made, {each.type_param_str for each in allowing}


class Planner:
    """Ask it about each node once, in running order, before that node's inputs are changed."""

    def __init__(self, model: ir.Model, half: Half) -> None:
        self._opset = opset_of(model)
        self._half = half
        self._constants = constants(model.graph)
        restoring = [node for node in walk(model.graph) if node.op_type == "DequantizeLinear"]
        unbounded = restoring if restoring and half is FP16 and why_unbounded(model.graph) else []
        self._halves_scales = half is FP16 and self._opset >= HALF_SCALES_OPSET and not unbounded
        # A cast between a DQ node and its layer would stop TensorRT fusing them.
        self._dequantised_to_fp32 = {
            node.outputs[0] for node in restoring if not self.can_halve_scale(node)
        }
        self._norms = find_norms(model.graph)
        self._magnitudes = Magnitudes(model.graph, self._constants, self._norms, half, unbounded)
        # TensorRT-RTX fails to build an fp32 GRU that is fed through a Cast.
        self._before_gru = _feeding(model.graph, "GRU") if "GRU" in half.lacking else set()
        # In fp16 such amounts overflow, which the gate finds unless samples show that none come.
        self._cancelling = set() if half is FP16 else cancelling_nodes(model.graph, self._constants)
        self._from_integers: set[ir.Value] = set()
        self._halved: set[ir.Value] = set()

    def plan(self, node: ir.Node) -> HalvedPositions | Fp32Reason:
        if bodies(node) or node.outputs[0] in self._constants:
            return HalvedPositions()
        if node.op_type == "QuantizeLinear":
            follows = node.inputs[0] in self._halved and self.can_halve_scale(node)
            return HalvedPositions((0, 1) if follows else ())
        if node.op_type == "DequantizeLinear":  # A reader in 16 bits gets one of its own.
            return HalvedPositions()
        if not self._dequantised_to_fp32.isdisjoint(node.inputs[:2]):
            return Fp32Reason.QUANTISED
        # Inference may leave out a later, optional output, such as the mask of Dropout.
        typed = all(
            self._type(value) for value in (*node.inputs, node.outputs[0]) if name_of(value)
        )
        if not typed or node.domain:
            return Fp32Reason.UNKNOWN
        if self._is_index_arithmetic(node):
            self._from_integers.update(node.outputs)
            return HalvedPositions()
        if node.op_type in _ALWAYS_FP32 or not defs.has(node.op_type, self._opset):
            return HalvedPositions()
        if node.outputs[0] in self._norms.outputs:
            return HalvedPositions()
        if node.op_type in self._half.lacking:
            return Fp32Reason.LACKING
        if not self._before_gru.isdisjoint(node.outputs):
            return Fp32Reason.BEFORE_GRU
        halved = self._allowed_by_schema(node)
        if not halved.outputs and not self._reads_halves_anyway(node, halved):
            return HalvedPositions()
        if not all(self._fits(node, index) for index in halved.inputs):
            return Fp32Reason.OUT_OF_RANGE
        if node in self._magnitudes.after_sums:
            return Fp32Reason.AFTER_SUM
        if node in self._magnitudes.unsafe or node in self._cancelling:
            return HalvedPositions()
        self._halved.update(node.outputs[index] for index in halved.outputs)
        return halved

    def can_halve_scale(self, node: ir.Node) -> bool:
        """Of a Q or DQ node. bf16 has too few digits for a scale whose steps are already chosen."""
        scale = self._constants.get(node.inputs[1])
        if not self._halves_scales or scale is None:
            return False
        is_typed = node.op_type == "DequantizeLinear" and node.attributes.get_int("output_dtype")
        if node.domain or is_typed or scale.dtype is not ir.DataType.FLOAT:
            return False
        return _SCALES[0] <= peak(array(scale)) <= _SCALES[1]

    def _type(self, value: ir.Value | None) -> ir.DataType | None:
        return self._constants[value].dtype if value in self._constants else element_type(value)

    def _is_index_arithmetic(self, node: ir.Node) -> bool:
        """Sizes and positions pass through floats, where they must stay exact."""
        floats = (value for value in node.inputs if self._type(value) is ir.DataType.FLOAT)
        return all(
            value in self._from_integers or self._is_setting(value, node) for value in floats
        )

    def _is_setting(self, value: ir.Value | None, reader: ir.Node) -> bool:
        """Whether this is a constant other than learned weights."""
        tensor = self._constants.get(value)
        if tensor is None or reader.op_type in _LAYERS:
            return False
        return element_count(tensor) <= _WEIGHT_ELEMENTS

    def _allowed_by_schema(self, node: ir.Node) -> HalvedPositions:
        given, made, flexible = _signature(node.op_type, self._opset, self._half.in_schemas)

        def formal(parameters: list[str], index: int) -> str:
            return parameters[min(index, len(parameters) - 1)]  # the last may repeat

        operands = node.inputs[:1] if node.op_type == "Resize" else node.inputs  # then coordinates
        inputs = tuple(
            index
            for index, value in enumerate(operands)
            if self._type(value) is ir.DataType.FLOAT and formal(given, index) in flexible
        )
        bound = {formal(given, index) for index in inputs}
        outputs = tuple(
            index
            for index, value in enumerate(node.outputs)
            if value.name and formal(made, index) in bound
        )
        return HalvedPositions(inputs, outputs)

    def _reads_halves_anyway(self, node: ir.Node, halved: HalvedPositions) -> bool:
        """Rounding a tensor only to compare it, cast it or take its shape would gain nothing."""
        operands = (node.inputs[index] for index in halved.inputs)
        return all(value in self._halved or value in self._constants for value in operands)

    def _fits(self, node: ir.Node, index: int) -> bool:
        if node.inputs[index] not in self._constants:
            return True
        values = array(self._constants[node.inputs[index]])
        is_factor = node.op_type in _PRODUCTS and index < 2
        if is_factor and 0 < peak(values) < self._half.vanishing:
            return False
        return self._half.holds(values)
