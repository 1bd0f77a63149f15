"""What is proved, and what was seen, of the tensors that pass between pieces."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from trtd.compiler.graph.inference import declared
from trtd.compiler.graph.structure import downstream, name_of
from trtd.compiler.partition.dependence import Dependence
from trtd.compiler.partition.placement import Part
from trtd.compiler.partition.subgraphs import in_order, made_by, upstream
from trtd.compiler.partition.traces import Sizes, Traces
from trtd.runtime.failures import Refused


@dataclass(frozen=True)
class Axis:
    sizes: Sizes
    may_follow_data: bool


@dataclass(frozen=True)
class Boundaries:
    traced: dict[str, list[Axis]] = field(default_factory=dict)  # tensors with a dynamic axis
    from_shapes: frozenset[Sizes] = frozenset()  # the axes that do not follow data
    counts: frozenset[Sizes] = frozenset()  # the axes that surely do


def find_boundaries(
    graph: ir.Graph,
    dependence: Dependence,
    parts: Sequence[Part],
    trace: Callable[[Sequence[ir.Value]], Traces],
) -> Boundaries:
    """Runs the model only if inference leaves something open, and records the types it shows."""
    inner = [value for part in parts for value in part.inputs if not value.is_graph_input()]
    for_engines = {value for part in parts if part.engine for value in part.inputs}
    unsized = [value for value in inner if value in for_engines and declared(value).sizes is None]
    untyped = [value for value in inner if value.type is None]
    if not unsized and not untyped:
        return Boundaries()

    earlier = upstream(unsized)
    origins = dependence.sized_by_data & earlier
    counts = [value for value in made_by(in_order(graph, origins)) if _dynamic_axes(value) == 1]
    # These show which sizes were already there before the cut.
    witnesses = [value for value in inner if value.producer() in earlier]
    traces = trace(list(dict.fromkeys([*witnesses, *untyped, *counts])))
    for value in (*unsized, *untyped):
        _complete(value, traces, needs_rank=value in unsized)

    reached = downstream(graph, lambda node: node in origins)
    traced = {
        name_of(value): _axes(value, traces, after_origin=value in reached)
        for value in (*graph.inputs, *witnesses, *counts)
        if _dynamic_axes(value) and traces.sizes(value)
    }
    return Boundaries(
        traced,
        frozenset(a.sizes for axes in traced.values() for a in axes if not a.may_follow_data),
        frozenset(a.sizes for v in counts for a in traced[name_of(v)] if a.may_follow_data),
    )


def _axes(value: ir.Value, traces: Traces, *, after_origin: bool) -> list[Axis]:
    """`after_origin`: whether the tensor derives from a node whose output data sizes."""
    axes = []
    for proved, sizes in zip(declared(value).shape or (), traces.sizes(value) or (), strict=True):
        in_doubt = after_origin or not traces.follows_shapes(sizes)
        axes.append(Axis(sizes, may_follow_data=in_doubt and proved is None))
    return axes


def _dynamic_axes(value: ir.Value) -> int:
    return (declared(value).shape or ()).count(None)


def _complete(value: ir.Value, traces: Traces, *, needs_rank: bool) -> None:
    """A run shows the element type and the rank, but proves nothing of the sizes."""
    name = name_of(value)
    if not (seen := traces.samples[0].seen[name]).dtype:
        raise Refused(
            f'"{name}" would pass between pieces, but is not a tensor and has no known type. '
            "Add its maker, its readers and the nodes between them to `cpu_nodes`."
        )
    if needs_rank and traces.sizes(value) is None:
        raise Refused(
            f'the rank of tensor "{name}" changes with the input, and an engine needs one rank. '
            "Add the nodes that read it to `cpu_nodes`."
        )
    if declared(value).shape is None:
        value.type = ir.TensorType(ir.DataType(seen.dtype))
        value.shape = ir.Shape([None] * len(seen.shape or ())) if needs_rank else None
