"""Rewrites a model, proves the result, and reports both."""

import glob
import traceback
from pathlib import Path

import onnx_ir as ir

from trtd.base.precisions import PRECISIONS
from trtd.compiler.graph.constant_sizes import ConstantTooLarge
from trtd.compiler.graph.labels import is_named, label
from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.session import CannotRunGraph, Session
from trtd.compiler.repair import diagnosis
from trtd.compiler.repair.replacement import Unrepairable
from trtd.compiler.repair.rewriter import Rewriter
from trtd.compiler.verify.proof import CannotProve, prove
from trtd.compiler.verify.verdicts import GateResult
from trtd.runtime import parent_link, protocol
from trtd.runtime.profiles import profiles_of

_SUMMARIES = {
    "opset": "converted the graph to a later opset",
    "batch": "freed the batch size that the export had fixed",
    "functions": "replaced operators with their definitions in ONNX",
    "constants": "computed constants, shapes and axes ahead of time",
    "axes": "computed on views with at most eight axes",
    "sequences": "turned sequences and loops into forms on tensors",
    "types": "computed in types that TensorRT has",
    "fused": "replaced ONNX Runtime's fused operators with standard ones",
    "quantisation": "rewrote ONNX Runtime's quantisation",
    "masks": "computed at every place what a mask selected, and masked the result",
    "operators": "rewrote operators that TensorRT lacks",
}
_NAMED_NODES = 32  # Of each kind, in the manifest.
_EXACT, _EXACT_IN_FP16 = 0.99999, 0.999  # The least cosine, for the same sums in another order.


def repair(request: protocol.RepairRequest, out: Path) -> protocol.RepairResult:
    """Prefers a repair that is close and fast. If that is not close enough, tries an exact one."""
    result, is_exact = _attempt(request, out, may_approximate=True)
    if result["error"] and not is_exact:
        exact, _ = _attempt(request, out, may_approximate=False)
        return exact if exact["repairs"] else result
    return result


def _attempt(
    request: protocol.RepairRequest, out: Path, *, may_approximate: bool
) -> tuple[protocol.RepairResult, bool]:
    source, recipe = Path(request["model"]), request["recipe"]
    model = ir.load(source, "protobuf")
    result: protocol.RepairResult = {
        "repairs": [],
        "notes": [],
        "error": None,
        "faults": [],
        "interface_faults": diagnosis.interface_faults(model.graph),
        "fixable": [],
        "heavy": [],
        "runs": _loads(source),
        "origins": {},
        "keep_fp32": [],
        "refused": request["refused"],
    }
    parent_link.report("repairing the graph")
    try:
        rewriter = Rewriter(model, _spared(recipe), may_approximate=may_approximate)
        traced = rewriter.free_batch() if recipe["settings"]["dynamic_batch"] else None
        rewriter.run(request["refused"], request["suspected"])
    except (MemoryError, OSError):
        raise
    except Exception as error:  # The libraries raise anything on a malformed graph.
        traceback.print_exc()
        cause = error if isinstance(error, Unrepairable) else protocol.SEE_LOGS
        result["error"] = f"It could not be repaired: {str(cause).rstrip('.')}."
        return result, True
    graph = model.graph
    result["refused"] = sorted(rewriter.blamed)
    result["faults"] = diagnosis.node_faults(graph, rewriter.operators, rewriter.obstacles)
    result["fixable"] = diagnosis.fixable_inputs(graph)
    result["heavy"] = diagnosis.heavy_nodes(graph)
    result["keep_fp32"] = _exempt(graph, recipe["settings"]["keep_fp32"])
    result["origins"] = {
        node.name or "": (label(node), rewriter.operators.get(label(node), node.op_type))
        for node in graph.all_nodes()
    }
    if not rewriter.applied or (result["interface_faults"] and not recipe["partition"]):
        return result, True
    OnnxModel(ir.to_proto(model), source.parent).save(out)
    parent_link.report("proving the repair")
    try:
        proofs = [
            prove(
                Path(request["original"]),
                out / "model.onnx",
                profile["shapes"],
                profile["values"],
                Path(request["data"]) if request["data"] else None,
                least_cosine(rewriter) if request["min_cosine"] is None else request["min_cosine"],
                traced,
                is_rounded=_is_rounded(rewriter),
                fixed=recipe["settings"]["fixed"],
            )
            for profile in profiles_of(recipe)
        ]
    except CannotProve as error:
        result["error"] = str(error)
    else:
        worst = min(proofs, key=lambda proof: 1 if proof.cosine is None else proof.cosine)
        result["repairs"], result["notes"] = _report(rewriter, worst)
    return result, rewriter.is_exact


def _report(rewriter: Rewriter, proof: GateResult) -> tuple[list[protocol.Repair], list[str]]:
    repairs, notes = [], list(proof.notes)
    for kind, summary in _SUMMARIES.items():
        if applied := rewriter.applied.get(kind):
            notes += sorted(applied.notes)
            repairs.append(
                protocol.Repair(
                    name=kind,
                    summary=summary,
                    operators=sorted(applied.operators),
                    nodes=list(applied.nodes)[:_NAMED_NODES],
                    count=len(applied.nodes),
                    exact=applied.is_exact,
                    cosine=proof.cosine,
                )
            )
    if not rewriter.is_exact or (proof.cosine or 1) < _EXACT_IN_FP16:
        cosine = f", with cosine {proof.cosine:.4f}" if proof.cosine is not None else ""
        notes.append(f"the repaired graph is close to the original, not exact{cosine}")
    return repairs, notes


def _spared(recipe: protocol.Recipe) -> list[str]:
    """The pieces of a partitioned model are matched against these, by the original's names."""
    partition = recipe["partition"]
    return [*partition["cpu_nodes"], *recipe["settings"]["keep_fp32"]] if partition else []


def _loads(source: Path) -> bool:
    try:
        Session(OnnxModel.read(source))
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


def _exempt(graph: ir.Graph, patterns: list[str]) -> list[str]:
    """`keep_fp32`, and patterns for all that replaced the nodes that it names."""
    named = (node for node in graph.all_nodes() if is_named(node, patterns))
    replaced = {f"{glob.escape(label(node))}/*" for node in named}
    return [*patterns, *sorted(replaced)]
