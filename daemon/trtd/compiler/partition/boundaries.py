"""What is proved, and what was seen, of the tensors that pass between pieces."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from onnx import GraphProto, TypeProto, helper

from trtd.compiler.graph.index import GraphIndex
from trtd.compiler.graph.traversal import downstream
from trtd.compiler.partition.dependence import Dependence
from trtd.compiler.partition.placement import Part
from trtd.compiler.partition.traces import Sizes, Traces
from trtd.runtime.failures import Refused


@dataclass(frozen=True)
class Axis:
    sizes: Sizes
    may_follow_data: bool


@dataclass(frozen=True)
class Boundaries:
    types: dict[str, TypeProto]  # an axis is static or named here only if inference proves it
    traced: dict[str, list[Axis]] = field(default_factory=dict)  # tensors with a dynamic axis
    from_shapes: frozenset[Sizes] = frozenset()  # the axes that do not follow data
    counts: frozenset[Sizes] = frozenset()  # the axes that surely do


def find_boundaries(
    graph: GraphProto,
    graph_index: GraphIndex,
    dependence: Dependence,
    parts: Sequence[Part],
    trace: Callable[[Sequence[str]], Traces],
) -> Boundaries:
    """Runs the model only if inference leaves something open."""
    types = _inferred(graph)
    inner = [name for part in parts for name in part.inputs if name in graph_index.makers]
    for_engines = {name for part in parts if part.engine for name in part.inputs}
    unsized = [name for name in inner if name in for_engines and _is_dynamic(types[name])]
    untyped = [name for name in inner if not types[name].WhichOneof("value")]
    if not unsized and not untyped:
        return Boundaries(types)

    earlier = graph_index.upstream(unsized)
    origins = dependence.sized_by_data & earlier
    counts = [name for name in graph_index.made_by(origins) if _dynamic_axes(types[name]) == 1]
    # These show which sizes were already there before the cut.
    witnesses = [name for name in inner if graph_index.makers[name] in earlier]
    traces = trace(list(dict.fromkeys([*witnesses, *untyped, *counts])))
    for name in (*unsized, *untyped):
        types[name] = _completed(name, types[name], traces, needs_rank=name in unsized)

    origin_names = {graph_index.nodes[at].name for at in origins}
    reached = downstream(graph, lambda node: node.name in origin_names)
    traced = {
        name: _axes(name, types[name], traces, after_origin=name in reached)
        for name in (*graph_index.inputs, *witnesses, *counts)
        if _dynamic_axes(types[name]) and traces.sizes(name)
    }
    return Boundaries(
        types,
        traced,
        frozenset(a.sizes for axes in traced.values() for a in axes if not a.may_follow_data),
        frozenset(a.sizes for name in counts for a in traced[name] if a.may_follow_data),
    )


def _axes(name: str, declared: TypeProto, traces: Traces, *, after_origin: bool) -> list[Axis]:
    """`after_origin`: whether the tensor derives from a node whose output data sizes."""
    axes = []
    for dim, sizes in zip(declared.tensor_type.shape.dim, traces.sizes(name) or (), strict=True):
        in_doubt = after_origin or not traces.follows_shapes(sizes)
        axes.append(Axis(sizes, may_follow_data=in_doubt and not dim.HasField("dim_value")))
    return axes


def _inferred(graph: GraphProto) -> dict[str, TypeProto]:
    types = {name: TypeProto() for node in graph.node for name in node.output}
    types |= {value.name: value.type for value in (*graph.value_info, *graph.output, *graph.input)}
    for tensor in graph.initializer:
        types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
    return types


def _dynamic_axes(declared: TypeProto) -> int:
    return sum(not dim.HasField("dim_value") for dim in declared.tensor_type.shape.dim)


def _is_dynamic(declared: TypeProto) -> bool:
    return not declared.tensor_type.HasField("shape") or _dynamic_axes(declared) > 0


def _completed(name: str, inferred: TypeProto, traces: Traces, *, needs_rank: bool) -> TypeProto:
    """A run shows the element type and the rank, but proves nothing of the sizes."""
    seen = traces.samples[0].types[name].tensor_type
    if not seen.elem_type:
        raise Refused(
            f'"{name}" would pass between pieces, but is not a tensor and has no known type. '
            "Add its maker, its readers and the nodes between them to `cpu_nodes`."
        )
    if needs_rank and traces.sizes(name) is None:
        raise Refused(
            f'the rank of tensor "{name}" changes with the input, and an engine needs one rank. '
            "Add the nodes that read it to `cpu_nodes`."
        )
    if inferred.tensor_type.HasField("shape"):
        return inferred
    axes = [None] * len(seen.shape.dim) if needs_rank else None
    return helper.make_tensor_type_proto(seen.elem_type, axes)
