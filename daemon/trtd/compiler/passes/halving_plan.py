"""Decides which nodes compute in fp16 or bf16."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from onnx import GraphProto, NodeProto, TensorProto, defs

from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.operators import STANDARD_DOMAINS
from trtd.compiler.graph.traversal import bodies, constants, element_types, reads, walk
from trtd.compiler.passes.fp16_norms import norm_outputs
from trtd.compiler.passes.fp16_range import peak
from trtd.compiler.passes.halves import Half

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


class Fp32Reason(Enum):
    """Why a node stays in fp32, where that is worth a note."""

    OUT_OF_RANGE = "their weights are outside {}'s range"
    QUANTISED = "they belong to the graph's own Q/DQ layers"
    LACKING = "TensorRT has no {} form of their operators"
    BEFORE_GRU = "they lead to a GRU, which TensorRT does not build in or after {}"
    UNKNOWN = "ONNX does not define their operators or the types of their tensors"


@dataclass(frozen=True)
class HalvedPositions:
    """The positions of a node's inputs and outputs that become 16-bit."""

    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()


def _feeding(graph: GraphProto, operator: str) -> set[str]:
    """The tensors that any node of this operator depends on."""
    found: set[str] = set()
    for node in reversed(list(walk(graph.node))):
        if node.op_type == operator or not found.isdisjoint(node.output):
            found.update(reads(node))
    return found


class Planner:
    """Ask it about each node once, in running order."""

    def __init__(self, model: OnnxModel, half: Half) -> None:
        self._model = model
        self._half = half
        self._types = element_types(model.graph)
        self._constants = constants(model.graph)
        self._dequantised = {
            node.output[0] for node in walk(model.graph.node) if node.op_type == "DequantizeLinear"
        }
        self._norms = norm_outputs(model)
        # TensorRT-RTX fails to build an fp32 GRU that is fed through a Cast.
        self._before_gru = _feeding(model.graph, "GRU") if "GRU" in half.lacking else set()
        self._from_integers: set[str] = set()
        self._halved: set[str] = set()

    def plan(self, node: NodeProto) -> HalvedPositions | Fp32Reason:
        if bodies(node) or node.output[0] in self._constants:
            return HalvedPositions()
        # A cast between a DQ node and its layer would stop TensorRT fusing them into int8.
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            return HalvedPositions()
        if not self._dequantised.isdisjoint(node.input):
            return Fp32Reason.QUANTISED
        # Inference may leave out a later, optional output, such as the mask of Dropout.
        typed = all(name in self._types for name in (*node.input, node.output[0]) if name)
        if not typed or node.domain not in STANDARD_DOMAINS:
            return Fp32Reason.UNKNOWN
        if self._is_index_arithmetic(node):
            self._from_integers.update(node.output)
            return HalvedPositions()
        if node.op_type in _ALWAYS_FP32 or not defs.has(node.op_type, self._model.opset):
            return HalvedPositions()
        if node.output[0] in self._norms:
            return HalvedPositions()
        if node.op_type in self._half.lacking:
            return Fp32Reason.LACKING
        if not self._before_gru.isdisjoint(node.output):
            return Fp32Reason.BEFORE_GRU
        halved = self._allowed_by_schema(node)
        if not halved.outputs and not self._reads_halves_anyway(node, halved):
            return HalvedPositions()
        if not all(self._fits(node, index) for index in halved.inputs):
            return Fp32Reason.OUT_OF_RANGE
        self._halved.update(node.output[index] for index in halved.outputs)
        return halved

    def makes_halved(self, name: str) -> bool:
        return name in self._halved

    def _is_index_arithmetic(self, node: NodeProto) -> bool:
        """Sizes and positions pass through floats, where they must stay exact."""
        floats = (name for name in node.input if self._types.get(name) == TensorProto.FLOAT)
        return all(name in self._from_integers or self._is_setting(name, node) for name in floats)

    def _is_setting(self, name: str, reader: NodeProto) -> bool:
        """Whether this is a constant other than learned weights."""
        tensor = self._constants.get(name)
        if tensor is None or reader.op_type in _LAYERS:
            return False
        return math.prod(tensor.dims) <= _WEIGHT_ELEMENTS

    def _allowed_by_schema(self, node: NodeProto) -> HalvedPositions:
        schema = defs.get_schema(node.op_type, self._model.opset)

        def formal(parameters: Sequence[defs.OpSchema.FormalParameter], index: int) -> str:
            return str(parameters[min(index, len(parameters) - 1)].type_str)  # the last may repeat

        flexible = {
            constraint.type_param_str
            for constraint in schema.type_constraints
            if self._half.in_schemas in constraint.allowed_type_strs
        }
        operands = node.input[:1] if node.op_type == "Resize" else node.input  # then coordinates
        inputs = tuple(
            index
            for index, name in enumerate(operands)
            if self._types.get(name) == TensorProto.FLOAT
            and formal(schema.inputs, index) in flexible
        )
        bound = {formal(schema.inputs, index) for index in inputs}
        outputs = tuple(
            index
            for index, name in enumerate(node.output)
            if name and formal(schema.outputs, index) in bound
        )
        return HalvedPositions(inputs, outputs)

    def _reads_halves_anyway(self, node: NodeProto, halved: HalvedPositions) -> bool:
        """Rounding a tensor only to compare it, cast it or take its shape would gain nothing."""
        names = (node.input[index] for index in halved.inputs)
        return all(name in self._halved or name in self._constants for name in names)

    def _fits(self, node: NodeProto, index: int) -> bool:
        if node.input[index] not in self._constants:
            return True
        values = self._model.array(self._constants[node.input[index]])
        is_factor = node.op_type in _PRODUCTS and index < 2
        if 0 < (largest := peak(values)) < self._half.vanishing and is_factor:
            return False
        return largest <= self._half.largest or not self._half.too_large(values).any()
