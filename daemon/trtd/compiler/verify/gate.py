"""The gate's first check, which any host can make: of a converted graph against the original."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from onnx import GraphProto

from trtd.base.precisions import PRECISIONS, Precision
from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.operators import COUNTING, RANDOM, RANKING
from trtd.compiler.graph.seeding import harder_cases
from trtd.compiler.graph.session import CannotRunGraph, Session
from trtd.compiler.graph.traversal import downstream, walk
from trtd.compiler.passes.halves import FP16, half_of
from trtd.compiler.passes.halving import exemptions_used
from trtd.compiler.passes.pipeline import run_passes
from trtd.compiler.verify.comparison import UnstableOutputs, compare
from trtd.compiler.verify.oracle import Reference, compute_references, enough_of
from trtd.compiler.verify.overflow import OverflowCheck
from trtd.compiler.verify.probes import MeasuredModel
from trtd.compiler.verify.rounding import make_runnable, narrowed
from trtd.compiler.verify.verdicts import GateResult, result_of, threshold, write_cases
from trtd.runtime.protocol import Range

_BOUND: dict[str, object] = {"fixed": {}}  # The original has them as constants already.


def check_graph(
    original: Path,
    converted: Path | None,
    samples: Path,
    *,
    precision: Precision,
    data: Path | None,
    min_cosine: float | None,
    shapes: Mapping[str, Range],
    values: Mapping[str, Range],
    headroom: bool = False,
    engine_runs: bool = True,
    has_fixed_inputs: bool = False,
) -> GateResult:
    """Write the cases that the engine is to run, and compare `converted` with the original.

    With `headroom`, a value that comes near to overflowing is a fault too, if it has a cure.
    """
    samples.mkdir(parents=True, exist_ok=True)
    candidate = OnnxModel.load(converted) if converted else None
    keep_fp32 = exemptions_used(candidate) if candidate else []
    model = OnnxModel.load(original, keep_fp32)
    nodes = walk(candidate.graph.node if candidate else ())
    can_overflow = any(half_of(name) == FP16 for node in nodes for name in node.output)
    measured = MeasuredModel(model) if can_overflow else None
    try:
        run = measured.run if measured else None
        references = compute_references(model, data, shapes, values, engine_runs, run)
    except CannotRunGraph as error:
        note = f"accuracy was not checked, since ONNX Runtime gives no reference: {error}"
        return GateResult(None, [note], None)

    unstable = unstable_outputs(model.graph)
    if candidate is None:
        write_cases(samples, references.for_engine, unstable)
        return GateResult(None, references.notes, None)

    inputs, outputs = (narrowed(candidate.graph, model.graph, kind) for kind in ("input", "output"))
    if fault := _beyond_fp16(references.for_graph, inputs, outputs):
        return GateResult(f"{fault}. Remove io_precision.", references.notes, None)
    write_cases(samples, (_in_fp16(each, inputs) for each in references.for_engine), unstable)
    make_runnable(candidate.graph, model.graph)

    cases = [reference.inputs for reference in references.for_graph]
    notes, actual = list(references.notes), None
    if measured:
        try:
            harder = harder_cases(model.graph, cases[0]) if references.are_seeded else ()
            if has_fixed_inputs and any(node.op_type == "If" for node in walk(model.graph.node)):
                # Tensors are paired by name, and folding an If changes the names in its branch.
                run_passes(original, folded := samples.with_name("folded"), ["fixed"], _BOUND, None)
                measured.free_sessions()
                measured = MeasuredModel(OnnxModel.load(folded / "model.onnx", keep_fp32))
            check = OverflowCheck(measured, cases, enough_of(harder, fewest=1))
            if overflow := check.find(candidate, keep_fp32, headroom):
                setting = "precision" if precision == "fp16" else "fallback_precision"
                hint = "" if overflow.cure else f' Use {setting} = "fp32".'
                return GateResult(f"{overflow.cause}.{hint}", notes, None, overflow.cure or [])
            actual = check.outputs[: len(cases)]
        except CannotRunGraph as error:
            notes.append(f"intermediate tensors were not checked for overflow: {error}")
    try:
        actual = actual or list(map(Session(candidate).run, cases))
    except CannotRunGraph as error:
        fault = f"the {precision} graph does not run where the original does: {error}"
        return GateResult(f"{fault}. {PRECISIONS[precision].hint}.", notes, None)
    expected = [reference.expected for reference in references.for_graph]
    comparison = compare(expected, actual, threshold(precision, min_cosine), unstable)
    return result_of(comparison, f"the {precision} graph", precision, notes)


def _beyond_fp16(references: list[Reference], inputs: set[str], outputs: set[str]) -> str | None:
    for case, expected in references:
        for kind, names, arrays in (("input", inputs, case), ("output", outputs, expected)):
            for name in sorted(names):
                if (large := arrays[name][FP16.too_large(arrays[name])]).size:
                    peak = np.abs(large).max()
                    return (
                        f'{kind} "{name}" reaches {peak:.3g}, and fp16 ends at {FP16.largest:.0f}'
                    )
    return None


def _in_fp16(reference: Reference, names: set[str]) -> Reference:
    narrow = {name: reference.inputs[name].astype(np.float16) for name in names}
    return Reference(reference.inputs | narrow, reference.expected)


def unstable_outputs(graph: GraphProto) -> UnstableOutputs:
    def after(operators: frozenset[str]) -> tuple[str, ...]:
        reached = downstream(graph, lambda node: node.op_type in operators)
        return tuple(output.name for output in graph.output if output.name in reached)

    return UnstableOutputs(random=after(RANDOM), ranked=after(RANKING), counted=after(COUNTING))
