"""The types that weights and activations are quantised to, and the layers that each takes."""

import importlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from trtd.base.precisions import PRECISIONS, Precision
from trtd.compiler.graph.labels import label
from trtd.compiler.graph.norms import find_norms
from trtd.compiler.graph.operators import MEASURING
from trtd.compiler.graph.structure import Constants, name_of, reads
from trtd.compiler.precision.cancellation import cancelling_nodes
from trtd.compiler.precision.halves import BF16
from trtd.compiler.precision.magnitudes import Magnitudes
from trtd.runtime.arrays import Array

_Weights = dict[ir.Node, ir.TensorProtocol]
_WEIGHT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_MOST_COLOURS = 4
FEWEST_CHANNELS = 16  # Of a tile of the tensor cores, in eight bits.
_MOST_SPARED = 0.75  # Of all layers' weights. Past this, the model is little else.
_MOST_ON_LARGE_VALUES = 0.25  # Likewise. Nothing shows that these need their exact weights.
_MOST_BEFORE_OUTPUT = 0.125  # Likewise. These are left out only to save activation memory.


@dataclass(frozen=True)
class Blocks:
    """Of a format in which a few weights of one channel share a scale."""

    sizes: tuple[int, ...]  # The first that divides a layer's inputs is taken.
    # From `weights[inputs, outputs]`, the size, the scales' type and the moments: steps and scales.
    round: Callable[[Array, int, np.dtype[Any], Array | None], tuple[Array, Array]]


@dataclass(frozen=True)
class Format:
    """All are signed and symmetric. A quantising pass has its own as `FORMAT`."""

    name: Precision
    element_type: ir.DataType
    largest: int
    opset: int  # The first with this form of Q/DQ, and with 16-bit scales.
    operators: tuple[str, ...]
    blocks: Blocks | None = None
    joins_own_nodes: bool = False  # It quantises what a graph's own Q/DQ nodes leave.
    # Whether TensorRT has a fast kernel for a Conv: from its channels in one group, its output
    # channels, its kernel's shape and whether it has groups.
    convolves_fast: Callable[[int, int, Sequence[int], bool], bool] = lambda *_: True

    def with_least_block(self, least: int) -> "Format":
        if not self.blocks:
            return self
        sizes = tuple(size for size in self.blocks.sizes if size >= least)
        return replace(self, blocks=replace(self.blocks, sizes=sizes))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.element_type.numpy()

    def scales(self, limits: Array, dtype: np.dtype[Any]) -> Array:
        """Of this type, and large enough to cover the limits."""
        exact = (limits / self.largest).astype(np.float32)
        # TensorRT refuses a scale of zero, and a GPU flushes a subnormal fp32 one to zero.
        exact = np.where(exact >= np.finfo(np.float32).tiny, exact, np.float32(1 / self.largest))
        rounded = exact.astype(dtype)
        if dtype == np.float32:
            return rounded
        # The next bit pattern is the next larger number.
        return np.asarray(rounded.view(np.uint16) + (rounded < exact)).view(dtype)

    def steps(self, values: Array, scales: Array) -> Array:
        steps = np.clip(values / scales.astype(np.float32), -self.largest, self.largest)
        return np.asarray(np.rint(steps) if self.dtype.kind == "i" else steps).astype(self.dtype)


def format_of(precision: Precision) -> Format:
    """Of a precision that is quantised."""
    found: Format = importlib.import_module(f"trtd.compiler.passes.{precision}").FORMAT
    return found


def formats() -> list[Format]:
    return [format_of(name) for name, row in PRECISIONS.items() if row.is_quantised]


@dataclass(frozen=True)
class Layer:
    """It has the names of its tensors, so that it stands for that layer in a clone too."""

    name: str  # No other layer has it.
    operator: str
    output: str
    source: str
    weight: str
    axis: int  # Of the weights, over output channels.
    size: int  # How many weights it has.
    block: int | None  # How many weights along the other axis share a scale, if not all.
    transposes_source: bool


