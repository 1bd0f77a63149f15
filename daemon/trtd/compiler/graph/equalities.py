"""Proves axes equal where ONNX's inference gives up and makes a new name.

TensorRT-RTX fails to build some graphs unless it is told, by name, that their inputs' axes agree.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from onnx import GraphProto, NodeProto, TensorShapeProto, helper

from trtd.compiler.graph.operators import BROADCASTING

Axis = int | str | None  # a size, a name, or nothing known
Shape = list[Axis]


def unify_axes(graph: GraphProto) -> None:
    """Give one name to axes that are equal for every input. Shapes must have been inferred."""
    recorded = {
        value.name: value.type.tensor_type.shape
        for value in (*graph.value_info, *graph.output, *graph.input)
        if value.type.tensor_type.HasField("shape")
    }
    shapes: dict[str, Shape] = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    shapes |= {value.name: _axes(value.type.tensor_type.shape, {}) for value in graph.input}
    met = {axis for shape in shapes.values() for axis in shape}
    same: dict[str, str] = {}
    for node in graph.node:
        for name in filter(recorded.__contains__, node.output):
            dims = recorded[name].dim
            for position, axis in _kept_axes(node, shapes, len(dims)):
                # Only the node that a name was made up for can say what it stands for.
                made_up = dims[position].dim_param
                if made_up and made_up not in met and isinstance(axis, str):
                    same[made_up] = axis
            met.update(dim.dim_param for dim in dims)
            shapes[name] = _axes(recorded[name], same)
    for shape in recorded.values():
        for dim in shape.dim:
            if dim.dim_param in same:
                dim.dim_param = same[dim.dim_param]


def _axes(shape: TensorShapeProto, same: Mapping[str, str]) -> Shape:
    return [
        dim.dim_value
        if dim.HasField("dim_value")
        else same.get(dim.dim_param, dim.dim_param) or None
        for dim in shape.dim
    ]


def _kept_axes(
    node: NodeProto, shapes: Mapping[str, Shape], rank: int
) -> Iterator[tuple[int, Axis]]:
    """Positions in the node's output, each with the axis of an input that it must equal."""
    if node.domain or not all(name in shapes for name in node.input if name):
        return
    inputs = [shapes[name] for name in node.input if name]
    if node.op_type in BROADCASTING:
        yield from _broadcast(inputs, rank)
    elif node.op_type == "MatMul" and min(map(len, inputs)) >= 2:
        yield from _broadcast([shape[:-2] for shape in inputs], rank - 2)
    elif node.op_type == "Conv":
        yield from _padded_to_same(node, image=inputs[0], kernel=inputs[1][2:])


def _broadcast(inputs: Sequence[Shape], rank: int) -> Iterator[tuple[int, Axis]]:
    aligned = [[1] * (rank - len(shape)) + shape for shape in inputs]
    for position in range(rank):
        # Two different names prove nothing: either might turn out to be 1.
        if len(axes := {shape[position] for shape in aligned} - {1}) == 1:
            yield position, axes.pop()


def _padded_to_same(node: NodeProto, image: Shape, kernel: Shape) -> Iterator[tuple[int, Axis]]:
    given: dict[str, Any] = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    count = len(kernel)
    strides, dilations = (given.get(name, [1] * count) for name in ("strides", "dilations"))
    pads = given.get("pads", [0] * 2 * count)
    is_automatic = given.get("auto_pad", b"").startswith(b"SAME")
    for axis, size in enumerate(kernel):
        reach = dilations[axis] * (size - 1) if isinstance(size, int) else None
        if strides[axis] == 1 and (is_automatic or reach == pads[axis] + pads[count + axis]):
            yield 2 + axis, image[2 + axis]
