"""Gives each tensor only the shape that follows from the model's inputs, whatever their sizes.

Exporters record the shapes of their one example, and give unequal axes one name. The symbolic
inference that repairs use assumes too much as well: that two axes which broadcast are equal, and
that a loop never breaks. A piece that declared either would refuse inputs that the model takes.
"""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import Any

import onnx_ir as ir

from trtd.base.patterns import AXIS_PLACEHOLDERS
from trtd.compiler.graph.normalisation import infer_shapes
from trtd.compiler.graph.operators import BROADCASTING
from trtd.compiler.graph.structure import bodies, operands, walk
from trtd.compiler.partition.subgraphs import made_by

Axis = int | str | None  # a size, a name, or nothing known
Shape = list[Axis]

_UNNAMED = "trtd_unnamed:"
_NO_NAME = (None, "", *AXIS_PLACEHOLDERS)


def axes_of(value: ir.Value) -> Shape | None:
    """None if its rank is unknown, or if it is not a tensor."""
    if value.shape is None or not isinstance(value.type, ir.TensorType):
        return None
    return [size if isinstance(size, int) else size.value or None for size in value.shape]


def prove_shapes(model: ir.Model) -> None:
    graph = model.graph
    # A loop that never runs takes the shape of its empty result from these.
    recorded_rows = [(row, row.type, row.shape) for row in _stacked_rows(graph)]
    _name_input_axes(graph)
    for value in made_by(walk(graph)):
        value.shape = None
    infer_shapes(model, data_prop=True)
    _unify_axes(graph)
    for row, type, shape in recorded_rows:
        row.type, row.shape = type, shape


def own_axes(graph: ir.Graph) -> set[Axis]:
    """The names that the model's author gave to the axes of its inputs."""
    axes = (axis for value in graph.inputs for axis in axes_of(value) or ())
    return {axis for axis in axes if isinstance(axis, str) and _UNNAMED not in axis}


def rename_axes(values: Sequence[ir.Value], own: Container[Axis], prefix: str) -> None:
    """An axis keeps a name that the model's inputs have, and gets one if another here equals it.

    The names that inference makes up are numbered through the whole model, so none is kept.
    """
    shapes = {value: axes_of(value) for value in values}
    names = (axis for shape in shapes.values() for axis in shape or () if isinstance(axis, str))
    uses = Counter(name for name in names if name not in own)
    shared = [name for name, count in uses.items() if count > 1]
    new: dict[Axis, Axis] = dict.fromkeys(uses)
    new.update((name, f"{prefix}_{number}") for number, name in enumerate(shared))
    for value, shape in shapes.items():
        value.shape = None if shape is None else ir.Shape([new.get(axis, axis) for axis in shape])


def _name_input_axes(graph: ir.Graph) -> None:
    """Inference follows an axis from node to node only by its name."""
    for scope in (graph, *graph.subgraphs()):
        for value in scope.inputs:
            if shape := axes_of(value):
                for position, axis in enumerate(shape):
                    is_open = axis < 0 if isinstance(axis, int) else axis in _NO_NAME
                    # Nothing holds a body to the sizes that it declares.
                    if is_open or scope is not graph:
                        shape[position] = f"{_UNNAMED}{value.name}:{position}"
                value.shape = ir.Shape(shape)


def _stacked_rows(graph: ir.Graph) -> Iterator[ir.Value]:
    """The outputs of each Loop's body that follow its condition and its carried values."""
    for node in walk(graph):
        if node.op_type == "Loop":
            for body in bodies(node):
                yield from body.outputs[len(body.inputs) - 1 :]


def _unify_axes(graph: ir.Graph) -> None:
    """Give one name to axes that are equal for every input, where ONNX's inference makes a new one.

    TensorRT-RTX fails to build some graphs unless it is told, by name, that their axes agree.
    """
    met = {axis for value in graph.inputs for axis in axes_of(value) or ()}
    same: dict[Axis, Axis] = {}
    for node in graph:
        for value in node.outputs:
            if not (shape := axes_of(value)):
                continue
            for position, axis in _kept_axes(node, len(shape)):
                # Only the node that a name was made up for can say what it stands for.
                made_up = shape[position]
                if isinstance(made_up, str) and made_up not in met and isinstance(axis, str):
                    same[made_up] = axis
            met.update(shape)
            value.shape = ir.Shape([same.get(axis, axis) for axis in shape])


def _kept_axes(node: ir.Node, rank: int) -> Iterator[tuple[int, Axis]]:
    """Positions in the node's output, each with the axis of an input that it must equal."""
    inputs = [shape for shape in map(axes_of, operands(node)) if shape is not None]
    if node.domain or len(inputs) < len(operands(node)):
        return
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


def _padded_to_same(node: ir.Node, image: Shape, kernel: Shape) -> Iterator[tuple[int, Axis]]:
    given: dict[str, Any] = {name: each.value for name, each in node.attributes.items()}
    count = len(kernel)
    strides, dilations = (given.get(name, [1] * count) for name in ("strides", "dilations"))
    pads = given.get("pads", [0] * 2 * count)
    is_automatic = given.get("auto_pad", "").startswith("SAME")
    for axis, size in enumerate(kernel):
        reach = dilations[axis] * (size - 1) if isinstance(size, int) else None
        if strides[axis] == 1 and (is_automatic or reach == pads[axis] + pads[count + axis]):
            yield 2 + axis, image[2 + axis]
