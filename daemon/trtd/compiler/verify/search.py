"""Meets the gate's limits by keeping the fewest layers in the higher precision.

The parts of a graph are numbers, in running order. They are ranked by the harm that each does
alone. The shortest passing run of that ranking is then thinned, so that no part is left that could
be dropped. Nothing is left to chance.
"""

import functools
import time
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from trtd.base.accuracy import Criteria, Limits
from trtd.base.precisions import PRECISIONS
from trtd.compiler.graph.session import CannotRunGraph
from trtd.compiler.precision.halves import BF16, HALVES
from trtd.compiler.precision.halving import raise_for_bf16, raise_for_own_scales, to_half
from trtd.compiler.precision.interface import narrow_interface
from trtd.compiler.precision.layers import format_of
from trtd.compiler.precision.quantisation import Quantisation
from trtd.compiler.samples.dataset import Case
from trtd.compiler.verify.comparison import Answers, Comparison, Outputs
from trtd.compiler.verify.emulation import (
    Part,
    Switchable,
    make_runnable,
    with_layer_switches,
    with_node_switches,
)
from trtd.compiler.verify.oracle import CaseSpec, Oracle, Reference, enough_of
from trtd.compiler.verify.references import References, rows_of
from trtd.compiler.verify.stages import with_weights_ready
from trtd.compiler.verify.verdicts import GateResult

Parts = frozenset[int]

_MOST_WEIGHTS = 0.5
# The share of the allowed error to aim for. Each is tried if the last fell short when judged.
_AIMS = (0.99, 0.9, 0.75, 0.6, 0.4, 0.2)
_WORST_HARM = 1e12
_MOST_SEARCHED = 16  # Cases that each trial runs.

_FEWEST_HELD_OUT = 2  # One sample says too little.
_MOST_GROUPS = 48  # Beyond this, neighbours are ranked together.
_MOST_THINNINGS = 128


class _OutOfTime(Exception):
    pass


class _Conversion(NamedTuple):
    higher: str  # The precision that a part is kept in.
    noun: str
    switchable: Switchable
    apply: Callable[[ir.Model, list[str]], object]
    kept: Parts = frozenset()  # For another profile of the same plan.


def search_graph(
    original: Path,
    *,
    settings: Mapping[str, Any],
    calibration: Path | None,
    spec: CaseSpec,
    criteria: Criteria,
    seconds: float,
    engine_runs: bool = True,
) -> GateResult:
    """The `cure`, with a note on it, or else an error that says why there is none.

    The error `is_inaccurate` if something other than the searched parts seems to cause it.
    Time that runs out never shortens the search, so a cure is the same on any host.
    """
    deadline = time.monotonic() + seconds
    try:
        with Oracle.of(original, {}, settings["keep_fp32"]) as oracle:
            references = References(oracle, spec, criteria, engine_runs)
        with oracle:
            return _Search(
                model := oracle.model.clone(),
                references,
                references.first[: len(list(enough_of((x.inputs for x in references.first), 2)))],
                _prepare(model, settings, calibration),
                criteria,
                bool(settings.get("io_precision")),
                deadline,
            ).run()
    except CannotRunGraph as error:
        return _failure(f"The search for layers to keep in a higher precision cannot run: {error}.")
    except _OutOfTime:
        return _failure(
            f"The search for layers to keep in a higher precision was stopped after {seconds:g}s; "
            "raise precision_search_timeout to let it finish."
        )


def _prepare(model: ir.Model, settings: Mapping[str, Any], data: Path | None) -> _Conversion:
    precision, keep_fp32 = settings["precision"], settings["keep_fp32"]
    if PRECISIONS[precision].is_quantised:
        quantisation = Quantisation(model, format_of(precision), settings, data)
        higher = quantisation.fallback.name if quantisation.fallback else "fp32"
        switchable = with_layer_switches(model, quantisation)
        names = settings.get("kept_in_fallback", ())
        kept = frozenset(n for n, part in enumerate(switchable.parts) if part.name in names)
        return _Conversion(higher, "layers", switchable, quantisation.apply, kept)
    if (half := HALVES[precision]) is BF16:
        raise_for_bf16(model)
    raise_for_own_scales(model, half)
    return _Conversion(
        "fp32",
        "nodes",
        with_node_switches(model, keep_fp32, half),
        lambda copy, names: to_half(copy, [*keep_fp32, *names], half),
    )


