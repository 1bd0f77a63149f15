"""Runs the model on ONNX Runtime, to see the tensors that cross its cuts."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from zlib import crc32

import numpy as np
from onnx import TypeProto, ValueInfoProto, helper

from trtd.compiler.graph.dataset import Case, Dataset, least_batches
from trtd.compiler.graph.extraction import extract
from trtd.compiler.graph.index import GraphIndex
from trtd.compiler.graph.inputs import Input, model_inputs
from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.operators import RANDOM
from trtd.compiler.graph.seeding import seeded_cases
from trtd.compiler.graph.session import CannotRunGraph, Session
from trtd.compiler.graph.traversal import walk
from trtd.compiler.partition.traces import Corner, Run, Traces
from trtd.runtime.failures import Refused
from trtd.runtime.protocol import Range

_MOST_SAMPLES = 32
_SEEDED_SAMPLES = 4


def trace(
    model: OnnxModel,
    graph_index: GraphIndex,
    tensors: Sequence[str],
    *,
    data: Path | None,
    shapes: Mapping[str, Range],
    values: Mapping[str, Range],
) -> Traces:
    def seeded(corner: Corner, count: int) -> list[Case]:
        at_corner = _pinned(shapes, corner), _pinned(values, corner)
        return list(seeded_cases(model.graph, *at_corner, count=count, lengthen=False))

    inputs = _numeric_inputs(model)
    dataset = Dataset.open(data, inputs, "the sample data") if data else None
    session = _session_for(model, graph_index, tensors)
    try:
        least = least_batches(shapes)
        cases = dataset.cases(least, shapes) if dataset else seeded("opt", _SEEDED_SAMPLES)
        remaining = islice(cases, _MOST_SAMPLES)
        first = next(remaining)
        samples = [_run(session, case, values) for case in chain([first], remaining)]
    except CannotRunGraph as error:
        tried = "the sample data" if dataset else "made-up inputs"
        raise Refused(
            f"the model does not run on {tried}, so the shapes of its pieces are unknown: {error}. "
            "Set `verify.data` to an .npz file of inputs that it accepts."
        ) from error

    def run_at(corner: Corner) -> Run | None:
        # Made-up values need not suit the model; a sample, repeated to fill the shape, may.
        with suppress(CannotRunGraph):
            return _run(session, seeded(corner, 1)[0], values)
        with suppress(CannotRunGraph):
            filled = {name: np.resize(first[name], shapes[name][corner]) for name in shapes}
            return _run(session, first | filled, values)
        return None

    # A corner that does not run narrows the ranges, which only means more misses.
    middle = run_at("opt") or samples[0]
    return Traces(samples, [run_at("min") or middle, middle, run_at("max") or middle])


def _numeric_inputs(model: OnnxModel) -> list[Input]:
    try:
        return model_inputs(model.graph)
    except CannotRunGraph as error:
        raise Refused(
            f"the shapes of the model's pieces cannot be traced: {error}. "
            "Export it with numeric inputs, or turn `partition` off."
        ) from error


def _session_for(model: OnnxModel, graph_index: GraphIndex, tensors: Sequence[str]) -> Session:
    # The last piece is often the largest, and nothing in it needs to run.
    nodes = sorted(graph_index.upstream(tensors))
    outputs = [ValueInfoProto(name=name) for name in tensors]
    try:
        return Session(_repeatable(extract(model, graph_index, nodes, model.graph.input, outputs)))
    except CannotRunGraph as error:
        raise Refused(
            f"ONNX Runtime cannot load the model, so it cannot be partitioned: {error}. "
            "Export it with standard operators, or turn `partition` off."
        ) from error


def _repeatable(model: OnnxModel) -> OnnxModel:
    """Ranges are part of a piece's key, so chance must not move them."""
    for node in walk(model.graph.node):
        if node.op_type in RANDOM and all(each.name != "seed" for each in node.attribute):
            node.attribute.append(
                helper.make_attribute("seed", float(crc32(node.name.encode()) >> 8))
            )
    return model


def _pinned(ranges: Mapping[str, Range], corner: Corner) -> dict[str, Range]:
    return {name: Range(min=r[corner], opt=r[corner], max=r[corner]) for name, r in ranges.items()}


def _run(session: Session, case: Case, values: Mapping[str, Range]) -> Run:
    given = tuple(each.tobytes() if name in values else each.shape for name, each in case.items())
    return Run(given, {name: _type_of(each) for name, each in (case | session.run(case)).items()})


def _type_of(value: object) -> TypeProto:
    if isinstance(value, np.ndarray):
        element = helper.np_dtype_to_tensor_dtype(value.dtype)
        return helper.make_tensor_type_proto(element, value.shape)
    return TypeProto()
