"""What a model declares about its inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import GraphProto, ValueInfoProto, helper

from trtd.base.patterns import AXIS_PLACEHOLDERS
from trtd.compiler.graph.session import CannotRunGraph


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype[Any]
    dims: tuple[int | None, ...] | None  # None for a dynamic axis, or for an unknown rank
    first_axis: str = ""  # its name, if it has one

    def accepts(self, shape: Sequence[int]) -> bool:
        if self.dims is None:
            return True
        return len(shape) == len(self.dims) and all(
            dim in (None, size) for dim, size in zip(self.dims, shape, strict=True)
        )


def model_inputs(graph: ir.Graph | GraphProto) -> list[Input]:
    if isinstance(graph, ir.Graph):
        return [_describe(ir.serde.serialize_value(value)) for value in graph.inputs]
    return [_describe(value) for value in graph.input]


def _describe(value: ValueInfoProto) -> Input:
    tensor = value.type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
    if dtype is None or dtype.kind not in "biuf":
        raise CannotRunGraph(f'input "{value.name}" is not of a numeric type that NumPy has')
    dims = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None
        for dim in tensor.shape.dim
    )
    first = next((dim.dim_param for dim in tensor.shape.dim), "")
    first = "" if first in AXIS_PLACEHOLDERS else first
    return Input(value.name, dtype, dims if tensor.HasField("shape") else None, first)
