"""Quantises weights per channel, and activations per tensor, to int8."""

import onnx_ir as ir

from trtd.compiler.passes.base import quantising_pass
from trtd.compiler.precision.layers import Format

_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# A repair may have left Q/DQ nodes of int8 at some layers only.
FORMAT = Format("int8", ir.DataType.INT8, 127, 19, _OPERATORS, joins_own_nodes=True)
apply = quantising_pass(FORMAT)
