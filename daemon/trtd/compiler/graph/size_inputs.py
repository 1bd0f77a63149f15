"""Finds the inputs whose values are sizes, in integers or in floats."""

import math
from collections.abc import Collection, Iterator

import onnx_ir as ir

from trtd.compiler.graph.inference import declared
from trtd.compiler.graph.operators import RESHAPING
from trtd.compiler.graph.structure import name_of, readers, shape_sources

_MOST_ELEMENTS = 8  # TensorRT's limit on axes, and so on the length of a shape tensor.
_SAME_VALUES = RESHAPING | {"Cast", "Concat", "Gather", "Slice", "Split"}


def whole_number_floats(graph: ir.Graph) -> list[str]:
    """The float inputs that the graph takes for sizes as they are, and not as scales."""
    sizing = shape_sources(graph)
    return [
        name_of(value)
        for value in graph.inputs
        if value in sizing and _is_small(value) and value.dtype and value.dtype.is_floating_point()
        if any(_is_integer_size(node, sizing) for node in _casts_of(value))
    ]


def _casts_of(value: ir.Value) -> Iterator[ir.Node]:
    through = _SAME_VALUES - {"Cast"}
    return (node for node, _ in readers(value, through) if node.op_type == "Cast")


def _is_integer_size(cast: ir.Node, sizing: Collection[ir.Value]) -> bool:
    if ir.DataType(cast.attributes["to"].as_int()).is_integer():
        return cast.outputs[0] in sizing
    return any(_is_integer_size(node, sizing) for node in _casts_of(cast.outputs[0]))


def sizing_candidates(graph: ir.Graph, integers: Collection[str]) -> list[ir.Value]:
    """Those that TensorRT may make shape tensors. `integers` are floats that will be retyped."""
    sizing, kinds = shape_sources(graph), (ir.DataType.INT32, ir.DataType.INT64)
    typed = (each for each in graph.inputs if each.dtype in kinds or each.name in integers)
    return [each for each in typed if each in sizing and _is_small(each)]


def _is_small(value: ir.Value) -> bool:
    return 0 < count_of(value) <= _MOST_ELEMENTS


def count_of(value: ir.Value) -> int:
    """0 unless it is a number, or a list of a fixed length."""
    sizes = declared(value).sizes
    return math.prod(sizes) if sizes is not None and len(sizes) <= 1 else 0
