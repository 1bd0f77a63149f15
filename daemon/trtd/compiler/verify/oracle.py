"""Chooses the cases to check, and computes the original model's outputs for them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import GraphProto

from trtd.base.patterns import NOT_A_BATCH
from trtd.compiler.graph.dataset import Case, Dataset, least_batches
from trtd.compiler.graph.inputs import model_inputs
from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.seeding import seeded_cases
from trtd.compiler.graph.session import CannotRunGraph, Session
from trtd.runtime.arrays import Array
from trtd.runtime.protocol import Range

_MOST_CASES = 8
_ENOUGH_BYTES = 64 * 2**20  # of inputs and outputs; large cases need fewer to say as much
_ENOUGH_NOISE = 1_000_000  # input values

Run = Callable[[Case], dict[str, Array]]

_FEWEST = 2  # One case says too little to overrule several.


class Reference(NamedTuple):
    inputs: Case
    expected: dict[str, Array]


@dataclass(frozen=True)
class References:
    for_graph: list[Reference]
    for_engine: list[Reference]  # these fit the profile
    notes: list[str] = field(default_factory=list)
    are_seeded: bool = False


def compute_references(
    model: OnnxModel,
    data: Path | None,
    shapes: Mapping[str, Range],
    values: Mapping[str, Range],
    engine_runs: bool,
    run: Run | None = None,
) -> References:
    """Raises `CannotRunGraph` if there are none to be had."""
    inputs = model_inputs(model.graph)
    dataset = Dataset.open(data, inputs, "the sample data") if data else None
    run = run or Session(model).run

    def attempt(ranges: Mapping[str, Range], *, lengthen: bool) -> list[Reference]:
        cases = seeded_cases(model.graph, ranges, values, count=_MOST_CASES, lengthen=lengthen)
        return _run(run, enough_of(cases, fewest=2))  # The second is the first with padding.

    def seeded() -> list[Reference]:
        # A second item of a batch says no more of a graph than a second case does. An engine's
        # kernels may differ with the batch.
        least = shapes if engine_runs else _with_least_batch(model.graph, shapes)
        # Axes may depend on each other in ways that only opt is known to suit.
        with suppress(CannotRunGraph):
            return attempt(least, lengthen=True)
        return attempt(shapes, lengthen=False)

    if dataset is None:
        made_up = seeded()
        note = "accuracy was checked on seeded inputs only; set verify.data to use real ones"
        return References(made_up, made_up, [note], are_seeded=True)

    try:
        real = _run(run, dataset.cases(least_batches(shapes), shapes))
    except CannotRunGraph as error:
        made_up = seeded()
        note = f"the model does not run on the sample data, so seeded inputs were used: {error}"
        return References(made_up, made_up, [note], are_seeded=True)

    if fitting := [each for each in real if _fits(each.inputs, shapes, values)]:
        return References(real, fitting)
    misfit = "the sample data fits no shape of this profile, so the engine"
    try:
        return References(real, seeded(), [f"{misfit} is checked on seeded inputs"])
    except CannotRunGraph as error:
        return References(real, [], [f"{misfit} is not checked; seeded inputs fail too: {error}"])


def enough_of(cases: Iterable[Case], fewest: int) -> Iterator[Case]:
    """Of made-up cases. One large image holds as much noise as many small ones."""
    size = 0
    for count, case in enumerate(cases):
        if count >= fewest and size >= _ENOUGH_NOISE:
            return
        size += sum(array.size for array in case.values())
        yield case


def _with_least_batch(graph: GraphProto, shapes: Mapping[str, Range]) -> Mapping[str, Range]:
    """A first axis may also count steps or points, and a sum over those grows with it."""
    firsts = {each.name: each.type.tensor_type.shape.dim[:1] for each in graph.input}
    ends = (each.type.tensor_type.shape.dim[:1] for each in graph.output)
    kept = [dims[0].dim_param if dims else "" for dims in ends]

    def least(name: str, given: Range) -> Range:
        axis = firsts[name][0].dim_param if firsts.get(name) else ""
        is_batch = "batch" in axis.lower() or (
            len(given["opt"]) > 3 and not NOT_A_BATCH.search(axis)
        )
        if not axis or not is_batch or set(kept) != {axis}:
            return given
        return {**given, "opt": [max(given["min"][0], 1), *given["opt"][1:]]}

    return {name: least(name, given) for name, given in shapes.items()}


def _run(run: Run, cases: Iterable[Case]) -> list[Reference]:
    references = []
    size = 0
    for case in islice(cases, _MOST_CASES):
        expected = run(case)
        for name, value in expected.items():
            if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
                raise CannotRunGraph(f'output "{name}" is not a numeric tensor')
        references.append(Reference(case, expected))
        size += sum(array.nbytes for array in (*case.values(), *expected.values()))
        if size >= _ENOUGH_BYTES:
            break
    return references


def _fits(case: Case, shapes: Mapping[str, Range], values: Mapping[str, Range]) -> bool:
    return all(_within(list(case[name].shape), shapes[name]) for name in shapes) and all(
        _within(case[name].ravel().tolist(), values[name]) for name in values
    )


def _within(sizes: list[int], allowed: Range) -> bool:
    return len(sizes) == len(allowed["min"]) and all(
        least <= size <= most
        for least, size, most in zip(allowed["min"], sizes, allowed["max"], strict=True)
    )


def held_out_references(
    model: OnnxModel,
    used: References,
    data: Path | None,
    shapes: Mapping[str, Range],
    values: Mapping[str, Range],
) -> list[Reference]:
    """As many as the gate used, if there are that many more."""
    count = len(used.for_graph)
    end = count + max(count, _FEWEST)
    if data and not used.are_seeded:
        dataset = Dataset.open(data, model_inputs(model.graph), "the sample data")
        cases = dataset.cases(least_batches(shapes), shapes)
    else:
        sizes = {name: list(array.shape) for name, array in used.for_graph[0].inputs.items()}
        same = {name: Range(min=size, opt=size, max=size) for name, size in sizes.items()}
        cases = seeded_cases(model.graph, same, values, count=end, lengthen=False)
    others, session = list(islice(cases, count, end)), Session(model)
    return [Reference(case, session.run(case)) for case in others if len(others) >= _FEWEST]
