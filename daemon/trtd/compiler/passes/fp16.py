"""Makes a graph compute in fp16."""

from collections.abc import Sequence

import onnx_ir as ir

from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.passes import halves, halving
from trtd.compiler.passes.base import Context, precision_pass
from trtd.compiler.precision.halves import FP16
from trtd.compiler.precision.halving import to_half


@precision_pass
def apply(model: ir.Model, context: Context) -> None:
    context.notes += to_half(model, context.settings["keep_fp32"], FP16)


SUFFIX = FP16.suffix


def to_fp16(model: OnnxModel, keep_fp32: Sequence[str]) -> list[str]:
    return halving.to_half(model, keep_fp32, halves.FP16)