@dataclass
class _Search:
    model: ir.Model  # The original, at the opset that the conversion needs.
    references: References
    searched: list[Reference]
    conversion: _Conversion
    criteria: Criteria
    has_narrow_interface: bool
    deadline: float

    def __post_init__(self) -> None:
        self._places = set(range(len(self.searched)))

    def run(self) -> GateResult:
        parts, (higher, noun) = self.conversion.switchable.parts, self.conversion[:2]
        limits = self.criteria.limits(self.references.are_generated)
        goal = f"cosine {limits.cosine} and agreement {limits.agreement:g}"
        weights = [sum(part.weights.values()) for part in parts]
        strain = functools.cache(functools.partial(self._strain, limits, self.searched))
        # An order needs fewer cases than a verdict does.
        half = self.searched[: max(len(self.searched) // 2, 2)]
        roughly = functools.partial(self._strain, limits, half)
        ranking, judged = None, dict[Parts, Comparison]()
        for aim in _AIMS:

            def passes(kept: Parts, aim: float = aim) -> bool:
                return strain(kept) <= aim

            kept: Parts = frozenset()
            if not passes(kept):
                ranking = ranking or Ranking(len(parts), roughly)
                kept = fewest(ranking.by_harm(), passes)
                if _share(parts, kept) > _MOST_WEIGHTS:
                    lighter = fewest(ranking.by_harm_per_weight(weights), passes)
                    kept = min(kept, lighter, key=functools.partial(_share, parts))
            new, kept = kept - self.conversion.kept, kept | self.conversion.kept
            share = _share(parts, kept)
            count = f"{len(kept)} of {len(parts)} {noun} ({share:.0%} of the weights)"
            if share > _MOST_WEIGHTS:
                return _failure(
                    f"To reach {goal}, {count} would have to stay in {higher}, "
                    "and trtd does not spare most of the weights."
                )
            if kept in judged:
                continue
            searched = len(self.searched)
            found = judged[kept] = self._judge(_names(parts, kept))
            if new and not found.fault:
                note = f"{count} stay in {higher} to reach {goal}; {self._proof(searched)}"
                return GateResult(None, [note], found.cosine, _names(parts, new))
            if len(self.searched) > searched:
                strain.cache_clear()
        why = f"No choice of {noun} to keep in {higher} helps."
        if fault := judged[next(reversed(judged))].fault:
            why = f"Keeping {noun} in {higher} was not enough: {fault}."
        return GateResult(why, [], None, is_inaccurate=True)

    def _proof(self, searched: int) -> str:
        inputs = "seeded inputs" if self.references.are_generated else "samples"
        others = self.references.count - sum(rows_of(x.inputs) for x in self.searched[:searched])
        if others < _FEWEST_HELD_OUT:
            return f"there were too few {inputs} to judge that on others than those searched"
        return f"that holds with {others} other {inputs} than those searched"

    def _strain(self, limits: Limits, cases: list[Reference], kept: Parts) -> float:
        run = functools.partial(self.conversion.switchable.run, kept=kept | self.conversion.kept)
        found = self.references.judge(list(self._answers(run, cases)))
        return min(found.strain(limits), _WORST_HARM)

    def _judge(self, names: list[str]) -> Comparison:
        """On the graph that would be built, and every case. The worst are searched from now on."""
        self.conversion.apply(candidate := self.model.clone(), names)
        if self.has_narrow_interface:
            narrow_interface(candidate.graph)
        make_runnable(candidate.graph, self.model.graph)
        run, references = with_weights_ready(candidate).run, self.references
        first = list(self._answers(run, references.first))
        found = references.judge(first, self._answers(run, references.rest(is_thorough=True)))
        if not found.fault and references.are_generated:  # The gate may take only these.
            alone = references.judge(first)
            found = alone if alone.fault else found
        if found.fault and len(self.searched) < _MOST_SEARCHED:
            self.searched += self._unsearched(found.worst_cases)
        return found

    def _unsearched(self, places: Collection[int]) -> list[Reference]:
        """Of the cases at these places among all."""
        cases = chain(self.references.first, self.references.rest(is_thorough=True))
        wanted = set(places) - self._places
        self._places |= wanted
        found = islice(enumerate(cases), max(wanted, default=-1) + 1)
        return [case for place, case in found if place in wanted]

    def _answers(
        self, run: Callable[[Case], Outputs], cases: Iterable[Reference]
    ) -> Iterator[Answers]:
        for inputs, expected, scores in cases:
            if time.monotonic() > self.deadline:
                raise _OutOfTime
            yield Answers(expected, run(inputs), scores)


def _names(parts: Sequence[Part], kept: Parts) -> list[str]:
    return [parts[index].name for index in sorted(kept)]


def _share(parts: Sequence[Part], kept: Parts) -> float:
    """Of the weights that the precision converts, or of the parts if they have none."""
    sizes = {name: size for part in parts for name, size in part.weights.items()}
    if not sizes:
        return len(kept) / max(len(parts), 1)
    names = {name for index in kept for name in parts[index].weights}
    return sum(sizes[name] for name in names) / sum(sizes.values())


def _failure(why: str) -> GateResult:
    return GateResult(why, [], None)


class Ranking:
    def __init__(self, count: int, harm: Callable[[Parts], float]) -> None:
        """`harm` measures the graph with the given parts kept."""
        groups, everything = min(count, _MOST_GROUPS), frozenset(range(count))
        runs = (range(count * n // groups, count * (n + 1) // groups) for n in range(groups))
        self._harms = {group: harm(everything.difference(group)) for group in runs}

    def by_harm(self) -> list[range]:
        return sorted(self._harms, key=lambda group: -self._harms[group])

    def by_harm_per_weight(self, weights: Sequence[int]) -> list[range]:
        def density(group: range) -> float:
            return self._harms[group] / (1 + sum(weights[part] for part in group))

        return sorted(self._harms, key=density, reverse=True)


def fewest(ranked: Sequence[range], passes: Callable[[Parts], bool]) -> Parts:
    """All of them, if no fewer pass."""

    def first(count: int) -> Parts:
        return frozenset(part for group in ranked[:count] for part in group)

    count = bisect_left(range(len(ranked)), True, key=lambda count: passes(first(count)))
    kept, doubtful = first(count), list(ranked[:count])
    for _ in range(_MOST_THINNINGS):
        if not doubtful:
            break
        group = doubtful.pop()
        if passes(fewer := kept.difference(group)):
            kept = fewer
        elif middle := len(group) // 2:
            doubtful += [group[:middle], group[middle:]]
    return kept
