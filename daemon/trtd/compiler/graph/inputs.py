"""What a model declares about its inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from trtd.base.patterns import AXIS_PLACEHOLDERS
from trtd.compiler.graph.session import CannotRunGraph
from trtd.compiler.graph.structure import element_type, name_of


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


def model_inputs(graph: ir.Graph) -> list[Input]:
    return [_describe(value) for value in graph.inputs]


def _describe(value: ir.Value) -> Input:
    dtype = element_type(value)
    if dtype is None or dtype.numpy().kind not in "biuf":
        raise CannotRunGraph(f'input "{value.name}" is not of a numeric type that NumPy has')
    if value.shape is None:
        return Input(name_of(value), dtype.numpy(), None)
    dims = tuple(dim if isinstance(dim, int) and dim >= 0 else None for dim in value.shape)
    first = next(iter(value.shape), None)
    axis = (first.value or "") if isinstance(first, ir.SymbolicDim) else ""
    return Input(name_of(value), dtype.numpy(), dims, "" if axis in AXIS_PLACEHOLDERS else axis)
