"""Finds the layers that can be quantised."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from onnx import NodeProto, TensorProto

from trtd.compiler.graph.exemptions import label
from trtd.compiler.graph.operators import STANDARD_DOMAINS
from trtd.compiler.passes.formats import INT4, Format

_BLOCKS = (64, 32, 16)


@dataclass(frozen=True)
class Layer:
    name: str  # No other layer has it.
    output: str
    source: str
    weight: str
    axis: int  # Of the weights, over output channels.
    size: int  # How many weights it has.
    block: int | None  # How many weights along the other axis share a scale, if not all.
    transposes_source: bool


def find_layers(
    nodes: Iterable[NodeProto],
    weights: Mapping[str, TensorProto],
    format: Format,
    weight_types: Collection[int],
) -> list[Layer]:
    found = []
    for node in nodes:
        if node.domain not in STANDARD_DOMAINS or node.op_type not in format.operators:
            continue
        if len(node.input) < 2 or node.input[0] in weights:
            continue
        weight = weights.get(node.input[1])
        if weight is None or weight.data_type not in weight_types:
            continue
        if (axis := _channel_axis(node, weight)) is None:
            continue
        block = None
        if format is INT4:
            block = next((size for size in _BLOCKS if weight.dims[1 - axis] % size == 0), None)
        if block or format is not INT4:
            found.append((node, axis, math.prod(weight.dims), block))
    labels = Counter(label(node) for node, *_ in found)
    return [
        Layer(
            label(node) if labels[label(node)] == 1 else node.output[0],
            node.output[0],
            node.input[0],
            node.input[1],
            axis,
            size,
            block,
            bool(_setting(node, "transA", 0)),
        )
        for node, axis, size, block in found
    ]


def _channel_axis(node: NodeProto, weight: TensorProto) -> int | None:
    return {
        "Conv": 0,
        "ConvTranspose": 1 if _setting(node, "group", 1) == 1 else None,
        "Gemm": 0 if _setting(node, "transB", 0) else 1,
        "MatMul": 1 if len(weight.dims) == 2 else None,
    }[node.op_type]


def _setting(node: NodeProto, name: str, default: int) -> int:
    return next((each.i for each in node.attribute if each.name == name), default)
