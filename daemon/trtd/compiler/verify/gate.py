"""The gate's first check, which any host can make: of a converted graph against the original."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from trtd.base.precisions import PRECISIONS, Precision
from trtd.compiler.graph.normalisation import load_model, normalise
from trtd.compiler.graph.session import CannotRunGraph, Session
from trtd.compiler.graph.storage import read_model
from trtd.compiler.graph.structure import name_of, walk
from trtd.compiler.passes import fixed as fixed_pass
from trtd.compiler.passes.base import Context
from trtd.compiler.precision.halves import FP16, half_of
from trtd.compiler.precision.halving import exemptions_used
from trtd.compiler.samples.seeds import Ranges
from trtd.compiler.verify.emulation import make_runnable, narrowed
from trtd.compiler.verify.oracle import CaseSpec, Oracle, Reference, enough_of
from trtd.compiler.verify.overflow import OverflowCheck
from trtd.compiler.verify.verdicts import GateResult, result_of, threshold, write_cases

_UNCHECKED = "intermediate tensors were not checked for overflow"


def check_graph(
    original: Path,
    converted: Path | None,
    samples: Path,
    *,
    precision: Precision,
    data: Path | None,
    min_cosine: float | None,
    shapes: Ranges,
    values: Ranges,
    headroom: bool = False,
    engine_runs: bool = True,
    fixed: Mapping[str, object] = {},
) -> GateResult:
    """Write the cases that the engine is to run, and compare `converted` with the original.

    With `headroom`, a value that comes near to overflowing is a fault too, if it has a cure.
    """
    samples.mkdir(parents=True, exist_ok=True)
    candidate = load_model(converted) if converted else None
    keep_fp32 = exemptions_used(candidate) if candidate else []
    made = (value for node in walk(candidate.graph if candidate else ()) for value in node.outputs)
    can_overflow = any(half_of(name_of(value)) == FP16 for value in made)
    with Oracle.of(original, fixed, keep_fp32) as oracle:
        graph = oracle.model.graph
        try:
            references = oracle.references(
                CaseSpec(data, shapes, values), engine_runs, measures=can_overflow
            )
        except CannotRunGraph as error:
            note = f"accuracy was not checked, since ONNX Runtime gives no reference: {error}"
            return GateResult(None, [note], None)
        notes = list(references.notes)
        if candidate is None:
            write_cases(samples, references.for_engine, oracle.unstable)
            return GateResult(None, notes, None)

        inputs = narrowed(candidate.graph.inputs, graph.inputs)
        outputs = narrowed(candidate.graph.outputs, graph.outputs)
        if fault := _beyond_fp16(references.for_graph, inputs, outputs):
            return GateResult(f"{fault}. Remove io_precision.", notes, None)
        write_cases(samples, (_in_fp16(x, inputs) for x in references.for_engine), oracle.unstable)

        cases, check = [reference.inputs for reference in references.for_graph], None
        if can_overflow:
            harder = oracle.maker.harder(cases[0]) if references.are_seeded else ()
            measured = oracle
            if fixed and any(node.op_type == "If" for node in walk(graph)):
                oracle.close()
                measured = _folded(original, fixed, keep_fp32)
            try:
                with measured:
                    check = OverflowCheck(measured, cases, enough_of(harder, fewest=1))
            except CannotRunGraph as error:
                notes.append(f"{_UNCHECKED}: {error}")

    make_runnable(candidate.graph, graph)
    actual = None
    if check:
        try:
            if overflow := check.find(candidate, keep_fp32, headroom):
                setting = "precision" if precision == "fp16" else "fallback_precision"
                hint = "" if overflow.cure else f' Use {setting} = "fp32".'
                return GateResult(f"{overflow.cause}.{hint}", notes, None, overflow.cure or [])
            actual = check.outputs[: len(cases)]
        except CannotRunGraph as error:
            notes.append(f"{_UNCHECKED}: {error}")
    try:
        least = threshold(precision, min_cosine)
        comparison = oracle.judge(references.for_graph, actual or Session(candidate).run, least)
    except CannotRunGraph as error:
        fault = f"the {precision} graph does not run where the original does: {error}"
        return GateResult(f"{fault}. {PRECISIONS[precision].hint}.", notes, None)
    return result_of(comparison, f"the {precision} graph", precision, notes)


def _folded(original: Path, fixed: Mapping[str, object], keep_fp32: Sequence[str]) -> Oracle:
    """Tensors are paired by name, and folding an If changes the names in its branch."""
    fixed_pass.apply(model := read_model(original), Context({"fixed": fixed}, None))
    normalise(model, keep_fp32)
    return Oracle(model)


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
