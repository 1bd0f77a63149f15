"""Works out one node's outputs from its inputs: their shapes, and the values of small ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any, cast

import numpy as np
import onnx_ir as ir
from onnx import NodeProto, TypeProto, defs, helper, numpy_helper, shape_inference
from onnx.checker import ValidationError

from trtd.compiler.graph import constraints
from trtd.compiler.graph.constraints import Known, Violation
from trtd.compiler.graph.fused_shapes import FUSED_SHAPES
from trtd.compiler.graph.operators import BROADCASTING, MEASURING
from trtd.runtime.arrays import Array

MOST_ELEMENTS = 1 << 18  # Of a tensor whose values are followed.
_MOST_IN_A_SHAPE = 256
# Exporters compute shapes, masks and positions with these. Others are too slow in NumPy.
_EVALUATED = BROADCASTING | frozenset(
    {"Abs", "Cast", "CastLike", "Ceil", "Clip", "Floor", "Log", "Neg", "Not", "Reciprocal", "Round"}
    | {"Concat", "ConstantOfShape", "CumSum", "Expand", "Flatten", "Gather", "GatherElements"}
    | {"GatherND", "Identity", "NonZero", "Pad", "Range", "Relu", "Reshape", "ScatterND", "Sign"}
    | {"ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum", "Slice", "Split", "Sqrt", "Squeeze"}
    | {"Tile", "Transpose", "Trilu", "Unsqueeze", "ArgMax"}
)


@dataclass(frozen=True, eq=False)
class Value:
    dtype: int = 0  # Zero if nothing is known of it.
    shape: tuple[int | None, ...] | None = None
    data: Array | None = None
    is_weight: bool = False

    @classmethod
    def of(cls, data: Array, is_weight: bool = False) -> "Value":
        return cls(helper.np_dtype_to_tensor_dtype(data.dtype), data.shape, data, is_weight)

    @cached_property
    def sizes(self) -> tuple[int, ...] | None:
        """The shape, if all of it is known."""
        return None if None in (self.shape or ()) else cast("tuple[int, ...] | None", self.shape)

    @cached_property
    def key(self) -> tuple[object, ...]:
        data = None if self.data is None else self.data.tobytes()
        return self.dtype, self.shape, self.is_weight, data

    @cached_property
    def byte_size(self) -> int:
        if self.sizes is None or not self.dtype:
            return 0
        return math.prod(self.sizes) * int(helper.tensor_dtype_to_np_dtype(self.dtype).itemsize)


UNKNOWN = Value()
ABSENT = Value(shape=())  # An optional input that is left out.


def declared(value: ir.Value) -> Value:
    """What is recorded of it."""
    if not isinstance(value.type, ir.TensorType):
        return UNKNOWN
    if value.shape is None:
        return Value(int(value.type.dtype))
    shape = tuple(size if isinstance(size, int) else None for size in value.shape)
    return Value(int(value.type.dtype), shape)


def literal(node: ir.Node) -> Value | None:
    """Of a Constant that is written as integers, and not as a tensor."""
    if node.op_type != "Constant":
        return None
    given = node.attributes.get("value_int") or node.attributes.get("value_ints")
    return Value.of(np.array(given.value, np.int64), is_weight=True) if given else None


def known_prefix(inputs: Sequence[Value]) -> list[Known]:
    known = takewhile(lambda value: value.sizes is not None, inputs)
    return [Known(value.sizes or (), value.data, value.is_weight) for value in known]


class NodeInference:
    """Nodes with one operator and the same attributes share one of these, and its results."""

    def __init__(self, node: ir.Node, opset: int, needs_values: bool) -> None:
        attributes = map(ir.serde.serialize_attribute, node.attributes.values())
        self._node = NodeProto(op_type=node.op_type, attribute=attributes)
        self._node.input.extend(f"in{i}" if each else "" for i, each in enumerate(node.inputs))
        self._node.output.extend(f"out{i}" if v.name else "" for i, v in enumerate(node.outputs))
        self._opset = opset
        self._evaluates = needs_values and node.op_type in _EVALUATED
        is_defined = not node.domain and defs.has(node.op_type, opset)
        self._schema = defs.get_schema(node.op_type, opset) if is_defined else None
        self._is_fused = not is_defined and node.domain in ("", "com.microsoft")
        self._results: dict[object, list[Value] | Violation] = {}

    def __call__(self, inputs: Sequence[Value]) -> list[Value] | Violation:
        key = tuple(value.key for value in inputs)
        if key not in self._results:
            self._results[key] = self._work_out(inputs)
        return self._results[key]

    def outputs(self, inputs: Sequence[Value]) -> list[Value]:
        """None of them, if the node cannot take these."""
        return [] if isinstance(result := self(inputs), Violation) else result

    def _work_out(self, inputs: Sequence[Value]) -> list[Value] | Violation:
        node, unknown = self._node, [UNKNOWN] * len(self._node.output)
        named = {name: value for name, value in zip(node.input, inputs, strict=True) if name}
        if not all(value.dtype for value in named.values()):
            return unknown
        if not self._schema:
            return (self._is_fused and self._infer_fused(inputs)) or unknown
        if node.op_type in MEASURING and inputs[0].sizes is not None:
            return [Value.of(_measure(node, inputs[0].sizes))]
        if node.op_type == "Identity":
            return list(inputs)
        try:
            outputs = self._infer(self._schema, named)
            if found := constraints.violation(node, known_prefix(inputs), outputs[0].sizes):
                return found
        except shape_inference.InferenceError as error:
            shapes = " and ".join(str(list(each.shape)) for each in inputs if each.shape)
            return unknown if "TypeInference" in str(error) else Violation(f"cannot take {shapes}")
        except (ValidationError, ValueError, LookupError):  # Malformed, which a builder reports.
            return unknown
        if any(size < 0 for value in outputs for size in value.sizes or ()):
            return Violation(f"gets too little in {list(inputs[0].shape or ())}")
        is_small = all(math.prod(value.sizes or ()) <= MOST_ELEMENTS for value in outputs)
        if self._evaluates and is_small and all(v.data is not None for v in named.values()):
            return self._evaluate(named) or outputs
        return outputs

    def _infer_fused(self, inputs: Sequence[Value]) -> list[Value] | Violation:
        node = self._node
        try:
            found = FUSED_SHAPES[node.op_type](
                known_prefix(inputs), constraints.attributes_of(node)
            )
        except (
            ArithmeticError,
            LookupError,
            ValueError,
        ):  # Too little is known, or it is malformed.
            return []
        if isinstance(found, Violation):
            return found
        outputs = [Value(inputs[0].dtype, shape) for shape in found]
        return (outputs + [UNKNOWN] * len(node.output))[: len(node.output)]

    def _infer(self, schema: defs.OpSchema, inputs: dict[str, Value]) -> list[Value]:
        types = {n: helper.make_tensor_type_proto(v.dtype, v.shape) for n, v in inputs.items()}
        data = {
            name: numpy_helper.from_array(value.data)
            for name, value in inputs.items()
            if value.data is not None and value.data.size <= _MOST_IN_A_SHAPE
        }
        opsets = [helper.make_opsetid("", self._opset)]
        found = shape_inference.infer_node_outputs(schema, self._node, types, data, None, opsets)
        return [_value_of(found.get(name)) for name in self._node.output]

    def _evaluate(self, inputs: dict[str, Value]) -> list[Value] | None:
        try:
            with np.errstate(all="ignore"):
                results = self._evaluator.run(None, {n: v.data for n, v in inputs.items()})
            return [Value.of(np.asarray(result)) for result in results]
        except Exception:  # The reference implementation raises all kinds. The shapes still hold.
            return None

    @cached_property
    def _evaluator(self) -> Any:
        from onnx.reference import ReferenceEvaluator  # Slow to import, and not always needed.

        # In a graph, since for a bare node it takes the latest opset.
        node, declare = self._node, helper.make_empty_tensor_value_info
        inputs, outputs = ([*map(declare, filter(None, n))] for n in (node.input, node.output))
        graph = helper.make_graph([node], "node", inputs, outputs)
        return ReferenceEvaluator(graph, {"": self._opset})


def _measure(node: NodeProto, shape: tuple[int, ...]) -> Array:
    if node.op_type == "Size":
        return np.array(min(math.prod(shape), 2**63 - 1), np.int64)
    bounds = {each.name: each.i for each in node.attribute}
    return np.array(shape[bounds.get("start") : bounds.get("end")], np.int64)


def _value_of(declared: TypeProto | None) -> Value:
    if declared is None or not declared.HasField("tensor_type"):
        return UNKNOWN
    tensor = declared.tensor_type
    shape = tuple(dim.dim_value if dim.HasField("dim_value") else None for dim in tensor.shape.dim)
    return Value(tensor.elem_type, shape if tensor.HasField("shape") else None)
