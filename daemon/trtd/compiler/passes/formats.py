"""The types that weights and activations are quantised to. All are signed and symmetric."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from trtd.base.precisions import Precision
from trtd.runtime.arrays import Array


@dataclass(frozen=True)
class Format:
    name: Precision
    element_type: int
    largest: int
    opset: int  # The first with this form of Q/DQ.
    operators: tuple[str, ...]

    @property
    def dtype(self) -> np.dtype[Any]:
        return helper.tensor_dtype_to_np_dtype(self.element_type)

    def scales(self, limits: Array, dtype: np.dtype[Any]) -> Array:
        """Of this type, and large enough to cover the limits."""
        exact = (limits / self.largest).astype(np.float32)
        # TensorRT refuses a scale of zero, and a GPU flushes a subnormal fp32 one to zero.
        exact = np.where(exact >= np.finfo(np.float32).tiny, exact, np.float32(1 / self.largest))
        rounded = exact.astype(dtype)
        if dtype == np.float32:
            return rounded
        # The next bit pattern is the next larger number.
        return np.asarray(rounded.view(np.uint16) + (rounded < exact)).view(dtype)

    def steps(self, values: Array, scales: Array) -> Array:
        steps = np.clip(values / scales.astype(np.float32), -self.largest, self.largest)
        return np.asarray(np.rint(steps) if self.dtype.kind == "i" else steps).astype(self.dtype)


INT8 = Format("int8", TensorProto.INT8, 127, 13, ("Conv", "ConvTranspose", "Gemm", "MatMul"))
FP8 = Format("fp8", TensorProto.FLOAT8E4M3FN, 448, 19, ("Conv", "Gemm", "MatMul"))
INT4 = Format("int4", TensorProto.INT4, 7, 21, ("Gemm", "MatMul"))
FORMATS: dict[str, Format] = {each.name: each for each in (INT8, FP8, INT4)}
