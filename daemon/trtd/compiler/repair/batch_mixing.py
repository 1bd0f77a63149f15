"""Shows from a graph that no node makes one sample's result depend on another's values.

A test with made-up samples finds values that are sent to the wrong sample. It may miss a maximum
or a threshold that is taken over the batch, since that shows only with some values.
"""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from trtd.compiler.graph.inference import Value
from trtd.compiler.graph.operators import COUNTING, INDEXING, MEASURING
from trtd.compiler.graph.structure import (
    bodies,
    downstream,
    name_of,
    operands,
    opset_of,
    results,
    scopes,
    walk,
)
from trtd.compiler.graph.tracer import Tracer
from trtd.compiler.repair.combined_axes import axes_combined

_SHAPED_LIKE = (*MEASURING, "EyeLike", "RandomNormalLike", "RandomUniformLike")


def mixing_node(
    model: ir.Model, shapes: Mapping[str, Sequence[int]], batched: set[str], traced: int
) -> ir.Node | None:
    """`model` is in the normal form, and runs at `shapes` with any multiple of `traced` samples."""
    graph, tracer = model.graph, Tracer(model)

    def inputs(batch: int) -> dict[str, Value]:
        given = {}
        for value in graph.inputs:
            sizes = list(map(_size, shapes.get(name := name_of(value)) or value.shape or ()))
            sizes[:1] = [batch] if name in batched else sizes[:1]
            given[name] = Value(int(value.dtype or 0), tuple(sizes))
        return given

    one, other = (tracer.trace(inputs(count * traced)) for count in (2, 3))

    def batch_axes(value: ir.Value) -> list[int] | None:
        """None if the traces do not tell."""
        sizes, again = one.of(value).sizes, other.of(value).sizes
        if sizes is None or again is None or len(sizes) != len(again):
            return None
        return [axis for axis, size in enumerate(sizes) if size != again[axis]]

    samples = {value for value in graph.inputs if value.name in batched}
    samples.update(value for body in scopes(graph)[1:] for value in body.inputs)  # They may be.
    numbered = downstream(graph, lambda node: node.op_type in (*COUNTING, "CumSum", "Range"))
    for node in walk(graph):
        given = [*operands(node), *(value for body in bodies(node) for value in body.outputs)]
        if node.op_type in _SHAPED_LIKE or samples.isdisjoint(given):
            continue
        samples.update(made := results(node))
        if given[0] in samples:
            found, rank = batch_axes(given[0]), len(one.of(given[0]).shape or ())
            # Where nothing is known, the batch is taken to be first.
            places = [0] if found is None else [*found, *(axis - rank for axis in found)]
            if not set(places).isdisjoint(axes_combined(node, opset_of(model))):
                return node
            # A trace leaves `arange(len(x))` as [0], so every sample would read the first.
            if found and _indexed_axis(node) in places and node.inputs[1] not in numbered:
                return node
        has_batch = any(batch_axes(value) for value in given if value in samples)
        # With no axis for the batch the samples have met, and with two each meets every other.
        if has_batch and any(len(axes) != 1 for v in made if (axes := batch_axes(v)) is not None):
            return node
    return None


def _indexed_axis(node: ir.Node) -> int | None:
    """The first, if it has several."""
    if node.op_type not in INDEXING:
        return None
    return node.attributes.get_int("batch_dims" if node.op_type.endswith("ND") else "axis", 0)


def _size(size: int | ir.SymbolicDim) -> int | None:
    return size if isinstance(size, int) else None
