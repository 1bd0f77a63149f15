"""Makes a graph compute in fp16."""

import onnx_ir as ir

from trtd.compiler.passes.base import Context, precision_pass
from trtd.compiler.precision.halves import FP16
from trtd.compiler.precision.halving import to_half


@precision_pass
def apply(model: ir.Model, context: Context) -> None:
    context.notes += to_half(model, context.settings["keep_fp32"], FP16)