def find_layers(nodes: Iterable[ir.Node], weights: Constants, format: Format) -> list[Layer]:
    found = []
    for node in nodes:
        if node.domain or node.op_type not in format.operators:
            continue
        if len(node.inputs) < 2 or node.inputs[0] in weights:
            continue
        weight = weights.get(node.inputs[1])
        if weight is None or weight.dtype not in _WEIGHT_TYPES:
            continue
        if (axis := _channel_axis(node, len(shape := weight.shape.numpy()))) is None:
            continue
        sizes = format.blocks.sizes if format.blocks else ()
        block = next((size for size in sizes if shape[1 - axis] % size == 0), None)
        if block or not format.blocks:
            found.append((node, axis, weight.size, block))
    labels = Counter(label(node) for node, *_ in found)
    return [
        Layer(
            label(node) if labels[label(node)] == 1 else name_of(node.outputs[0]),
            node.op_type,
            name_of(node.outputs[0]),
            name_of(node.inputs[0]),
            name_of(node.inputs[1]),
            axis,
            size,
            block,
            bool(node.attributes.get_int("transA")),
        )
        for node, axis, size, block in found
    ]


def spared_layers(graph: ir.Graph, weights: Constants) -> set[ir.Node]:
    """The output layers, whose error no later layer averages out, and the filters of raw pixels.

    Those have a few weights each, which must cancel exactly on a flat area.
    """
    spared = _last_of(graph, layers := _weighted(graph, weights))
    spared.update(
        node
        for node, weight in layers.items()
        if node.op_type == "Conv"
        and weight.shape.numpy()[1] * node.attributes.get_int("group", 1) <= _MOST_COLOURS
    )
    return _if_few(spared, layers, _MOST_SPARED)


def slow_layers(graph: ir.Graph, weights: Constants, format: Format) -> set[ir.Node]:
    """Those that would be no faster with their inputs quantised.

    Some have no fast kernel. A product that widens its rows just for an output layer would lose
    its fused activation function, and so hold the widest tensor of the graph twice.
    """
    layers, slow, widening = _weighted(graph, weights), set(), set()
    for node, weight in layers.items():
        shape = weight.shape.numpy()
        if node.op_type == "Conv":
            is_grouped = node.attributes.get_int("group", 1) > 1
            if not format.convolves_fast(shape[1], shape[0], shape[2:], is_grouped):
                slow.add(node)
        elif len(shape) == 2 and (axis := _channel_axis(node, 2)) is not None:
            if min(shape) < FEWEST_CHANNELS:
                slow.add(node)
            elif shape[axis] > shape[1 - axis]:
                widening.add(node)
    before_output = _last_of(graph, layers.keys() - _last_of(graph, layers))
    return slow | _if_few(widening & before_output, layers, _MOST_BEFORE_OUTPUT)


def _last_of(graph: ir.Graph, layers: Collection[ir.Node]) -> set[ir.Node]:
    """Those that no other of them follows."""
    followed: set[ir.Value] = set()
    for node in reversed(graph):
        is_followed = node.op_type not in MEASURING and not followed.isdisjoint(node.outputs)
        if is_followed or node in layers:
            followed.update(reads(node))
    return {node for node in layers if node.outputs[0] not in followed}


def raw_layers(graph: ir.Graph, weights: Constants) -> set[ir.Node]:
    """Those that read amounts, times or sound. Only samples show what rounded weights do there."""
    # bf16 has fp32's range, so that only the inputs make a value large.
    found = Magnitudes(graph, weights, find_norms(graph), BF16)
    layers = _weighted(graph, weights)
    on_large_values = (found.on_large_values - found.exacting) & layers.keys()
    exacting = found.exacting | cancelling_nodes(graph, weights)
    return exacting | _if_few(on_large_values, layers, _MOST_ON_LARGE_VALUES)


def _weighted(graph: ir.Graph, weights: Constants) -> _Weights:
    return {
        node: weights[node.inputs[1]]
        for node in graph
        if node.op_type in _WEIGHTED and node.inputs[1] in weights and node.inputs[0] not in weights
    }


def _if_few(chosen: set[ir.Node], layers: _Weights, share: float) -> set[ir.Node]:
    """None of them, if they have more than this share of the layers' weights."""
    total = sum(weight.size for weight in layers.values())
    return chosen if sum(layers[node].size for node in chosen) <= share * total else set()


def _channel_axis(node: ir.Node, rank: int) -> int | None:
    return {
        "Conv": 0,
        "ConvTranspose": 1 if node.attributes.get_int("group", 1) == 1 else None,
        "Gemm": 0 if node.attributes.get_int("transB") else 1,
        "MatMul": 1 if rank == 2 else None,
    }[node.op_type]
