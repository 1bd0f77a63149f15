"""The gate's first check, which any host can make: of a converted graph against the original."""

import functools
import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, starmap, zip_longest
from pathlib import Path

import numpy as np
import onnx_ir as ir
from msgspec import structs

from trtd.base.accuracy import Criteria
from trtd.base.precisions import MASK_BELOW, PRECISIONS
from trtd.compiler.graph.normalisation import load_model, normalise
from trtd.compiler.graph.session import CannotLoadGraph, CannotRunGraph, Session
from trtd.compiler.graph.storage import read_model
from trtd.compiler.graph.structure import name_of, walk
from trtd.compiler.passes import fixed as fixed_pass
from trtd.compiler.passes.base import Context
from trtd.compiler.precision.halves import FP16, half_of
from trtd.compiler.precision.halving import exemptions_used
from trtd.compiler.samples.dataset import Case
from trtd.compiler.verify.comparison import Answers, Comparison, Outputs, compare
from trtd.compiler.verify.emulation import make_runnable, narrowed, without_steps
from trtd.compiler.verify.oracle import CaseSpec, Oracle, Reference, enough_of
from trtd.compiler.verify.overflow import OverflowCheck
from trtd.compiler.verify.references import References, not_finite, rows_of
from trtd.compiler.verify.stages import with_weights_ready
from trtd.compiler.verify.verdicts import EngineCases, GateResult, result_of
from trtd.runtime import parent_link

_GIVE_SAMPLES = 'Give it real inputs, with verify = { data = "samples.npz" } under [build]'
_UNCHECKED = "To accept it unchecked, set verify.min_agreement = 0"
# Inputs that draw one certain answer, or no box, lost up to thirty times less than real ones.
_UNTELLING_FACTOR = 50
_LARGE = FP16.largest / 64
_MOST_EXTREME_CASES = 16


class _Failed(Exception):
    """The message is the gate's error, and `cure` is as in its result."""

    def __init__(self, error: str, cure: Sequence[str] = ()) -> None:
        super().__init__(error)
        self.cure = list(cure)


