"""Quantises weights per channel, and activations per tensor, to fp8 (E4M3)."""

import onnx_ir as ir

from trtd.compiler.passes.base import quantising_pass
from trtd.compiler.precision.layers import Format

FORMAT = Format("fp8", ir.DataType.FLOAT8E4M3FN, 448, 19, ("Conv", "Gemm", "MatMul"))
apply = quantising_pass(FORMAT)
