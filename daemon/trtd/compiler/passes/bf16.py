"""Makes a graph compute in bf16, which has fp32's range and fewer digits than fp16."""

import onnx_ir as ir

from trtd.compiler.passes.base import Context, precision_pass
from trtd.compiler.precision.halves import BF16
from trtd.compiler.precision.halving import raise_for_bf16, to_half


@precision_pass
def apply(model: ir.Model, context: Context) -> None:
    raise_for_bf16(model)
    context.notes += to_half(model, context.settings["keep_fp32"], BF16)
