"""The gate's first check, which any host can make: of a converted graph against the original."""

from collections.abc import Mapping
from pathlib import Path

from onnx import GraphProto

from ..graphs import downstream
from ..operators import COUNTING, RANDOM, RANKING
from ..precision.fp16 import exemptions_used
from ..precision.model import Model
from ..precision.session import CannotRun, Session
from ..protocol import Range
from .comparison import compare
from .findings import CURES, Finding, Precision, finding_of, threshold
from .leeway import Leeway
from .overflow import OverflowCheck
from .reference import compute_references
from .rounding import round_every_node
from .samples import write_cases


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
) -> Finding:
    """Write the cases that the engine is to run, and compare `converted` with the original."""
    samples.mkdir(parents=True, exist_ok=True)
    candidate = Model.load(converted) if converted else None
    keep_fp32 = exemptions_used(candidate) if candidate else []
    model = Model.load(original, keep_fp32)
    try:
        references = compute_references(model, data, shapes, values)
    except CannotRun as error:
        note = f"accuracy was not checked, since ONNX Runtime gives no reference: {error}"
        return Finding(None, [note], None)

    leeway = _leeway(model.graph)
    write_cases(samples, references.for_engine, leeway)
    if candidate is None:
        return Finding(None, references.notes, None)

    cases = [reference.inputs for reference in references.for_graph]
    notes = list(references.notes)
    if precision == "fp16":
        round_every_node(candidate.graph)
        try:
            if overflow := OverflowCheck(model, cases).error(candidate, keep_fp32):
                return Finding(overflow, notes, None)
        except CannotRun as error:
            notes.append(f"intermediate tensors were not checked for overflow: {error}")
    try:
        session = Session(candidate)
        actual = [session.run(case) for case in cases]
    except CannotRun as error:
        fault = f"the {precision} graph does not run where the original does: {error}"
        return Finding(f"{fault}. {CURES[precision]}.", notes, None)
    expected = [reference.expected for reference in references.for_graph]
    verdict = compare(expected, actual, threshold(precision, min_cosine), leeway)
    return finding_of(verdict, f"the {precision} graph", precision, notes)


def _leeway(graph: GraphProto) -> Leeway:
    def after(operators: frozenset[str]) -> tuple[str, ...]:
        reached = downstream(graph, lambda node: node.op_type in operators)
        return tuple(output.name for output in graph.output if output.name in reached)

    return Leeway(random=after(RANDOM), ranked=after(RANKING), counted=after(COUNTING))
