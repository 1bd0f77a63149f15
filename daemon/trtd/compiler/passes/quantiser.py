"""Makes the Q/DQ nodes of one layer, in the form that TensorRT fuses."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.traversal import add_constant
from trtd.compiler.passes.blocks import round_in_blocks
from trtd.compiler.passes.formats import Format
from trtd.compiler.passes.halves import Half
from trtd.compiler.passes.layers import Layer
from trtd.runtime.arrays import Array
from trtd.runtime.failures import Refused


class _Rounded(NamedTuple):
    steps: Array
    scales: Array  # Of the same rank.


@dataclass
class Quantiser:
    """`half` is the type that a conversion gave the layer, or None if it has the model's own."""

    model: OnnxModel
    weights: Mapping[str, TensorProto]
    format: Format
    limits: Mapping[str, float]  # By activation. Empty if only weights are quantised.
    moments: Mapping[str, Array]  # By layer.
    _rounded: dict[str, _Rounded] = field(default_factory=dict)

    def activation_name(self, layer: Layer, half: Half | None) -> str:
        return f"{layer.source}__trtd_{self.format.name}{_suffix(half)}"

    def weight_name(self, layer: Layer, half: Half | None) -> str:
        return f"{layer.weight}__trtd_{self.format.name}_axis{layer.axis}{_suffix(half)}"

    def activation_nodes(
        self, graph: GraphProto, layer: Layer, half: Half | None
    ) -> list[NodeProto]:
        name, source = self.activation_name(layer, half), layer.source + _suffix(half)
        scale = self.format.scales(np.array(self.limits[layer.source]), self._dtype(layer, half))
        parameters = self._add_parameters(graph, name, scale, half)
        return [
            helper.make_node("QuantizeLinear", [source, *parameters], [f"{name}.q"]),
            helper.make_node("DequantizeLinear", [f"{name}.q", *parameters], [name]),
        ]

    def weight_node(self, graph: GraphProto, layer: Layer, half: Half | None) -> NodeProto:
        name, (steps, scales) = self.weight_name(layer, half), self._round(layer, half)
        stored = add_constant(graph, f"{name}.q", steps)
        if not layer.block:
            inputs = [stored, *self._add_parameters(graph, name, scales.ravel(), half)]
            return helper.make_node("DequantizeLinear", inputs, [name], axis=layer.axis)
        inputs = [stored, add_constant(graph, f"{name}.scale{_suffix(half)}", scales)]
        return helper.make_node(
            "DequantizeLinear", inputs, [name], axis=1 - layer.axis, block_size=layer.block
        )

    def exact(self, layer: Layer) -> Array:
        return self.model.array(self.weights[layer.weight])

    def dequantised(self, layer: Layer, half: Half | None) -> Array:
        """In the type of the model's own weights."""
        steps, scales = (each.astype(np.float32) for each in self._round(layer, half))
        if layer.block:
            scales = scales.repeat(layer.block, axis=1 - layer.axis)
        return np.ascontiguousarray(steps * scales, self._dtype(layer, None))

    def _round(self, layer: Layer, half: Half | None) -> _Rounded:
        if (name := self.weight_name(layer, half)) in self._rounded:
            return self._rounded[name]
        values, dtype = self.exact(layer).astype(np.float32, copy=False), self._dtype(layer, half)
        if not np.isfinite(values).all():
            raise Refused(
                f'weight "{self.weights[layer.weight].name}" holds NaN or infinity, which '
                f"{self.format.name} cannot. Name the layer that reads it in keep_fp32."
            )
        if layer.block:
            order = (1 - layer.axis, layer.axis)
            moments = self.moments.get(layer.name)
            parts = round_in_blocks(values.transpose(order), layer.block, dtype, moments)
            rounded = _Rounded(*(np.ascontiguousarray(each.transpose(order)) for each in parts))
        else:
            others = tuple(other for other in range(values.ndim) if other != layer.axis)
            scales = self.format.scales(np.abs(values).max(others, keepdims=True, initial=0), dtype)
            rounded = _Rounded(self.format.steps(values, scales), scales)
        return self._rounded.setdefault(name, rounded)

    def _dtype(self, layer: Layer, half: Half | None) -> np.dtype[Any]:
        element_type = half.element_type if half else self.weights[layer.weight].data_type
        return helper.tensor_dtype_to_np_dtype(element_type)

    def _add_parameters(
        self, graph: GraphProto, name: str, scales: Array, half: Half | None
    ) -> list[str]:
        return [
            add_constant(graph, f"{name}.scale{_suffix(half)}", scales),
            add_constant(graph, f"{name}.zero", np.zeros(scales.shape, self.format.dtype)),
        ]


def _suffix(half: Half | None) -> str:
    return half.suffix if half else ""
