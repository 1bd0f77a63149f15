"""The cases that the gate and the search judge on: the user's samples, or else generated ones."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice

import numpy as np
import onnx_ir as ir
from msgspec import structs

from trtd.base.accuracy import Criteria
from trtd.base.patterns import NOT_A_BATCH
from trtd.base.precisions import PRECISIONS
from trtd.compiler.graph.session import CannotLoadGraph, CannotRunGraph
from trtd.compiler.samples.dataset import Case, Dataset, least_batches
from trtd.compiler.samples.scenes import colour_axis, scenes_like
from trtd.compiler.samples.seeds import Ranges, Role
from trtd.compiler.verify.comparison import Answers, Comparison, Outputs, compare, size_of
from trtd.compiler.verify.measures import Purpose
from trtd.compiler.verify.oracle import CaseSpec, Oracle, Reference, enough_of, lengthened
from trtd.runtime.protocol import Range

_FIRST_CASES = 8
_FIRST_BYTES = 64 << 20  # Of inputs and outputs. Large cases need fewer to say as much.
# Of generated cases, where 16 bits are judged on the first alone.
_QUANTISED_CASES, _SMALL_MODEL_CASES = 16, 64
_SMALL_MODEL_BYTES, _SMALL_CASE_BYTES = 1 << 20, 16 << 10


class References:
    """The `first` are held in memory, and the `rest` are run as they are read.

    Raises `CannotRunGraph` if the original runs on no input at all.
    """

    def __init__(
        self,
        oracle: Oracle,
        spec: CaseSpec,
        criteria: Criteria,
        engine_runs: bool,
        measures: bool = False,
    ) -> None:
        """With `measures`, the oracle finds each case's `extremes` in the same run."""
        self._oracle, self._spec, self._measures = oracle, spec, measures
        self._criteria, self._engine_runs = criteria, engine_runs
        self._failures: dict[int, str] = {}  # By the number of the case.
        self._dataset = spec.data and Dataset.open(
            spec.data, oracle.maker.inputs, "the sample data"
        )
        self.first = _first_of(self._samples(islice(self._cases(), _FIRST_CASES)))
        self._read = len(self.first) + len(self._failures)
        self.are_generated = not self.first
        if self.are_generated:
            self._shapes, self.first = self._first_generated()
        self._count = sum(rows_of(each.inputs) for each in self.first)

    @property
    def count(self) -> int:
        """Of the samples that have been run."""
        if self.are_generated or not self._dataset:
            return self._count
        return min(self._count, self._dataset.count)  # The last batch is filled by repeating.

    @property
    def notes(self) -> list[str]:
        cause = next(iter(self._failures.values()), None)
        if self.are_generated and cause:
            return [
                f"the model does not run on the sample data, so seeded inputs were used: {cause}"
            ]
        if self.are_generated or not self._dataset:
            return ["accuracy was checked on seeded inputs only; set verify.data to use real ones"]
        notes = []
        if cause:
            cases = (
                f"{len(self._failures)} of the sample cases, from case {min(self._failures) + 1}"
            )
            notes.append(f"the original does not run on {cases}: {cause}")
        if self._dataset.count > (most := self._criteria.max_samples):
            used = f"the first {most} of {self._dataset.count} samples"
            notes.append(f"accuracy was checked on {used}; raise verify.max_samples to use more")
        return notes

    def rest(self, is_thorough: bool = False) -> Iterator[Reference]:
        """With `is_thorough`, there are generated ones even where the gate would take none."""
        others: Iterator[Reference]
        if self.are_generated:
            total = self._generated_count() or (2 * len(self.first) if is_thorough else 0)
            cases = islice(self._oracle.maker.seeded(self._shapes, self._spec.values), total)
            numbered = islice(enumerate(cases), min(len(self.first), _FIRST_CASES), None)
            others = (found for each in numbered if (found := self._tried(*each)))
        else:
            others = self._samples(islice(self._cases(), self._read, None))
        self._count = sum(rows_of(each.inputs) for each in self.first)
        for reference in others:
            self._count += rows_of(reference.inputs)
            yield reference

    @cached_property
    def purposes(self) -> dict[str, Purpose]:
        found = self._oracle.purposes(self._criteria.classes)
        are_real = not self.are_generated
        return {name: structs.replace(x, has_neighbours=are_real) for name, x in found.items()}

    def judge(self, first: Sequence[Answers], rest: Iterable[Answers] = ()) -> Comparison:
        limits = self._criteria.limits(self.are_generated)
        found = compare(chain(first, rest), limits, self.purposes, least_variation=0)
        if rest and self._criteria.is_fitted and not self.are_generated and not found.fault:
            unseen = self.judge(first)
            return unseen if unseen.fault else found
        return found

    @property
    def draw_one_answer(self) -> bool:
        """The first cases differ, and nothing in the original's outputs does."""
        inputs = [each.inputs for each in self.first]
        return _all_same([{**x.expected, **x.scores} for x in self.first]) and not _all_same(inputs)

    def fits(self, case: Case) -> bool:
        return self._spec.fits(case)

    def other_branches(self) -> list[Case]:
        """Samples that all take one branch say nothing of overflow in another."""
        return [] if self.are_generated else [x.inputs for x in self._varied(self.first[0].inputs)]

    def generated(self) -> list[Reference]:
        """They fit the profile, as samples may not."""
        return self.first if self.are_generated else self._first_generated()[1]

    def _cases(self) -> Iterator[tuple[int, Case]]:
        if not self._dataset:
            return
        shapes, most, count = self._spec.shapes, self._criteria.max_samples, 0
        for number, case in enumerate(self._dataset.cases(least_batches(shapes), shapes)):
            if count >= most and self._dataset.count > most:
                return
            count += rows_of(case)
            yield number, case

    def _samples(self, cases: Iterable[tuple[int, Case]]) -> Iterator[Reference]:
        for number, case in cases:
            try:
                yield self._oracle.reference(case, self._measures)
            except CannotRunGraph as error:
                self._failures[number] = str(error)

    def _generated_count(self) -> int:
        """0 if the first are all."""
        (inputs, expected, _), *_ = self.first
        is_small = size_of(inputs, expected) <= _SMALL_CASE_BYTES
        if is_small and self._oracle.weight_bytes <= _SMALL_MODEL_BYTES:
            return _SMALL_MODEL_CASES
        is_quantised = PRECISIONS[self._criteria.precision].is_quantised
        return min(_QUANTISED_CASES, 3 * len(self.first)) if is_quantised else 0

    def _first_generated(self) -> tuple[Ranges, list[Reference]]:
        # A second item of a batch says no more of a graph than a second case does. An engine's
        # kernels may differ with the batch.
        graph, shapes = self._oracle.model.graph, self._spec.shapes
        least = shapes if self._engine_runs else _with_least_batch(graph, shapes)
        # Axes may depend on each other in ways that only opt or min is known to suit.
        at_min: Ranges = {name: {**each, "opt": each["min"]} for name, each in shapes.items()}
        for tried in (lengthened(least), at_min if shapes == lengthened(least) else shapes):
            with suppress(CannotRunGraph):
                return tried, self._generated_at(tried)
        return shapes, self._generated_at(shapes)

    def _generated_at(self, shapes: Ranges) -> list[Reference]:
        # The second is the first with padding.
        seeded = enough_of(self._oracle.maker.seeded(shapes, self._spec.values), fewest=2)
        cases = enumerate(islice(seeded, _FIRST_CASES))
        first = self._generated(*next(cases))
        found = _first_of(chain([first], filter(None, (self._tried(*each) for each in cases))))
        return found + self._varied(first.inputs)

    def _varied(self, like: Case) -> list[Reference]:
        found = []
        for case in filter(self.fits, self._oracle.maker.varied(like)):
            with suppress(CannotRunGraph):
                found.append(self._oracle.reference(case, self._measures))
        return [each for each in found if not not_finite(each.expected)]

    def _tried(self, number: int, case: Case) -> Reference | None:
        with suppress(CannotRunGraph):
            return self._generated(number, case)
        return None

    def _generated(self, number: int, case: Case) -> Reference:
        """The first form of the case that lies in the model's domain, or else that runs at all."""
        ran, failure = None, None
        for form in self._forms(number, case):
            try:
                reference = self._oracle.reference(form, self._measures)
            except CannotLoadGraph:
                raise
            except CannotRunGraph as error:
                failure = failure or error
                continue
            if not not_finite(reference.expected):
                return reference
            ran = ran or reference
        if not ran:
            raise failure or CannotRunGraph("no input could be made up")
        return ran

    def _forms(self, number: int, case: Case) -> Iterator[Case]:
        maker = self._oracle.maker
        axes = {
            name: colour_axis(x) for name, x in case.items() if maker.roles[name] is not Role.MASK
        }

        def with_scenes(is_normalised: bool) -> Case:
            given = dict(case)
            for seed, (name, axis) in enumerate(axes.items(), number * len(case)):
                if axis:
                    made = scenes_like(
                        case[name], axis, seed, is_normalised or maker.peaks.is_far(name)
                    )
                    given[name] = np.asarray(maker.peaks.placed(name, made), made.dtype)
            return given

        if any(axes.values()) and number % 4 != 1:
            yield with_scenes(is_normalised=True)
        elif number % 3 == 2:
            # Of both signs, and hardly larger: a wider spread would make each error look small.
            wide = next(maker.wider(case, left=case))
            yield {
                n: x if wide[n] is x else np.asarray(2 * x - 1, x.dtype) for n, x in case.items()
            }
        yield (case := with_scenes(is_normalised=False))
        # Zero is no divisor, and a count or a length may have to suit another input.
        free = [x for x in maker.inputs if x.dtype.kind in "iu" and x.name not in self._spec.values]
        if counts := [x.name for x in free if maker.roles[x.name] in (Role.INTEGERS, Role.BOUNDED)]:
            yield case | {name: np.asarray(case[name] + 1, case[name].dtype) for name in counts}
        if free:
            shapes = {name: values.shape for name, values in case.items()}
            yield case | {each.name: maker.plain(each, shapes) for each in free}
        yield from filter(self.fits, maker.varied(case))


