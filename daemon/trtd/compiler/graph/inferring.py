"""Replaces the shapes that an exporter recorded with ones that follow from the model's inputs.

Exporters record the shapes of their one example, and give unequal axes one name.
"""

from collections.abc import Iterator
from copy import deepcopy

from onnx import GraphProto, ModelProto, TensorShapeProto, ValueInfoProto

from trtd.base.patterns import AXIS_PLACEHOLDERS
from trtd.compiler.graph.equalities import unify_axes
from trtd.compiler.graph.normal_form import infer_shapes
from trtd.compiler.graph.traversal import bodies, forget_shape, scopes, walk

_UNNAMED = "trtd_unnamed:"
_NO_NAME = ("", *AXIS_PLACEHOLDERS)


def with_proved_shapes(model: ModelProto) -> ModelProto:
    """Mutates `model`; do not reuse it."""
    recorded_rows = {row.name: deepcopy(row.type) for row in _stacked_rows(model.graph)}
    _name_input_axes(model.graph)
    _forget_shapes(model.graph)
    inferred = infer_shapes(model, data_prop=True)
    unify_axes(inferred.graph)
    # A loop that never runs takes the shape of its empty result from these.
    for row in _stacked_rows(inferred.graph):
        row.type.CopyFrom(recorded_rows[row.name])
    return inferred


def axis_names(graph: GraphProto) -> set[str]:
    """The names that the model's author gave to the axes of its inputs."""
    return {dim.dim_param for dim, _ in _input_axes(graph) if _UNNAMED not in dim.dim_param}


def _name_input_axes(graph: GraphProto) -> None:
    """Inference follows an axis from node to node only by its name."""
    for dim, made_up in _input_axes(graph):
        is_static = dim.HasField("dim_value") and dim.dim_value >= 0
        if not is_static and dim.dim_param in _NO_NAME:
            dim.dim_param = made_up
    # Nothing holds a body to the sizes that it declares.
    for body in scopes(graph)[1:]:
        for dim, made_up in _input_axes(body):
            dim.dim_param = made_up


def _input_axes(graph: GraphProto) -> Iterator[tuple[TensorShapeProto.Dimension, str]]:
    """Each one, with a name that no other axis has."""
    for value in graph.input:
        for position, dim in enumerate(value.type.tensor_type.shape.dim):
            yield dim, f"{_UNNAMED}{value.name}:{position}"


def _forget_shapes(graph: GraphProto) -> None:
    for scope in scopes(graph):
        # Inference prefers what is recorded of a weight, even a blank, to the weight itself.
        weights = {tensor.name for tensor in scope.initializer}
        inputs = {value.name: value for value in scope.input}
        for value in (*scope.value_info, *scope.output):
            if value.name in inputs:
                value.CopyFrom(inputs[value.name])
            elif value.name not in weights:
                forget_shape(value.type)


def _stacked_rows(graph: GraphProto) -> Iterator[ValueInfoProto]:
    """The outputs of each Loop's body that follow its condition and its carried values."""
    for node in walk(graph.node):
        if node.op_type == "Loop":
            for body in bodies(node):
                yield from body.output[len(body.input) - 1 :]
