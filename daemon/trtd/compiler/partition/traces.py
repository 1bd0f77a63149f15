"""Runs the model on ONNX Runtime, to see the tensors that cross its cuts."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from zlib import crc32

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.growth import Growth
from trtd.compiler.graph.inference import UNKNOWN, Value
from trtd.compiler.graph.operators import RANDOM
from trtd.compiler.graph.session import CannotRunGraph, Session
from trtd.compiler.graph.structure import name_of, walk
from trtd.compiler.partition.subgraphs import extract_upstream
from trtd.compiler.samples.dataset import Case, Dataset, least_batches
from trtd.compiler.samples.seeds import Bound, InputMaker
from trtd.runtime.failures import Refused
from trtd.runtime.protocol import Range

_BOUNDS: tuple[Bound, ...] = ("min", "opt", "max")
_MOST_SAMPLES = 32
_SEEDED_SAMPLES = 4


@dataclass(frozen=True)
class Run:
    given: Hashable  # all that a profile bounds: the inputs' shapes, and shape tensors' values
    seen: dict[str, Value]  # the type and the shape that each tensor had


@dataclass(frozen=True, order=True)
class Sizes:
    """One axis, in every run."""

    samples: tuple[int, ...]
    corners: tuple[int, ...]

    @property
    def runs(self) -> tuple[int, ...]:
        return self.samples + self.corners

    @property
    def varies(self) -> bool:
        return len(set(self.runs)) > 1

    def at(self, corner: Bound) -> int:
        return self.corners[_BOUNDS.index(corner)]


@dataclass(frozen=True)
class Traces:
    samples: list[Run]  # on the user's data, or else on seeded inputs at the profile's opt
    corners: list[Run]  # at its min, opt and max

    def sizes(self, tensor: ir.Value) -> list[Sizes] | None:
        """One for each axis of the tensor, or None if its rank changed."""
        shapes = [run.seen[name_of(tensor)].sizes or () for run in (*self.samples, *self.corners)]
        if len(set(map(len, shapes))) > 1:
            return None
        axes = zip(*shapes, strict=True)
        return [Sizes(axis[: len(self.samples)], axis[len(self.samples) :]) for axis in axes]

    def follows_shapes(self, axis: Sizes) -> bool:
        """Whether inputs of the same shapes always gave it the same size."""
        given = [run.given for run in (*self.samples, *self.corners)]
        return len(set(zip(given, axis.runs, strict=True))) == len(set(given))


def trace(
    model: ir.Model,
    tensors: Sequence[ir.Value],
    *,
    data: Path | None,
    shapes: Mapping[str, Range],
    values: Mapping[str, Range],
) -> Traces:
    maker = _maker_for(model.graph)
    dataset = Dataset.open(data, maker.inputs, "the sample data") if data else None
    session = _session_for(model, tensors)
    try:
        least = least_batches(shapes)
        cases = dataset.cases(least, shapes) if dataset else maker.seeded(shapes, values)
        remaining = islice(cases, _MOST_SAMPLES if dataset else _SEEDED_SAMPLES)
        Growth(model).check(first := next(remaining))
        samples = [_run(session, case, values) for case in chain([first], remaining)]
    except CannotRunGraph as error:
        tried = "the sample data" if dataset else "made-up inputs"
        raise Refused(
            f"the model does not run on {tried}, so the shapes of its pieces are unknown: {error}. "
            "Set `verify.data` to an .npz file of inputs that it accepts."
        ) from error

    def run_at(corner: Bound) -> Run | None:
        # Made-up values need not suit the model; a sample, repeated to fill the shape, may.
        with suppress(CannotRunGraph):
            return _run(session, next(maker.seeded(shapes, values, corner)), values)
        with suppress(CannotRunGraph):
            filled = {name: np.resize(first[name], shapes[name][corner]) for name in shapes}
            return _run(session, first | filled, values)
        return None

    # A corner that does not run narrows the ranges, which only means more misses.
    middle = run_at("opt") or samples[0]
    return Traces(samples, [run_at("min") or middle, middle, run_at("max") or middle])


def _maker_for(graph: ir.Graph) -> InputMaker:
    try:
        return InputMaker(graph)
    except CannotRunGraph as error:
        raise Refused(
            f"the shapes of the model's pieces cannot be traced: {error}. "
            "Export it with numeric inputs, or turn `partition` off."
        ) from error


def _session_for(model: ir.Model, tensors: Sequence[ir.Value]) -> Session:
    # The last piece is often the largest, and nothing in it needs to run.
    start = extract_upstream(model, model.graph.inputs, tensors)
    for node in walk(start.graph):
        # Ranges are part of a piece's key, so chance must not move them.
        if node.op_type in RANDOM and "seed" not in node.attributes:
            seed = crc32((node.name or "").encode()) >> 8
            node.attributes.add(ir.AttrFloat32("seed", float(seed)))
    try:
        return Session(start)
    except CannotRunGraph as error:
        raise Refused(
            f"ONNX Runtime cannot load the model, so it cannot be partitioned: {error}. "
            "Export it with standard operators, or turn `partition` off."
        ) from error


def _run(session: Session, case: Case, values: Mapping[str, Range]) -> Run:
    given = tuple(each.tobytes() if name in values else each.shape for name, each in case.items())
    return Run(given, {name: _described(each) for name, each in (case | session.run(case)).items()})


def _described(result: object) -> Value:
    if not isinstance(result, np.ndarray):
        return UNKNOWN
    return Value(ir.DataType.from_numpy(result.dtype), result.shape)
