"""Compares a repaired graph with the original on ONNX Runtime, at several shapes."""

import math
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import helper

from trtd.compiler.graph.constant_sizes import ConstantTooLarge
from trtd.compiler.graph.dataset import Case
from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.operators import RANDOM
from trtd.compiler.graph.session import CannotRunGraph, Session
from trtd.compiler.graph.traversal import walk
from trtd.compiler.verify.comparison import compare
from trtd.compiler.verify.gate import unstable_outputs
from trtd.compiler.verify.proof_cases import Ranges, batched_inputs, proof_cases
from trtd.compiler.verify.results import GateResult
from trtd.runtime import parent_link
from trtd.runtime.arrays import Array
from trtd.runtime.failures import Refused

_MOST_MEMORY_AT_MAX = 4 << 30
_THEN = "and run `trtd rebuild --failed`"  # `verify` is in no key, so it starts no build.


class CannotProve(Exception):
    """The repair is not known to be right. The message says why, and what may help."""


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
) -> GateResult:
    """With `traced_batch`, the original runs only that many samples at a time.

    With `is_rounded`, an output of bytes is a quantised value, and need only be close.
    """
    before, after = _seeded(original), _seeded(repaired)
    try:
        cases = list(proof_cases(before.graph, after.graph, shapes, values, data, traced_batch))
    except CannotRunGraph as error:
        raise CannotProve(f"No repair can be proved: {error}.") from None
    ran, expected = _references(before, cases, shapes, batched_inputs(after.graph), traced_batch)
    try:
        session = Session(after)
        actual = [session.run(case) for case in _with_progress(ran, 0.5)]
    except CannotRunGraph as error:
        raise CannotProve(f"Its repair does not run where the original does: {error}.") from None
    joined = [_join(parts, like) for parts, like in zip(expected, actual, strict=True)]
    squeezed = _restore_squeezed(joined, actual)
    if is_rounded:
        joined, actual = list(map(_bytes_as_floats, joined)), list(map(_bytes_as_floats, actual))
    unstable = replace(unstable_outputs(after.graph), random=())
    comparison = compare(joined, actual, min_cosine, unstable)
    if comparison.fault:
        cure = ""
        if comparison.passes_at is not None and comparison.passes_at > 0:
            lowered = math.floor(comparison.passes_at * 1e4) / 1e4
            cure = f" To accept it as it is, set verify.min_cosine = {lowered:g}, {_THEN}."
        raise CannotProve(f"Its repair differs from the original: {comparison.fault}.{cure}")
    notes = list(comparison.notes)
    notes += (
        f'output "{name}" keeps a dynamic axis of size 1, which the original drops'
        for name in squeezed
    )
    has_range = any(each["min"] != each["max"] for each in shapes.values())
    if has_range and len({tuple(x.shape for x in case.values()) for case in ran}) == 1:
        notes.append("the repair was proved at one shape only: the original ran at no other")
    return GateResult(None, notes, comparison.cosine)


def _references(
    model: OnnxModel, cases: list[Case], shapes: Ranges, batched: set[str], traced_batch: int | None
) -> tuple[list[Case], list[list[dict[str, Array]]]]:
    """The cases that the original runs, and its outputs for each part of their batches."""
    try:
        session = Session(model)
    except CannotRunGraph as error:
        raise CannotProve(
            f"No repair can be proved: ONNX Runtime cannot load it: {error}."
        ) from None
    except ConstantTooLarge as error:
        raise CannotProve(f"No repair can be proved: {error}") from None
    results, cause = [], "no inputs could be made up"
    tries_max = True
    for case in _with_progress(cases, 0):
        # The max is tried only if it is small, and small inputs may still make large tensors.
        if (is_max := _is_only_max(case, shapes)) and not tries_max:
            continue
        try:
            with parent_link.limited_memory(_MOST_MEMORY_AT_MAX) if is_max else nullcontext():
                results.append(
                    (case, [session.run(x) for x in _split(case, batched, traced_batch)])
                )
        except parent_link.PastMemoryLimit:
            tries_max = False
        except CannotRunGraph as error:
            cause = str(error)
    # Made-up inputs may lie outside an operator's domain, where its results are not defined.
    finite = [each for each in results if not any(map(_has_nan, each[1]))]
    if not results:
        raise CannotProve(
            f"No repair can be proved: ONNX Runtime does not run it on made-up inputs: {cause}. "
            f'Give it real ones, with verify = {{ data = "samples.npz" }} under [build], {_THEN}.'
        )
    return [case for case, _ in finite or results], [parts for _, parts in finite or results]


def _is_only_max(case: Case, shapes: Ranges) -> bool:
    sizes = [(list(case[name].shape), each) for name, each in shapes.items() if name in case]
    is_max = all(size == each["max"] for size, each in sizes)
    return is_max and any(size != each["opt"] for size, each in sizes)


def _with_progress(cases: list[Case], start: float) -> Iterator[Case]:
    """Each of the two graphs takes half of the proof."""
    for index, case in enumerate(cases):
        parent_link.report("proving the repair", round(start + index / len(cases) / 2, 3))
        yield case


def _has_nan(outputs: Mapping[str, Array]) -> bool:
    return any(x.dtype.kind == "f" and np.isnan(x).any() for x in outputs.values())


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


def _bytes_as_floats(outputs: Mapping[str, Array]) -> dict[str, Array]:
    """Less the middle of their range, which would make any two of them look alike."""
    middles = {"int8": 0, "uint8": 128}
    return {
        name: x.astype(np.float32) - middles[x.dtype.name] if x.dtype.name in middles else x
        for name, x in outputs.items()
    }


def _seeded(path: Path) -> OnnxModel:
    """With one seed, both graphs draw the same numbers."""
    try:
        model = OnnxModel.load(path)
    except Refused:  # ONNX's inference finds fault with some graphs that ONNX Runtime runs.
        model = OnnxModel.read(path)
    for node in walk(model.graph.node):
        if node.op_type in RANDOM and all(each.name != "seed" for each in node.attribute):
            node.attribute.append(helper.make_attribute("seed", 1.0))
    return model


def _split(case: Case, batched: set[str], step: int | None) -> list[Case]:
    if not step:
        return [case]
    starts = range(0, len(case[min(batched)]), step)
    return [{n: x[at : at + step] if n in batched else x for n, x in case.items()} for at in starts]


def _join(parts: list[dict[str, Array]], like: Mapping[str, Array]) -> dict[str, Array]:
    """Along the axis in which the whole is larger than a part."""
    joined = dict(parts[0])
    for name, part in parts[0].items():
        sizes = zip(part.shape, like[name].shape, strict=False)
        axis = next((axis for axis, (own, whole) in enumerate(sizes) if own != whole), None)
        if axis is not None and len(parts) > 1:
            joined[name] = np.concatenate([each[name] for each in parts], axis)
    return joined
