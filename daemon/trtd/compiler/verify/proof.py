"""Compares a repaired graph with the original on ONNX Runtime, at several shapes."""

import math
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np
from onnx import GraphProto, helper

from trtd.compiler.graph.constant_sizes import ConstantTooLarge
from trtd.compiler.graph.dataset import Case, Dataset, least_batches
from trtd.compiler.graph.inputs import model_inputs
from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.operators import RANDOM
from trtd.compiler.graph.seeding import seeded_cases, table_rows
from trtd.compiler.graph.session import CannotRunGraph, Session
from trtd.compiler.graph.sizing import size_settings
from trtd.compiler.graph.traversal import walk
from trtd.compiler.verify.comparison import compare
from trtd.compiler.verify.gate import unstable_outputs
from trtd.compiler.verify.verdicts import GateResult, acceptance
from trtd.runtime import parent_link
from trtd.runtime.arrays import Array
from trtd.runtime.failures import Refused
from trtd.runtime.protocol import Range

_MOST_MEMORY_AT_MAX = 4 << 30
_THEN = "and run `trtd rebuild --failed`"  # `verify` is in no key, so it starts no build.

Cure = Literal["samples", "min_cosine"]  # The setting of `verify` that may let a proof pass.
Ranges = Mapping[str, Range]
_Bound = Literal["min", "opt", "max"]
_BOUNDS: tuple[_Bound, ...] = ("opt", "min", "max")
_REAL_CASES = 4
_SMALL = 4096  # Elements of input. A profile's max is tried only if it is no larger.
_SIGNED_SPREAD = 3.0
_INTEGER_RANGES = (4, 100)  # A case that the original refuses is dropped.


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
        cause = f"Its repair differs from the original: {comparison.fault}."
        if advice := acceptance(comparison):
            raise CannotProve(cause, "min_cosine", advice)
        raise CannotProve(cause)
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
            f"No repair can be proved: ONNX Runtime does not run it on made-up inputs: {cause}.",
            "samples",
            'Give it real ones, with verify = { data = "samples.npz" } under [build]',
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


def proof_cases(
    original: GraphProto,
    graph: GraphProto,
    shapes: Ranges,
    values: Ranges,
    data: Path | None,
    step: int | None,
) -> Iterator[Case]:
    """`graph` is the repaired one. With `step`, each batch is a multiple of it."""
    if data:
        dataset = Dataset.open(data, model_inputs(graph), "the sample data")
        batches = dict.fromkeys(batched_inputs(graph), 2 * step) if step else None
        yield from islice(dataset.cases(batches or least_batches(shapes), shapes), _REAL_CASES)
    for point in _points(shapes, values, batched_inputs(graph), step):
        seeded = seeded_cases(graph, *point, count=2, lengthen=False)
        first, second = (case | _cache_lengths(original, case) for case in islice(seeded, 2))
        yield first
        settings = size_settings(graph, second)
        yield (case := {n: x if n in settings else _signed(n, x) for n, x in second.items()})
        plain = [name for name in case if _is_plain_integer(graph, name, case[name], values)]
        for most in _INTEGER_RANGES if plain else ():
            draw = np.random.default_rng(most).integers
            yield case | {n: draw(0, most, case[n].shape, case[n].dtype) for n in plain}


def _cache_lengths(graph: GraphProto, case: Case) -> Case:
    """GroupQueryAttention runs only if its lengths agree with its tokens and its cache."""
    node = next((each for each in graph.node if each.op_type == "GroupQueryAttention"), None)
    tokens = next((array.shape[1] for array in case.values() if array.ndim > 1), None)
    if not node or not tokens or len(node.input) < 7:
        return {}
    past, _, last, total = node.input[3:7]
    length = tokens + (case[past].shape[2] if past in case else 0)
    given = {last: length - 1, total: length}
    return {name: np.full_like(case[name], given[name]) for name in given.keys() & case.keys()}


def _points(
    shapes: Ranges, values: Ranges, batched: set[str], step: int | None
) -> Iterator[tuple[dict[str, Range], dict[str, Range]]]:
    """The profile's opt and min, a point with several samples and tokens, and its max if small."""
    several = {
        name: [
            max(least, min(most, opt if axis and opt > 1 else 8 if axis else 3))
            for axis, (least, opt, most) in enumerate(
                zip(r["min"], r["opt"], r["max"], strict=True)
            )
        ]
        for name, r in shapes.items()
    }
    points: list[tuple[dict[str, list[int]], _Bound]] = [(several, "opt")]
    points += [({name: r[at] for name, r in shapes.items()}, at) for at in _BOUNDS]
    seen = []
    for sizes, at in points:
        if at == "max" and sum(map(math.prod, sizes.values())) > _SMALL:
            continue
        if step:
            sizes = {
                n: [-(-s[0] // step) * step, *s[1:]] if n in batched else s
                for n, s in sizes.items()
            }
        given = {name: r[at] for name, r in values.items()}
        if (sizes, given) not in seen:
            seen.append((sizes, given))
            yield _exactly(sizes), _exactly(given)


def _exactly(sizes: Mapping[str, list[int]]) -> dict[str, Range]:
    return {name: Range(min=each, opt=each, max=each) for name, each in sizes.items()}


def _signed(name: str, array: Array) -> Array:
    """Seeded floats lie between 0 and 1, which never reaches the other side of a comparison."""
    if array.dtype.kind != "f" or "mask" in name.lower():
        return array
    return np.asarray((array - 0.5) * 2 * _SIGNED_SPREAD, array.dtype)


def _is_plain_integer(graph: GraphProto, name: str, array: Array, values: Ranges) -> bool:
    """Nothing says what it means, so it was seeded with 0 and 1."""
    is_named = any(word in name.lower() for word in ("mask", "len", "position"))
    return array.dtype.kind == "i" and not (is_named or name in values or table_rows(graph, name))


def batched_inputs(graph: GraphProto) -> set[str]:
    firsts = {x.name: dims[0] for x in graph.input if (dims := x.type.tensor_type.shape.dim)}
    return {name for name, dim in firsts.items() if dim == next(iter(firsts.values()))}
