"""Quantises weights per channel, and activations per tensor, to int8."""

from collections.abc import Sequence

import onnx_ir as ir

from trtd.compiler.passes.base import quantising_pass
from trtd.compiler.precision.layers import FEWEST_CHANNELS, Format

_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def _convolves_fast(inputs: int, outputs: int, kernel: Sequence[int], is_grouped: bool) -> bool:
    """As NVIDIA's own quantiser has it."""
    if min(inputs, outputs) >= FEWEST_CHANNELS:
        return True
    if is_grouped:
        return outputs % 8 == 0 and min(kernel) >= 3
    return max(inputs, outputs) >= FEWEST_CHANNELS and 0 in (inputs % 8, outputs % 8)


# A repair may have left Q/DQ nodes of int8 at some layers only.
FORMAT = Format(
    "int8",
    ir.DataType.INT8,
    127,
    19,
    _OPERATORS,
    joins_own_nodes=True,
    convolves_fast=_convolves_fast,
)
apply = quantising_pass(FORMAT)
