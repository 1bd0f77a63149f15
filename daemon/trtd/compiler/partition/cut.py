"""The partitioning step of a build."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from trtd.compiler.graph.extraction import declare, extract
from trtd.compiler.graph.index import GraphIndex
from trtd.compiler.graph.inferring import axis_names
from trtd.compiler.graph.model import OnnxModel, byte_size
from trtd.compiler.graph.session import CannotRunGraph, Session
from trtd.compiler.graph.traversal import stored_tensors
from trtd.compiler.partition.boundaries import find_boundaries
from trtd.compiler.partition.dependence import analyse, shape_tensors
from trtd.compiler.partition.placement import Part, place
from trtd.compiler.partition.preparing import prepare
from trtd.compiler.partition.ranges import shape_ranges
from trtd.compiler.partition.tracing import trace
from trtd.runtime.failures import Refused
from trtd.runtime.protocol import Piece, Range


def partition(
    model: Path,
    out: Path,
    *,
    cpu_nodes: Sequence[str],
    unparsable: Sequence[str],
    data: Path | None,
    shapes: Mapping[str, Range],
    values: Mapping[str, Range],
) -> list[Piece]:
    """Write `out/piece-N.onnx` for each piece, and describe them in running order.

    `cpu_nodes` matches as `keep_fp32` does. `unparsable` names nodes as the pieces of an earlier
    call did. `shapes` and `values` are the profile's ranges for the model's own inputs.
    """
    whole = prepare(model, cpu_nodes)
    graph_index = GraphIndex.of(whole.graph)
    dependence = analyse(whole.proto, cpu_nodes, set(unparsable), bounded=values)
    parts = place(graph_index, dependence)
    tracer = partial(trace, whole, graph_index, data=data, shapes=shapes, values=values)
    boundaries = find_boundaries(whole.graph, graph_index, dependence, parts, tracer)
    own_axes = axis_names(whole.graph)

    pieces = []
    for index, part in enumerate(parts):
        inputs = declare(part.inputs, boundaries.types, own_axes, prefix="trtd_in")
        outputs = declare(part.outputs, boundaries.types, own_axes, prefix="trtd_out")
        graph = extract(whole, graph_index, part.nodes, inputs, outputs)
        piece = Piece(
            file=f"piece-{index}.onnx",
            inputs=list(part.inputs),
            outputs=list(part.outputs),
            engine=part.engine,
            why=part.why,
            weight_bytes=sum(map(byte_size, stored_tensors(graph.graph))),
            shapes={},
            values={},
        )
        if part.engine:
            bounded = shape_tensors(graph.graph.node) & values.keys()
            piece["shapes"] = shape_ranges(graph, boundaries, shapes, values)
            piece["values"] = {name: values[name] for name in part.inputs if name in bounded}
        else:
            _check_loads(graph, part)
        graph.save(out, piece["file"], _data_file(part))
        pieces.append(piece)
    return pieces


def _check_loads(graph: OnnxModel, part: Part) -> None:
    """No build tries this piece, so its first user would otherwise be the one to find out."""
    try:
        Session(graph)
    except CannotRunGraph as error:
        raise Refused(
            f"ONNX Runtime cannot load a piece that is left to it ({part.why}): {error}. "
            "Export the model with standard operators."
        ) from error


def _data_file(part: Part) -> str:
    """The graph holds this name, so it must not depend on the piece's place in the chain."""
    return f"weights-{hashlib.sha256(repr(part.outputs).encode()).hexdigest()[:16]}.data"
