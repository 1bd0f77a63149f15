"""Leaves the graph as it is, but for `io_precision` and the rest of one that came quantised."""

import onnx_ir as ir

from trtd.compiler.passes.base import Context, precision_pass
from trtd.compiler.precision.halves import BF16, HALVES
from trtd.compiler.precision.halving import raise_for_bf16, to_half
from trtd.compiler.precision.plan import why_unbounded
from trtd.runtime.failures import Refused


@precision_pass
def apply(model: ir.Model, context: Context) -> None:
    if half := HALVES.get(context.settings.get("fallback_precision") or "fp32"):
        if half is BF16:
            raise_for_bf16(model)
        elif why := why_unbounded(model.graph):
            raise Refused(why)  # It is then built as it came.
        context.notes.append(f"the graph came quantised, and the rest of it is now in {half.name}")
        context.notes += to_half(model, context.settings["keep_fp32"], half, may_be_idle=True)
