"""Judges outputs against the original's, by their cosine and by their agreement.

Cases are taken a group at a time, so any number of them fits in memory. Needs only NumPy.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from trtd.base.accuracy import Limits
from trtd.base.precisions import MASK_BELOW
from trtd.compiler.verify import measures
from trtd.compiler.verify.boxes import Detector, find_detector, of_boxes, of_every_box, of_faded
from trtd.compiler.verify.cosine import Channel, Pair, cosine, worst_channel
from trtd.compiler.verify.measures import Measure, Purpose
from trtd.compiler.verify.measures import Outputs as Outputs
from trtd.runtime.arrays import Array

# One channel, or one sample, is noisier than the whole, so it may be this many times as far from 1.
_PART_FACTOR = 6
# Made-up inputs may hardly move an output, and then a kernel's own rounding would look large.
LEAST_VARIATION = 0.03
NO_SCORES: Outputs = MappingProxyType({})
_GROUP_BYTES = 64 << 20
_WORST_CASES = 4


class Answers(NamedTuple):
    """To one case."""

    expected: Outputs
    actual: Outputs
    scores: Outputs = NO_SCORES  # The original's, that its labels were chosen from.


@dataclass(frozen=True)
class Comparison:
    fault: str | None = None
    passes_at: Limits | None = None  # The highest limits that it meets, if any would do.
    cosine: float | None = None  # The lowest of any whole output.
    agreement: float | None = None  # From 0 to 1. None if nothing was compared.
    summary: str = ""
    notes: tuple[str, ...] = ()
    worst_cases: tuple[int, ...] = ()
    # Outputs in which these cases would show only a gross fault, and none at all.
    untelling: tuple[str, ...] = ()
    uncompared: tuple[str, ...] = ()

    def strain(self, limits: Limits) -> float:
        """The share of the allowed error that it takes. It fails above 1."""
        if not self.passes_at:
            return math.inf if self.fault else 0.0
        pairs = zip(self.passes_at, limits, strict=True)
        return max((1 - a) / max(1 - b, 1e-12) for a, b in pairs if a is not None and b is not None)


class _Unlike(Exception):
    """No limit would let it pass."""

    def __init__(self, fault: str, case: int) -> None:
        super().__init__(fault)
        self.case = case


@dataclass
class _Output:
    """What is known so far of one output."""

    name: str
    purpose: Purpose
    cosine: float | None = None
    channel: Channel | None = None
    measures: dict[str, tuple[Measure, list[int]]] = field(default_factory=dict)  # And its cases.
    notes: dict[str, None] = field(default_factory=dict)
    has_values: bool = False  # That are finite, and more than a list's padding.
    has_places: bool = False
    has_boxes: bool = False

    @property
    def subject(self) -> str:
        return f'output "{self.name}"'

    def add(self, found: Iterable[Measure], cases: list[int]) -> None:
        for measure in found:
            if known := self.measures.get(kind := measure.wording):
                known[0].add(measure)
                known[1].extend(cases)
            else:
                self.measures[kind] = measure, list(cases)

    @property
    def is_blank(self) -> bool:
        """An output that is empty by its shape alone has nothing to get wrong."""
        return (self.has_places or self.purpose.is_counted) and not self.has_values

    def note(self, text: str) -> None:
        self.notes[f"{self.subject} {text}"] = None

    @property
    def least_cosine(self) -> float:
        """The highest `min_cosine` that it meets."""
        whole = 1.0 if self.cosine is None else self.cosine
        return min(whole, _whole_for(self.channel.similarity)) if self.channel else whole

    @property
    def agreement(self) -> float:
        return min((_agreement(measure) for measure, _ in self.measures.values()), default=1.0)

    def cosine_fault(self, least: float) -> str:
        fact = f"{self.subject} has cosine {self.cosine:.6f}"
        if not self.channel or (self.cosine or 0) < least:
            return f"{fact}, below {least}"
        return (
            f"{fact} as a whole, but channel {self.channel.index} of axis {self.channel.axis} "
            f"scores {self.channel.similarity:.4f}, below {_part_for(least):g}"
        )

    def agreement_fault(self, least: float) -> str:
        measure, cases = next(x for x in self.measures.values() if _agreement(x[0]) < least)
        fact = f"{self.subject} has agreement {self.agreement:.4f}, below {least:g}"
        if 1 - measure.loss >= least:
            fact += f", because of case {cases[int(np.argmax(measure.worst))] + 1}"
        return f"{fact}: {measure.phrase}"


def compare(
    cases: Iterable[Answers],
    limits: Limits,
    purposes: Mapping[str, Purpose],
    least_variation: float = LEAST_VARIATION,
) -> Comparison:
    """An output counts as varying by `least_variation` of its size, at least."""
    outputs = {name: _Output(name, purpose) for name, purpose in purposes.items()}
    detector = None
    try:
        for group in _groups(cases):
            detector = detector or find_detector([x.expected for x in group.values()], purposes)
            _add_group(outputs, group, detector, least_variation)
    except _Unlike as unlike:
        return Comparison(str(unlike), agreement=0.0, worst_cases=(unlike.case,))
    notes = tuple(note for each in outputs.values() for note in each.notes)
    if not (judged := [each for each in outputs.values() if each.measures]):
        return Comparison(notes=notes, uncompared=tuple(outputs))

    by_cosine = min(judged, key=lambda each: each.least_cosine)
    by_agreement = min(judged, key=lambda each: each.agreement)
    agreement, fault = by_agreement.agreement, None
    if limits.agreement is None:
        least = _part_for(limits.cosine)
        passes_at = Limits(min(by_cosine.least_cosine, _whole_for(agreement)))
    else:
        least, passes_at = limits.agreement, Limits(by_cosine.least_cosine, agreement)
    if by_cosine.least_cosine < limits.cosine:
        fault = by_cosine.cosine_fault(limits.cosine)
    elif agreement < least - 1e-12:
        fault = by_agreement.agreement_fault(least)
    return Comparison(
        fault,
        passes_at,
        min((each.cosine for each in judged if each.cosine is not None), default=None),
        agreement,
        _summary(judged),
        notes,
        _worst_cases(judged),
        tuple(each.name for each in judged if not _first(each).is_telling),
        tuple(name for name, each in outputs.items() if each.is_blank),
    )


def size_of(*tensors: Outputs) -> int:
    return sum(values.nbytes for each in tensors for values in each.values())


def _groups(cases: Iterable[Answers]) -> Iterator[dict[int, Answers]]:
    """By the number of each case."""
    group, size = {}, 0
    for index, case in enumerate(cases):
        group[index] = case
        if (size := size + size_of(*case)) >= _GROUP_BYTES:
            yield group
            group, size = {}, 0
    if group:
        yield group


def _add_group(
    outputs: Mapping[str, _Output],
    group: Mapping[int, Answers],
    detector: Detector | None,
    least_variation: float,
) -> None:
    pairs = {name: _pairs(output, group) for name, output in outputs.items()}
    judged = _add_boxes(outputs[detector.boxes], group, pairs, detector) if detector else []
    for name, output in outputs.items():
        purpose, cases, same = output.purpose, list(pairs[name]), list(pairs[name].values())
        if name not in judged and purpose.is_counted:
            output.add([_of_counts(name, group.values())], list(group))
        if not cases:
            continue
        if not (are_labels := _are_labels(purpose, same[0][0])):
            same = _add_cosine(output, same)
        if output.has_boxes and not (detector and detector.score_columns):
            output.channel = None  # Its channels are boxes, most of which nobody reads.
        if name in judged:
            continue
        if are_labels:
            known = (group[case].scores for case in cases)
            scores = [each[purpose.chosen_by] for each in known if purpose.chosen_by in each]
            output.add([measures.of_labels(same, purpose, scores)], cases)
        else:
            output.add(measures.of_reals(same, purpose, least_variation), cases)


def _add_boxes(
    output: _Output,
    group: Mapping[int, Answers],
    pairs: Mapping[str, Mapping[int, Pair]],
    detector: Detector,
) -> list[str]:
    """Returns the outputs that this has judged. A list of detections is judged as a whole."""
    is_list = output.purpose.is_ranked or output.purpose.is_counted
    sides = [x.expected for x in group.values()], [x.actual for x in group.values()]
    output.add([boxes := of_boxes(detector, *sides, is_cut=is_list)], list(group))
    output.has_boxes = True
    if is_list:
        return detector.outputs
    own = pairs[output.name]
    if own and detector.score_columns:
        output.add([of_faded(detector, own.values())], list(own))
        columns = detector.columns(own)
        output.add(
            measures.of_reals(list(columns.values()), Purpose(), LEAST_VARIATION), list(columns)
        )
    elif own and not boxes.is_telling:
        output.add([of_every_box(detector, own.values())], list(own))
    return [output.name]


def _pairs(output: _Output, group: Mapping[int, Answers]) -> dict[int, Pair]:
    """Of the cases in which both sides have values of one shape, made finite."""
    pairs, purpose = {}, output.purpose
    for index, case in group.items():
        if output.name not in case.actual:
            raise _Unlike(f"{output.subject} is missing", index)
        expected, actual = case.expected[output.name], case.actual[output.name]
        may_differ = purpose.is_counted and expected.ndim == actual.ndim
        if expected.shape != actual.shape and not may_differ:
            shapes = f"{list(actual.shape)}, not {list(expected.shape)}"
            raise _Unlike(f"{output.subject} has shape {shapes}", index)
        is_listed = purpose.may_be_boxes and (purpose.is_ranked or expected.ndim == 3)
        output.has_places |= expected.size > 0
        output.has_values = output.has_values or bool(
            (expected if is_listed else np.isfinite(expected)).any()
        )
        if expected.shape == actual.shape and expected.size:
            pairs[index] = expected, actual
            if not _are_labels(purpose, expected):
                pairs[index] = _finite(output, expected, actual, index)
    return pairs


def _are_labels(purpose: Purpose, values: Array) -> bool:
    return bool(purpose.chosen_by) or (purpose.kind != "values" and values.dtype.kind != "f")


def _finite(output: _Output, expected: Array, actual: Array, index: int) -> Pair:
    expected, actual = (
        x.astype(np.promote_types(x.dtype, "f4"), copy=False) for x in (expected, actual)
    )
    # Where both sides hold a mask, its size would drown everything else.
    masked = (expected <= MASK_BELOW) & (actual <= -1e4) & (expected == expected.min())
    compared = np.isfinite(expected) & ~masked
    if not np.isfinite(actual[compared]).all():
        fault = f"has infinities or NaN in case {index + 1}, where the original has none"
        raise _Unlike(f"{output.subject} {fault}", index)
    if compared.all():  # An output may be too large to copy for nothing.
        return expected, actual
    if not (compared | masked).all():
        output.note("has infinities or NaN in the original, which were not compared")
    filler = expected[compared].min(initial=0) if output.purpose.kind == "scores" else 0
    return np.where(compared, expected, filler), np.where(compared, actual, filler)


def _add_cosine(output: _Output, pairs: list[Pair]) -> list[Pair]:
    """Returns the pairs, sorted along the axis that suits them best if they are ranked."""
    orders = [pairs]
    for axis in range(pairs[0][0].ndim if output.purpose.is_ranked else 0):
        orders.append([(np.sort(one, axis), np.sort(other, axis)) for one, other in pairs])
    found = [_Output(output.name, output.purpose, cosine(x), worst_channel(x)) for x in orders]
    best = max(range(len(found)), key=lambda index: round(found[index].least_cosine, 5))
    if best:
        output.note("is ranked, and was compared in any order")
    new = found[best]
    output.cosine = min(x for x in (output.cosine, new.cosine) if x is not None)
    channels = filter(None, (output.channel, new.channel))
    output.channel = min(channels, key=lambda each: each.similarity, default=None)
    return orders[best]


def _of_counts(name: str, cases: Iterable[Answers]) -> Measure:
    """A near tie may give one result more or less."""
    measure = Measure("as many results in {same} of {count} cases")
    for case in cases:
        sizes = zip(case.expected[name].shape, case.actual[name].shape, strict=False)
        shares = (max(abs(one - other) - 1, 0) / max(one, other, 1) for one, other in sizes)
        measure.record(np.array(max(shares, default=0) ** 2))
        measure.count += 1
        measure.same += case.expected[name].shape == case.actual[name].shape
    measure.is_telling = any(case.expected[name].size for case in cases)
    return measure


def _agreement(measure: Measure) -> float:
    return max(min(1 - measure.loss, _whole_for(1 - max(measure.worst))), 0.0)


def _first(output: _Output) -> Measure:
    return next(iter(output.measures.values()))[0]


def _summary(outputs: Sequence[_Output]) -> str:
    """Of the outputs whose purpose is known, or else of the worst."""
    known = [each for each in outputs if each.purpose.kind != "values" or each.has_boxes]
    shown = sorted(known or outputs, key=lambda each: each.agreement)[: 2 if known else 1]
    phrases = [_first(each).phrase for each in shown]
    if len(outputs) == 1:
        return phrases[0]
    return "; ".join(f'"{x.name}": {phrase}' for x, phrase in zip(shown, phrases, strict=True))


def _worst_cases(outputs: Sequence[_Output]) -> tuple[int, ...]:
    harms: dict[int, float] = {}
    for measure, cases in (each for output in outputs for each in output.measures.values()):
        for case, *losses in zip(cases, measure.worst, measure.changed, strict=True):
            harms[case] = max(harms.get(case, 0), *losses)
    return tuple(sorted(harms, key=harms.__getitem__, reverse=True)[:_WORST_CASES])


def _part_for(whole: float) -> float:
    return 1 - _PART_FACTOR * (1 - whole)


def _whole_for(part: float) -> float:
    return 1 - (1 - part) / _PART_FACTOR


def acceptance(comparison: Comparison, limits: Limits) -> str | None:
    """How to let a fault through, if any limits do."""
    if not (reached := comparison.passes_at) or reached.cosine <= 0 or reached.agreement == 0:
        return None
    keys = {"min_cosine": (reached.cosine, limits.cosine)}
    keys["min_agreement"] = reached.agreement or 0, limits.agreement or 0
    lowered = (
        f"verify.{key} = {math.floor(found * 1e4) / 1e4:g}"
        for key, (found, least) in keys.items()
        if found < least
    )
    return f"To accept it as it is, set {' and '.join(lowered)}"
