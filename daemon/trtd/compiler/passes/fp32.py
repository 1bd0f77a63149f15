"""Leaves the graph as it is, but for `io_precision` and the rest of one that came quantised."""

import onnx_ir as ir

from trtd.compiler.graph.flow import MOVING, SCALING, reached
from trtd.compiler.graph.structure import constants, operand, walk
from trtd.compiler.passes.base import Context, precision_pass
from trtd.compiler.precision.first_layers import SQUASHING
from trtd.compiler.precision.halves import BF16, HALVES
from trtd.compiler.precision.halving import raise_for_bf16, to_half
from trtd.compiler.precision.plan import why_unbounded
from trtd.compiler.samples.scales import may_be_deep
from trtd.runtime.failures import Refused


@precision_pass
def apply(model: ir.Model, context: Context) -> None:
    if half := HALVES.get(context.settings.get("fallback_precision") or "fp32"):
        if half is BF16:
            raise_for_bf16(model)
        elif why := why_unbounded(model.graph) or _why_uncalibrated(model.graph):
            raise Refused(why)  # It is then built as it came.
        context.notes.append(f"the graph came quantised, and the rest of it is now in {half.name}")
        context.notes += to_half(model, context.settings["keep_fp32"], half, may_be_idle=True)


def _why_uncalibrated(graph: ir.Graph) -> str | None:
    """Nobody asked for fp16, so pixels are not taken on trust. Fixed steps show their size."""
    stored = constants(graph)
    # A repair writes the steps that TensorRT lacks as a Round of a quotient.
    quotients = (operand(n).producer() for n in walk(graph) if n.op_type == "Round")
    steps = [*filter(None, quotients), *(n for n in walk(graph) if n.op_type == "QuantizeLinear")]
    if any(n.inputs[0] not in stored and n.inputs[1:2] and n.inputs[1] in stored for n in steps):
        return None
    for value in graph.inputs:
        first = {node.op_type for node in reached(value, MOVING | SCALING)} - MOVING - SCALING
        if may_be_deep(value, stored) and not first <= SQUASHING:
            return f'input "{value.name}" could overflow, as its pixels may have 16 bits'
    return None
