"""Rewrites a model, and reports what was changed and what is still wrong with it."""

import glob
import traceback
from pathlib import Path

import onnx_ir as ir
from msgspec import structs

from trtd.base.precisions import PRECISIONS
from trtd.compiler.graph.constants import ConstantTooLarge
from trtd.compiler.graph.labels import is_named, label
from trtd.compiler.graph.session import CannotRunGraph, Session
from trtd.compiler.graph.size_inputs import whole_number_floats
from trtd.compiler.graph.storage import read_model, write_model
from trtd.compiler.repair import diagnosis
from trtd.compiler.repair.replacement import Unrepairable
from trtd.compiler.repair.rewriter import Rewriter
from trtd.compiler.steps import Rewrite, Rewriting, Tolerance
from trtd.runtime import protocol

_SUMMARIES = {
    "opset": "converted the graph to a later opset",
    "batch": "freed the batch size that the export had fixed",
    "branches": "kept only the branch of an If that every size in the range takes",
    "functions": "replaced operators with their definitions in ONNX",
    "constants": "computed constants, shapes and axes ahead of time",
    "axes": "computed on views with at most eight axes",
    "sequences": "turned sequences and loops into forms on tensors",
    "types": "computed in types that TensorRT has",
    "fused": "replaced ONNX Runtime's fused operators with standard ones",
    "quantisation": "rewrote ONNX Runtime's quantisation",
    "masks": "computed at every place what a mask selected, and masked the result",
    "padding": "padded to a fixed size the tensors whose size depends on the data",
    "operators": "rewrote operators that TensorRT lacks",
}
_NAMED_NODES = 32  # Of each kind, in the manifest.
_EXACT, _EXACT_IN_FP16 = 0.99999, 0.999  # The least cosine, for the same sums in another order.


def rewrite(step: Rewrite, out: Path) -> Rewriting:
    source = Path(step.model)
    model = read_model(source)
    graph, is_partitioned = model.graph, step.cpu_nodes is not None
    faults = diagnosis.interface_faults(graph)
    strings = sum(each.dtype == ir.DataType.STRING for each in graph.outputs)
    result = Rewriting(_loads(source), faults, strings == len(faults), step.refused)
    # The pieces of a partitioned model are matched against these, by the original's names.
    spared = [*(step.cpu_nodes or ()), *step.keep_fp32] if is_partitioned else []
    try:
        rewriter = Rewriter(model, spared, may_approximate=step.may_approximate)
        traced = rewriter.free_batch() if step.frees_batch else None
        rewriter.hold_at_one(step.ones)
        if step.ranges:
            rewriter.settle_branches(step.ranges)
        rewriter.run(step.refused, step.suspected)
        rewriter.check_branches(step.ranges)
    except (MemoryError, OSError):
        raise
    except Exception as error:  # The libraries raise anything on a malformed graph.
        traceback.print_exc()
        cause = error if isinstance(error, Unrepairable) else protocol.SEE_LOGS
        return structs.replace(result, error=f"It could not be repaired: {str(cause).rstrip('.')}.")
    graph = model.graph
    result = structs.replace(
        result,
        refused=sorted(rewriter.blamed),
        faults=diagnosis.node_faults(graph, rewriter.operators, rewriter.obstacles),
        lossy=[
            protocol.Fault(node=name, operator=rewriter.operators.get(name, ""), why=why)
            for name, why in rewriter.lossy.items()
        ],
        fixable=diagnosis.fixable_inputs(graph, rewriter.obstacles),
        sizes=whole_number_floats(graph),
        heavy=diagnosis.heavy_nodes(graph),
        keep_fp32=_exempt(graph, [*step.keep_fp32, *_around_boxes(rewriter)]),
        origins={
            node.name or "": (label(node), rewriter.operators.get(label(node), node.op_type))
            for node in graph.all_nodes()
        },
    )
    if not rewriter.applied or (faults and not is_partitioned):
        return result
    tolerance = Tolerance(least_cosine(rewriter), _is_rounded(rewriter), traced)
    write_model(model, out)
    applied = {kind: rewriter.applied[kind] for kind in _SUMMARIES if kind in rewriter.applied}
    repairs = [
        protocol.Repair(
            name=kind,
            summary=_SUMMARIES[kind],
            operators=sorted(each.operators),
            nodes=list(each.nodes)[:_NAMED_NODES],
            count=len(each.nodes),
            exact=each.is_exact,
        )
        for kind, each in applied.items()
    ]
    notes = [note for each in applied.values() for note in sorted(each.notes)]
    return structs.replace(result, repairs=repairs, notes=notes, tolerance=tolerance)


def _loads(source: Path) -> bool:
    try:
        Session(read_model(source))
    except (CannotRunGraph, ConstantTooLarge):
        return False
    return True


def least_cosine(rewriter: Rewriter) -> float:
    if _is_rounded(rewriter):
        return PRECISIONS["int8"].min_cosine
    halves = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    values = (value for node in rewriter.model.graph.all_nodes() for value in node.outputs)
    return _EXACT_IN_FP16 if any(value.dtype in halves for value in values) else _EXACT


def _is_rounded(rewriter: Rewriter) -> bool:
    """The least difference before a rounding is a whole step after it."""
    quantises = "QuantizeLinear" in rewriter.operators.values()
    return quantises or "quantisation" in rewriter.applied or not rewriter.is_exact


def _around_boxes(rewriter: Rewriter) -> list[str]:
    """Exporters scale boxes down before they are suppressed, and their areas vanish in 16 bits."""
    padded = rewriter.applied.get("padding")
    is_search = padded and "NonMaxSuppression" in padded.operators
    return list(map(glob.escape, padded.nodes)) if padded and is_search else []


def _exempt(graph: ir.Graph, patterns: list[str]) -> list[str]:
    """`keep_fp32`, and patterns for all that replaced the nodes that it names."""
    named = (node for node in graph.all_nodes() if is_named(node, patterns))
    replaced = {f"{glob.escape(label(node))}/*" for node in named}
    return [*patterns, *sorted(replaced)]
