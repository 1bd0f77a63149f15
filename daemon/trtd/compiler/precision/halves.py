"""The two 16-bit types that a graph can be made to compute in."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtd.base.precisions import FP16_MAX, HalfPrecision
from trtd.runtime.arrays import Array


@dataclass(frozen=True)
class Half:
    name: HalfPrecision
    element_type: ir.DataType
    in_schemas: str
    largest: float
    vanishing: float  # It has at most four bits for a smaller value.
    smallest: float
    mask_ends: tuple[float, float]  # What the stand-ins for the two infinities become.
    lacking: frozenset[str] = frozenset()  # The operators that TensorRT does not build in it.

    @property
    def suffix(self) -> str:
        """This form of tensor `x` is `x` + suffix, which lets the gate pair the two."""
        return f"__trtd_{self.name}"

    def too_large(self, values: Array) -> Array:
        outside: Array = np.isfinite(values) & (np.abs(values) > self.largest)
        return outside

    def holds(self, values: Array) -> bool:
        return peak(values) <= self.largest or not self.too_large(values).any()

    def round(self, values: Array) -> Array:
        if values.size == 1 and values.item():
            # An epsilon that guards a division must not become zero.
            values = np.copysign(np.maximum(np.abs(values), self.smallest), values)
        return np.asarray(values.astype(self.element_type.numpy()))


# A mask is well inside the range, so that adding a score to it does not make it infinite.
FP16 = Half(
    "fp16", ir.DataType.FLOAT16, "tensor(float16)", FP16_MAX, 1e-6, 2**-24, (-32768, FP16_MAX)
)
# Its range ends just short of fp32's lowest value, which is the usual mask.
BF16 = Half(
    "bf16",
    ir.DataType.BFLOAT16,
    "tensor(bfloat16)",
    3.38e38,
    0,
    2**-133,
    (-(2.0**126), 2.0**126),
    frozenset({"ConvTranspose", "GRU", "HardSwish", "Mish"}),
)
HALVES: dict[str, Half] = {half.name: half for half in (FP16, BF16)}


def half_of(tensor: str) -> Half | None:
    """The type that a conversion gave this tensor."""
    return next((half for half in HALVES.values() if tensor.endswith(half.suffix)), None)


def original_name(tensor: str) -> str:
    return tensor.removesuffix(half.suffix) if (half := half_of(tensor)) else tensor


def peak(values: Array) -> float:
    """The largest magnitude, without a copy of the values. NaN if there is one."""
    return float(np.maximum(values.max(initial=0), -float(values.min(initial=0))))
