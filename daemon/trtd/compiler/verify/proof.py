"""Compares a repaired graph with the original on ONNX Runtime, at several shapes."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np
import onnx_ir as ir

from trtd.base.accuracy import Limits
from trtd.compiler.graph.constants import ConstantTooLarge, bind_inputs
from trtd.compiler.graph.labels import label
from trtd.compiler.graph.normalisation import load_model
from trtd.compiler.graph.session import CannotRunGraph, Session
from trtd.compiler.graph.storage import read_model
from trtd.compiler.graph.structure import name_of, walk
from trtd.compiler.samples.dataset import Case
from trtd.compiler.samples.seeds import Ranges
from trtd.compiler.verify.comparison import Comparison, Outputs, acceptance
from trtd.compiler.verify.oracle import (
    CaseSpec,
    Oracle,
    Reference,
)
from trtd.compiler.verify.probes import ProbedSession
from trtd.compiler.verify.proof_inputs import batched_inputs, open_squeeze, proof_cases
from trtd.compiler.verify.proof_thresholds import (
    passing_cases,
    removed_thresholds,
    with_passing_scores,
)
from trtd.compiler.verify.single_rows import harmful_squeeze
from trtd.compiler.verify.verdicts import GateResult
from trtd.runtime import parent_link
from trtd.runtime.arrays import Array
from trtd.runtime.failures import Refused

_THEN = "and run `trtd rebuild --failed`"  # `verify` is in no key, so it starts no build.
_GIVE_SAMPLES = 'Give it real ones, with verify = { data = "samples.npz" } under [build]'
_SQUEEZES = (
    'Squeeze node "{}" has no axes, so it drops every axis that is 1 in a call, which no plan can. '
    "Export it with its axes, or write a profile in which no dynamic axis that it gets is ever 1."
)
_SQUEEZES_ROWS = (
    'Squeeze node "{}" has no axes, so it drops the rows when the data selects only one, which '
    "changes the answer and which no plan can. Export it with its axes, as in `squeeze(1)`."
)

Cure = Literal["samples", "min_cosine"]  # The setting of `verify` that may let a proof pass.
_MOST_MEMORY_AT_MAX = 4 << 30
_MOST_SECONDS = 45  # Of processor time, for the original's runs after the first slow one.
_QUICK = 0.5  # Seconds. Such a run foretells nothing.
_QUANTISING = ("DynamicQuantize", "QuantizeLinear")  # How those operators' names begin.
_NOISE = 0.9999  # The least cosine that another order of sums is taken to explain.
_SEVEN_DIGITS = 2**24
_STEPS = 1000  # Large numbers must spread over this many times their error.


class CannotProve(Exception):
    """The repair is not known to be right. The message is the cause, and then any advice."""

    def __init__(self, cause: str, cure: Cure | None = None, advice: str = "") -> None:
        super().__init__(f"{cause} {advice}, {_THEN}." if advice else cause)
        self.cause, self.cure = cause, cure


def prove(
    original: Path,
    repaired: Path,
    shapes: Ranges,
    values: Ranges,
    data: Path | None,
    min_cosine: float,
    traced_batch: int | None = None,
    *,
    is_rounded: bool = False,
    fixed: Mapping[str, object] = {},
) -> GateResult:
    """With `traced_batch`, the original runs only that many samples at a time.

    With `is_rounded`, an output of bytes is a quantised value, and need only be close.
    """
    oracle, after = _oracle(original, fixed), _repair(repaired)
    spec, batched = CaseSpec(data, shapes, values), batched_inputs(after.graph)

    def cases_of(share: float) -> list[Case]:
        given = oracle.model.graph, after.graph, spec, traced_batch
        try:
            return list(proof_cases(*given, is_rounded=is_rounded, share=share))
        except CannotRunGraph as error:
            raise CannotProve(f"No repair can be proved: {error}.") from None

    cases = _in_time(made := cases_of(1), cases_of, shapes)
    try:
        with oracle:
            ran, expected = _references(oracle, cases, shapes, batched, traced_batch)
        if node := harmful_squeeze(oracle.model, _split(ran[0], batched, traced_batch)[0]):
            raise CannotProve(_SQUEEZES_ROWS.format(label(node)))
        actual = list(map(Session(after).run, _with_progress(ran, 0.5)))
        if not traced_batch:
            # The first case may run only once its masks select something.
            bases = [ran[0]] if ran[0] is made[0] else [ran[0], made[0]]
            for outputs, repairs in _past_thresholds(oracle.model, after, bases):
                ran, expected, actual = [*ran, ran[0]], [*expected, [outputs]], [*actual, repairs]
    except ConstantTooLarge as error:
        raise CannotProve(f"No repair can be proved: {error}") from None
    except CannotRunGraph as error:
        raise CannotProve(f"Its repair does not run where the original does: {error}.") from None
    joined = [_join(parts, like) for parts, like in zip(expected, actual, strict=True)]
    squeezed = _restore_squeezed(joined, actual)
    if is_rounded:
        joined, actual = list(map(_bytes_as_floats, joined)), list(map(_bytes_as_floats, actual))
    limits = Limits(min_cosine)
    references = list(map(Reference, ran, joined))

    def judge(cases: slice) -> Comparison:
        return oracle.judge(references[cases], actual[cases], limits)

    comparison = judge(slice(None))
    if comparison.fault and is_rounded and (kept := _never_quantising_nan(oracle.model, ran)):
        references = [references[at] for at in kept]
        joined, actual = [joined[at] for at in kept], [actual[at] for at in kept]
        comparison = judge(slice(None))
    # Together, a case of large values would drown the others. Rounding is noisy in a single one.
    alone = [judge(slice(at, at + 1)) for at in range(0 if is_rounded else len(ran))]
    if faults := [each for each in (comparison, *alone) if each.fault]:
        worst = min(faults, key=lambda each: -each.strain(limits))
        cause = f"Its repair differs from the original: {worst.fault}."
        if not all(each.fault for each in alone) and (node := open_squeeze(oracle.model.graph)):
            raise CannotProve(f"{cause} {_SQUEEZES.format(label(node))}")
        # A repair that should be exact is wrong, and not noisy, if only some cases show it.
        is_noise = all(each.fault for each in alone) or (worst.cosine or 0) >= _NOISE
        if is_noise and (advice := acceptance(worst, limits)):
            raise CannotProve(cause, "min_cosine", advice)
        raise CannotProve(cause)
    if data and (name := _blurred(joined, actual)):
        cause = f'float32 has too few digits to tell the samples apart in output "{name}"'
        raise CannotProve(f"Its repair differs from the original: {cause}.")
    # An output that is empty, or infinite, has nothing more to show.
    for name in comparison.uncompared:
        if not all(np.isinf(each[name]).all() for each in joined):
            cause = f'its inputs leave output "{name}" with nothing to compare'
            raise CannotProve(f"No repair can be proved: {cause}.", "samples", _GIVE_SAMPLES)
    notes = list(comparison.notes)
    notes += (
        f'output "{name}" keeps a dynamic axis of size 1, which the original drops'
        for name in squeezed
    )
    has_range = any(each["min"] != each["max"] for each in shapes.values())
    if has_range and len({tuple(x.shape for x in case.values()) for case in ran}) == 1:
        notes.append("the repair was proved at one shape only: the original ran at no other")
    return GateResult(None, notes, comparison.cosine)


def _oracle(path: Path, fixed: Mapping[str, object]) -> Oracle:
    try:
        return Oracle.of(path, fixed, ())
    except Refused:  # ONNX's inference finds fault with some graphs that ONNX Runtime runs.
        bind_inputs((model := read_model(path)).graph, fixed)
        return Oracle(model)


def _repair(path: Path) -> ir.Model:
    try:
        model = load_model(path)
    except Refused:  # As for the original.
        model = read_model(path)
    return model


def _in_time(
    cases: list[Case], smaller: Callable[[float], list[Case]], shapes: Ranges
) -> Iterator[Case]:
    """Each is run before the next is asked for. If the rest would take too long, they shrink."""
    dynamic = [name for name, each in shapes.items() if each["min"] != each["max"]]
    sizes = [sum(case[name].size for name in dynamic if name in case) for case in cases]
    for index, case in enumerate(_with_progress(cases, 0)):
        began = time.process_time()
        yield case
        took = time.process_time() - began
        foretold = took * sum(sizes[index + 1 :]) / (sizes[index] or 1)
        if took > _QUICK and foretold > _MOST_SECONDS:
            yield from _with_progress(smaller(_MOST_SECONDS / foretold)[1:], 0)
            return


def _references(
    oracle: Oracle,
    cases: Iterable[Case],
    shapes: Ranges,
    batched: set[str],
    traced_batch: int | None,
) -> tuple[list[Case], list[list[Outputs]]]:
    """The cases that the original runs, and its outputs for each part of their batches."""
    try:
        oracle.open()
    except CannotRunGraph as error:
        raise CannotProve(
            f"No repair can be proved: ONNX Runtime cannot load it: {error}."
        ) from None
    results, cause = [], "no inputs could be made up"
    tries_max = True
    for case in cases:
        # The max is tried only if it is small, and small inputs may still make large tensors.
        if (is_max := _is_only_max(case, shapes)) and not tries_max:
            continue
        try:
            with parent_link.limited_memory(_MOST_MEMORY_AT_MAX) if is_max else nullcontext():
                results.append((case, [oracle.run(x) for x in _split(case, batched, traced_batch)]))
        except (parent_link.PastMemoryLimit, ConstantTooLarge):
            if not is_max:
                raise
            tries_max = False
        except CannotRunGraph as error:
            cause = str(error)
    # Made-up inputs may lie outside an operator's domain, where its results are not defined.
    finite = [each for each in results if not any(map(_has_nan, each[1]))]
    if not results:
        raise CannotProve(
            f"No repair can be proved: ONNX Runtime does not run it on made-up inputs: {cause}.",
            "samples",
            _GIVE_SAMPLES,
        )
    return [case for case, _ in finite or results], [parts for _, parts in finite or results]


def _past_thresholds(
    original: ir.Model, repaired: ir.Model, cases: list[Case]
) -> Iterator[tuple[Outputs, dict[str, Array]]]:
    """The outputs of both, with more and more of the scores above their thresholds."""
    if not (thresholds := removed_thresholds(original.graph, repaired.graph)):
        return
    before, after = (
        Session(with_passing_scores(each, thresholds)) for each in (original, repaired)
    )
    for inputs in chain.from_iterable(map(passing_cases, cases)):
        try:
            expected = before.run(inputs)
        except CannotRunGraph:  # It may have room for only so many.
            continue
        yield expected, after.run(inputs)


def _is_only_max(case: Case, shapes: Ranges) -> bool:
    sizes = [(list(case[name].shape), each) for name, each in shapes.items() if name in case]
    is_max = all(size == each["max"] for size, each in sizes)
    return is_max and any(size != each["opt"] for size, each in sizes)


def _with_progress(cases: list[Case], start: float) -> Iterator[Case]:
    """Each of the two graphs takes half of the proof."""
    for index, case in enumerate(cases):
        parent_link.report("proving the repair", round(start + index / len(cases) / 2, 3))
        yield case


def _has_nan(outputs: Outputs) -> bool:
    return any(x.dtype.kind == "f" and np.isnan(x).any() for x in outputs.values())


def _never_quantising_nan(original: ir.Model, cases: list[Case]) -> list[int]:
    """Their indices. A NaN comes out as any integer, so the outputs hide that it was there."""
    nodes = (node for node in walk(original.graph) if node.op_type.startswith(_QUANTISING))
    try:
        session = ProbedSession(original, {name_of(n.inputs[0]) for n in nodes}, sizes=False)
        runs = (session.run(case)[0] for case in cases)
        return [at for at, found in enumerate(runs) if not any(each.nan for _, each in found)]
    except CannotRunGraph:  # It takes no probes, or the cases are of a freed batch.
        return []


def _blurred(expected: list[dict[str, Array]], actual: list[dict[str, Array]]) -> str | None:
    """A float64 output of close times. The measures take so little variation for a constant."""
    for name in (name for name, x in expected[0].items() if x.dtype == np.float64):
        right, given = (np.concatenate([x[name].ravel() for x in xs]) for xs in (expected, actual))
        is_long = np.isfinite(right) & (np.abs(right) > _SEVEN_DIGITS)
        right, given = right[is_long], given[is_long]
        if right.size and 0 < np.ptp(right) < _STEPS * np.abs(given - right).max():
            return name
    return None


def _restore_squeezed(
    expected: list[dict[str, Array]], actual: list[dict[str, Array]]
) -> list[str]:
    """A Squeeze with no axes also drops a batch of 1. A plan's outputs have one number of axes."""
    squeezed = {}
    for name in expected[0]:
        pairs = [(one, other[name]) for one, other in zip(expected, actual, strict=True)]
        if any(one[name].shape == kept.shape for one, kept in pairs):
            for one, kept in pairs:
                if one[name].ndim < kept.ndim and one[name].squeeze().shape == kept.squeeze().shape:
                    one[name] = squeezed[name] = one[name].reshape(kept.shape)
    return list(squeezed)


def _bytes_as_floats(outputs: Outputs) -> dict[str, Array]:
    """Less the middle of their range, which would make any two of them look alike."""
    middles = {"int8": 0, "uint8": 128}
    return {
        name: x.astype(np.float32) - middles[x.dtype.name] if x.dtype.name in middles else x
        for name, x in outputs.items()
    }


def _split(case: Case, batched: set[str], step: int | None) -> list[Case]:
    if not step:
        return [case]
    starts = range(0, len(case[min(batched)]), step)
    return [{n: x[at : at + step] if n in batched else x for n, x in case.items()} for at in starts]


def _join(parts: list[Outputs], like: Outputs) -> dict[str, Array]:
    """Along the axis in which the whole is larger than a part."""
    joined = dict(parts[0])
    for name, part in parts[0].items():
        sizes = zip(part.shape, like[name].shape, strict=False)
        axis = next((axis for axis, (own, whole) in enumerate(sizes) if own != whole), None)
        if axis is not None and len(parts) > 1:
            joined[name] = np.concatenate([each[name] for each in parts], axis)
    return joined