def check_graph(
    original: Path,
    converted: Path | None,
    samples: Path,
    spec: CaseSpec,
    criteria: Criteria,
    *,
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
    has_halves = any(half_of(name_of(value)) for value in made)
    with Oracle.of(original, fixed, keep_fp32) as oracle:
        try:
            references = References(oracle, spec, criteria, engine_runs, measures=has_halves)
        except CannotRunGraph as error:
            why = f"ONNX Runtime gives no reference: {error}"
            return _unchecked(
                why, criteria, bool(candidate), not isinstance(error, CannotLoadGraph)
            )
        check = _Check(oracle, references, criteria, candidate, samples if engine_runs else None)
        try:
            if not candidate:
                return check.of_original()
            measured = oracle if has_halves else None
            if measured and fixed and any(n.op_type == "If" for n in walk(oracle.model.graph)):
                oracle.close()
                measured = _folded(original, fixed, keep_fp32)
            return check.of(candidate, measured, keep_fp32, headroom)
        except _Failed as failure:
            return GateResult(str(failure), references.notes, None, failure.cure)


def _unchecked(why: str, criteria: Criteria, is_converted: bool, samples_help: bool) -> GateResult:
    """A graph that is built as it came has nothing to prove."""
    if not is_converted or criteria.accepts_anything:
        return GateResult(None, [f"accuracy was not checked, since {why}"], None)
    cure = _GIVE_SAMPLES if samples_help else "Remove the settings that convert it"
    error = f"the {criteria.precision} graph cannot be checked, since {why}. {cure}. {_UNCHECKED}."
    return GateResult(error, [], None)


class _Check:
    """Runs each case once: for the engine, for overflow and for the comparison."""

    def __init__(
        self,
        oracle: Oracle,
        references: References,
        criteria: Criteria,
        candidate: ir.Model | None,
        folder: Path | None,
    ) -> None:
        self._oracle, self._references, self._criteria = oracle, references, criteria
        self._written = EngineCases(folder) if folder else None
        graph, own = oracle.model.graph, (candidate or oracle.model).graph
        self._inputs = narrowed(own.inputs, graph.inputs)
        self._outputs = narrowed(own.outputs, graph.outputs)
        self._notes: list[str] = []
        self._read = 0

    def of_original(self) -> GateResult:
        references = self._references
        deque(map(self._take, chain(references.first, references.rest())), maxlen=0)
        return GateResult(None, self._finish(), None)

    def of(
        self, candidate: ir.Model, measured: Oracle | None, keep_fp32: Sequence[str], headroom: bool
    ) -> GateResult:
        references, criteria = self._references, self._criteria
        first = list(map(self._take, references.first))
        make_runnable(candidate.graph, self._oracle.model.graph)

        def overflow(cases: list[Case]) -> list[Outputs]:
            return (
                self._overflow(measured, cases, candidate, keep_fp32, headroom) if measured else []
            )

        cases = [each.inputs for each in first] + references.other_branches()
        known = overflow(cases)[: len(first)]
        session = functools.cache(lambda: with_weights_ready(candidate))
        peaks = _Peaks(measured)

        def answers(reference: Reference, actual: Outputs | None = None) -> Answers:
            actual = actual or session().run(reference.inputs)
            return Answers(reference.expected, actual, reference.scores)

        try:
            head = list(starmap(answers, zip_longest(first, known)))
            rest = map(answers, map(peaks.watch, map(self._take, references.rest())))
            if smooth := self._without_steps(candidate):
                comparison = self._judged_in_steps(smooth, chain(head, rest))
            else:
                comparison = references.judge(head, rest)
        except CannotRunGraph as error:
            fault = f"the {criteria.precision} graph does not run where the original does: {error}"
            raise _Failed(f"{fault}. {PRECISIONS[criteria.precision].hint}.") from None
        session.cache_clear()
        if peaks.cases:
            overflow([*cases, *peaks.cases])
        # Before any fault of degree, since a search on such inputs would prove nothing either.
        why = self._doubt(comparison) if comparison.passes_at or not comparison.fault else None
        if why and (comparison.agreement is None or not criteria.accepts_anything):
            return _unchecked(why, criteria, is_converted=True, samples_help=True)
        notes = self._finish()
        return result_of(
            comparison, "graph", criteria, references.are_generated, references.count, notes
        )

    def _without_steps(self, candidate: ir.Model) -> Comparison | None:
        """Of 16 bits alone, in a graph that came with quantised activations.

        There the least rounding moves values by whole steps. That soon gives quantisation noise
        of the same size as the original's, but unlike it, and would hide any fault of the 16 bits.
        """
        if PRECISIONS[self._criteria.precision].is_quantised:
            return None
        if not (original := without_steps(self._oracle.model)):
            return None
        cases = [each.inputs for each in self._references.first]
        expected = list(map(Session(original).run, cases))
        actual = map(with_weights_ready(without_steps(candidate) or candidate).run, cases)
        return self._references.judge(list(map(Answers, expected, actual)))

    def _judged_in_steps(self, smooth: Comparison, answers: Iterable[Answers]) -> Comparison:
        """As it is written, such a graph need only meet int8's limits."""
        limits = structs.replace(self._criteria, precision="int8").limits(are_generated=False)
        found = compare(answers, limits, self._references.purposes, least_variation=0)
        return smooth if smooth.fault else found

    def _doubt(self, comparison: Comparison) -> str | None:
        """Why the comparison cannot show that the graph is right."""
        criteria, are_generated = self._criteria, self._references.are_generated
        inputs = "generated inputs" if are_generated else "the samples"
        if comparison.agreement is None:
            return f"{inputs} leave its outputs with nothing to compare"
        if not are_generated:
            return None
        if comparison.uncompared:
            return f'{inputs} leave output "{comparison.uncompared[0]}" with nothing to compare'
        if self._references.draw_one_answer:
            return f"{inputs} all draw the same answer from it"
        if comparison.untelling and PRECISIONS[criteria.precision].is_quantised:
            least = criteria.limits(are_generated).agreement or 0
            if 1 - _UNTELLING_FACTOR * (1 - comparison.agreement) < least:
                output = f'output "{comparison.untelling[0]}"'
                return f"{inputs} draw too few different answers from {output} to vouch for it"
        return None

    def _overflow(
        self,
        measured: Oracle,
        cases: list[Case],
        candidate: ir.Model,
        keep_fp32: Sequence[str],
        headroom: bool,
    ) -> list[Outputs]:
        """The candidate's outputs, if it could be probed."""
        harder = self._oracle.maker.harder(cases[0]) if self._references.are_generated else ()
        try:
            with measured:
                check = OverflowCheck(measured, cases, enough_of(harder, fewest=1))
            found = check.find(candidate, keep_fp32, headroom)
        except CannotRunGraph as error:
            self._notes.append(f"intermediate tensors were not checked for overflow: {error}")
            return []
        if found:
            setting = "precision" if self._criteria.precision == "fp16" else "fallback_precision"
            instead = f"{_GIVE_SAMPLES}, or use" if found.needs_samples else "Use"
            hint = "" if found.cure else f' {instead} {setting} = "fp32".'
            raise _Failed(f"{found.cause}.{hint}", found.cure or [])
        return check.outputs

    def _take(self, reference: Reference) -> Reference:
        """Checks the original's side of a case, and writes it down for the engine."""
        self._read += 1
        if not self._references.are_generated:
            parent_link.report(f"checking accuracy on sample {self._references.count}")
            if name := not_finite(reference.expected):
                raise _Failed(
                    f'the model itself gives NaN or infinity in output "{name}", on case '
                    f"{self._read} of its samples. Mend the model, or remove that sample."
                )
        sides = (
            ("input", self._inputs, reference.inputs),
            ("output", self._outputs, reference.expected),
        )
        for kind, names, arrays in sides:
            for name in sorted(names):
                if (large := arrays[name][FP16.too_large(arrays[name])]).size:
                    raise _Failed(
                        f'{kind} "{name}" reaches {np.abs(large).max():.3g}, and fp16 ends at '
                        f"{FP16.largest:.0f}. Remove io_precision."
                    )
        if self._references.are_generated or self._references.fits(reference.inputs):
            self._write(reference)
        return reference

    def _write(self, reference: Reference) -> None:
        if self._written:
            inputs, expected, scores = reference
            narrow = {name: inputs[name].astype(np.float16) for name in self._inputs}
            self._written.add(inputs | narrow, expected, scores, rows_of(inputs))

    def _finish(self) -> list[str]:
        """Returns the notes."""
        references = self._references
        are_generated, most = references.are_generated, references.count
        if self._written and not self._written.cases:
            misfit = "the sample data fits no shape of this profile, so the engine"
            try:
                for reference in references.generated():
                    self._write(reference)
                self._notes.append(f"{misfit} is checked on seeded inputs")
                are_generated, most = True, self._written.samples
            except CannotRunGraph as error:
                self._notes.append(f"{misfit} is not checked; seeded inputs fail too: {error}")
        if self._written:
            self._written.finish(references.purposes, are_generated, most)
        return [*references.notes, *dict.fromkeys(self._notes)]


class _Peaks:
    """Keeps the cases that drive some tensor highest, if that is anywhere near to overflowing."""

    def __init__(self, oracle: Oracle | None) -> None:
        self._oracle = oracle
        self._highest: dict[str, tuple[float, Case]] = {}

    def watch(self, reference: Reference) -> Reference:
        with suppress(CannotRunGraph):
            for name, found in (
                self._oracle.extremes(reference.inputs) if self._oracle else {}
            ).items():
                peak = max(found.high, -found.low if found.low > MASK_BELOW else 0)
                if math.inf > peak > self._highest.get(name, (_LARGE,))[0]:
                    self._highest[name] = peak, reference.inputs
        return reference

    @property
    def cases(self) -> list[Case]:
        ranked = sorted(self._highest.values(), key=lambda each: -each[0])
        return list({id(case): case for _, case in ranked}.values())[:_MOST_EXTREME_CASES]


def _folded(original: Path, fixed: Mapping[str, object], keep_fp32: Sequence[str]) -> Oracle:
    """Tensors are paired by name, and folding an If changes the names in its branch."""
    fixed_pass.apply(model := read_model(original), Context({"fixed": fixed}, None))
    normalise(model, keep_fp32)
    return Oracle(model)