def not_finite(outputs: Outputs) -> str | None:
    """An output with NaN or infinity. Among finite values, minus infinity is a mask."""
    for name, values in outputs.items():
        if values.dtype.kind == "f" and values.size and not np.isfinite(values.max()):
            return name
    return None


def _all_same(cases: Sequence[Outputs]) -> bool:
    return all(np.array_equal(x, other[name]) for other in cases for name, x in cases[0].items())


def _first_of(references: Iterable[Reference]) -> list[Reference]:
    first, size = [], 0
    for each in references:
        first.append(each)
        if (size := size + size_of(each.inputs, each.expected)) >= _FIRST_BYTES:
            break
    return first


def rows_of(case: Case) -> int:
    return min((len(values) for values in case.values() if values.ndim > 1), default=1) or 1


def _with_least_batch(graph: ir.Graph, shapes: Ranges) -> Ranges:
    """A first axis may also count steps or points, and a sum over those grows with it."""
    firsts = {value.name: _first_axis(value) for value in graph.inputs}
    kept = set(map(_first_axis, graph.outputs))

    def least(name: str, given: Range) -> Range:
        axis = firsts.get(name, "")
        is_batch = "batch" in axis.lower() or (
            len(given["opt"]) > 3 and not NOT_A_BATCH.search(axis)
        )
        if not axis or not is_batch or kept != {axis}:
            return given
        return {**given, "opt": [max(given["min"][0], 1), *given["opt"][1:]]}

    return {name: least(name, given) for name, given in shapes.items()}


def _first_axis(value: ir.Value) -> str:
    """Its name, if it has one."""
    size = next(iter(value.shape or ()), None)
    return size.value or "" if isinstance(size, ir.SymbolicDim) else ""
