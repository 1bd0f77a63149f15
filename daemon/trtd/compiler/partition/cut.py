"""The partitioning step of a build."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import onnx_ir as ir

from trtd.compiler.graph.session import CannotRunGraph, Session
from trtd.compiler.graph.storage import write_model
from trtd.compiler.graph.structure import name_of, shape_sources
from trtd.compiler.partition.boundaries import find_boundaries
from trtd.compiler.partition.dependence import analyse
from trtd.compiler.partition.inference import own_axes, prove_shapes, rename_axes
from trtd.compiler.partition.placement import Part, place
from trtd.compiler.partition.ranges import shape_ranges
from trtd.compiler.partition.simplification import load_simplified
from trtd.compiler.partition.subgraphs import extract, weight_bytes
from trtd.compiler.partition.traces import trace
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
    whole = load_simplified(model, cpu_nodes)
    prove_shapes(whole)
    dependence = analyse(whole, cpu_nodes, set(unparsable), bounded=values)
    parts = place(whole.graph, dependence)
    tracer = partial(trace, whole, data=data, shapes=shapes, values=values)
    boundaries = find_boundaries(whole.graph, dependence, parts, tracer)
    own = own_axes(whole.graph)

    pieces = []
    for index, part in enumerate(parts):
        alone = extract(whole, part.nodes, part.inputs, part.outputs)
        rename_axes(alone.graph.inputs, own, prefix="trtd_in")
        rename_axes(alone.graph.outputs, own, prefix="trtd_out")
        piece = Piece(
            file=f"piece-{index}.onnx",
            inputs=list(map(name_of, part.inputs)),
            outputs=list(map(name_of, part.outputs)),
            engine=part.engine,
            why=part.why,
            weight_bytes=weight_bytes(part.nodes, part.outputs),
            shapes={},
            values={},
        )
        if part.engine:
            bounded = set(map(name_of, shape_sources(part.nodes))) & values.keys()
            piece["shapes"] = shape_ranges(alone, boundaries, shapes, values)
            piece["values"] = {name: values[name] for name in piece["inputs"] if name in bounded}
        else:
            _check_loads(alone, part)
        write_model(alone, out, piece["file"], _data_file(piece))
        pieces.append(piece)
    return pieces


def _check_loads(alone: ir.Model, part: Part) -> None:
    """No build tries this piece, so its first user would otherwise be the one to find out."""
    try:
        Session(alone)
    except CannotRunGraph as error:
        raise Refused(
            f"ONNX Runtime cannot load a piece that is left to it ({part.why}): {error}. "
            "Export the model with standard operators."
        ) from error


def _data_file(piece: Piece) -> str:
    """The graph holds this name, so it must not depend on the piece's place in the chain."""
    outputs = repr(tuple(piece["outputs"]))
    return f"weights-{hashlib.sha256(outputs.encode()).hexdigest()[:16]}.data"
