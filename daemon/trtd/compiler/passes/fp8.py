"""Quantises weights per channel, and activations per tensor, to fp8 (E4M3)."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from trtd.compiler.passes.base import quantising_pass
from trtd.compiler.precision.layers import FEWEST_CHANNELS, Format

_OPERATORS = ("Conv", "Gemm", "MatMul")
_LARGEST_KERNEL = 32


def _convolves_fast(inputs: int, outputs: int, kernel: Sequence[int], is_grouped: bool) -> bool:
    """As NVIDIA's own quantiser has it."""
    return min(inputs, outputs) >= FEWEST_CHANNELS and math.prod(kernel) <= _LARGEST_KERNEL


FORMAT = Format(
    "fp8", ir.DataType.FLOAT8E4M3FN, 448, 19, _OPERATORS, convolves_fast=_convolves_fast
)
apply = quantising_pass(FORMAT)
