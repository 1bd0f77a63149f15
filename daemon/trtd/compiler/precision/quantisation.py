"""Puts Q/DQ nodes before the layers that carry weights, and the rest in the fallback precision.

Biases and results are left alone, as are other operators but for residual sums: quantising those
makes transformers give garbage. So are the model's output layers.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from trtd.base.precisions import PRECISIONS
from trtd.compiler.graph.labels import is_exempt, listing
from trtd.compiler.graph.storage import array
from trtd.compiler.graph.structure import (
    Constants,
    add_constant,
    bodies,
    constants,
    drop_unused_constants,
    forget_types,
    name_of,
    new_node,
    walk,
)
from trtd.compiler.precision.calibration import Method, calibrate, measure_moments
from trtd.compiler.precision.halves import BF16, HALVES, Half, half_of, original_name
from trtd.compiler.precision.halving import raise_for_bf16, require_opset, to_half
from trtd.compiler.precision.layers import (
    Format,
    Layer,
    find_layers,
    formats,
    raw_layers,
    slow_layers,
    spared_layers,
)
from trtd.compiler.precision.residuals import Residual, find_residuals
from trtd.runtime.arrays import Array
from trtd.runtime.failures import Refused


def quantise(
    model: ir.Model, format: Format, settings: Mapping[str, Any], data: Path | None
) -> list[str]:
    """Rewrite the model in place, and return notes."""
    if _has_own_quantisation(model.graph, format):
        return ["the graph already has Q/DQ nodes, so it is built as it is"]
    quantisation = Quantisation(model, format, settings, data)
    return quantisation.apply(model, settings.get("kept_in_fallback", ()))


def _has_own_quantisation(graph: ir.Graph, format: Format) -> bool:
    """Refuses Q/DQ nodes of another type."""
    nodes = [n for n in walk(graph) if n.op_type in ("QuantizeLinear", "DequantizeLinear")]
    if format.joins_own_nodes or not nodes:
        return False
    known = constants(graph)
    types = {int(known[value].dtype) for node in nodes for value in node.inputs if value in known}
    types |= {node.attributes.get_int("output_dtype", 0) for node in nodes}
    if format.element_type in types:
        return True
    own = next((each.name for each in formats() if each.element_type in types), None)
    raise Refused(
        f'precision "{format.name}" cannot be applied: the graph is already quantised'
        f"{f' to {own}' if own else ''}. Use the export that is not, or remove precision."
    )


class Quantisation:
    """Calibrates once, for any choice of the layers to leave out. Raises the model's opset."""

    def __init__(
        self, model: ir.Model, format: Format, settings: Mapping[str, Any], data: Path | None
    ) -> None:
        self._format = format.with_least_block(settings.get("least_block") or 0)
        self._keep_fp32 = settings["keep_fp32"]
        self._exempt = settings.get("not_quantised", self._keep_fp32)
        self._method: Method = settings["calibration_method"] or "minmax"
        self.fallback = HALVES.get(settings.get("fallback_precision") or "fp32")
        has_activations = PRECISIONS[format.name].needs_calibration
        self.weights_only = not has_activations or bool(settings.get("weights_only"))
        if data is None and not self.weights_only:
            raise Refused(
                f"{format.name} needs calibration data, since the graph has no Q/DQ nodes. "
                'Add under [build]:\n    calibration = { data = "FILE.npz" }'
            )
        require_opset(model, format.opset, format.name)
        if self.fallback is BF16:
            raise_for_bf16(model)

        weights = constants(model.graph)
        spared = spared_layers(model.graph, weights)
        if data is None:
            spared |= raw_layers(model.graph, weights)
        # With calibration, something is quantised. Its samples will show what that costs.
        choices = [spared]
        if not self.weights_only:
            choices = [spared | slow_layers(model.graph, weights, format), spared, set()]
        found = (self._find((n for n in model.graph if n not in out), weights) for out in choices)
        self.layers = next(filter(None, found), [])
        self.residuals = [] if self.weights_only else find_residuals(model.graph, self.layers)
        self._misfits = self._without_block(model.graph, format, spared)
        limits, moments = {}, {}
        if data and not self.weights_only:
            if not self.layers:
                raise Refused(
                    f"{format.name} has nothing to quantise: {self._takes()}. "
                    'Use precision = "fp16".'
                )
            tensors = [x.source for x in self.layers] + [x.source for x in self.residuals]
            limits = calibrate(model, tensors, data, self._method)
        elif data and self.layers:
            moments = measure_moments(model, self.layers, data)
        by_name = {name_of(value): tensor for value, tensor in weights.items()}
        self.quantiser = Quantiser(by_name, format, limits, moments)

    def apply(self, model: ir.Model, left_out: Collection[str]) -> list[str]:
        """Rewrite the model, or a clone of it, in place. Returns notes."""
        graph = model.graph
        layers = {layer.output: layer for layer in self.layers if layer.name not in left_out}
        notes = self._notes(graph, layers)
        if self.fallback:
            notes += to_half(model, self._keep_fp32, self.fallback, may_be_idle=bool(layers))
        made: Made = {}
        sums = {each.output: each for each in self.residuals if each.layer.output in layers}
        for node in [node for node in graph if node.op_type != "Cast"]:
            output = original_name(name_of(node.outputs[0]))
            if residual := sums.get(output):
                half = half_of(name_of(node.outputs[0]))
                self.quantiser.activation(node, residual, half, made)
            elif layer := layers.get(output):
                half = half_of(read) if (read := name_of(node.inputs[1])) != layer.weight else None
                if not self.weights_only:
                    self.quantiser.activation(node, layer, half, made)
                node.replace_input_with(1, self.quantiser.weight(node, layer, half, made))
        drop_unused_constants(graph)
        forget_types(graph)
        return notes

    def _find(self, nodes: Iterable[ir.Node], weights: Constants) -> list[Layer]:
        free = (node for node in nodes if not is_exempt(node, self._exempt))
        return find_layers(free, weights, self._format)

    def _without_block(
        self, graph: ir.Graph, format: Format, spared: set[ir.Node]
    ) -> list[ir.Node]:
        """The layers that need a block of `format` that the backend lacks."""
        if format == self._format:
            return []
        free = [n for n in graph if n not in spared and not is_exempt(n, self._exempt)]
        outputs = {layer.output for layer in find_layers(free, constants(graph), format)}
        outputs -= {layer.output for layer in self.layers}
        return [node for node in free if node.outputs[0].name in outputs]

    def _takes(self) -> str:
        *others, last = self._format.operators
        weights = "constant weights"
        if self._format.blocks:
            weights += f" for a multiple of {min(self._format.blocks.sizes)} inputs"
        nodes = f"{', '.join(others)} and {last} nodes with {weights}"
        return f"it takes {nodes}, outside If, Loop and keep_fp32"

    def _notes(self, graph: ir.Graph, layers: Mapping[str, Layer]) -> list[str]:
        name, rest = self._format.name, self.fallback.name if self.fallback else "fp32"
        count = f"{len(layers)} of the graph's layers"
        if not self.layers:
            notes = [f"{name} has no effect, and the graph is in {rest}: {self._takes()}"]
            notes[0] += ", and spares the output layers and those on raw values"
        elif not self.weights_only:
            notes = [f"{name}: quantised {count}, calibrated by {self._method}"]
        else:
            fitted = ", fitted to the calibration data" if self.quantiser.moments else ""
            notes = [f"{name}: quantised the weights of {count}{fitted}"]

        if self._misfits and (blocks := self._format.blocks):
            notes.append(
                f"{name}: this backend has no blocks under {min(blocks.sizes)}, so layers whose "
                f"inputs are no multiple of that stay in {rest}: {listing(self._misfits)}"
            )
        inner = [n for outer in graph for body in bodies(outer) for n in walk(body)]
        outputs = {layer.output for layer in self._find(inner, constants(graph))}
        if skipped := [node for node in inner if node.outputs[0].name in outputs]:
            notes.append(
                f"{name}: layers inside If, Loop or Scan stay in {rest}: {listing(skipped)}"
            )
        limits = self.quantiser.limits
        outputs = {output for output, layer in layers.items() if limits.get(layer.source) == 0}
        if idle := [node for node in graph if node.outputs[0].name in outputs]:
            notes.append(f"{name}: the calibration data gave only zeros to {listing(idle)}")
        return notes


# What Q/DQ nodes give in one graph, by name. Layers share those of a tensor that they both read.
Made = dict[str, ir.Value]
_Rounded = tuple[Array, Array]  # Steps, and scales of the same rank.


@dataclass
class Quantiser:
    """Puts the Q/DQ nodes of one layer before its node, in the form that TensorRT fuses.

    `half` is the type that a conversion gave the layer, or None if it has the model's own.
    """

    weights: Mapping[str, ir.TensorProtocol]
    format: Format
    limits: Mapping[str, float]  # By activation. Empty if only weights are quantised.
    moments: Mapping[str, Array]  # By layer.
    _rounded: dict[str, _Rounded] = field(default_factory=dict)

    def activation(
        self, node: ir.Node, read: Layer | Residual, half: Half | None, made: Made
    ) -> int:
        """Makes the node read that tensor quantised and dequantised. Returns as which operand."""
        layer, position = (read, 0) if isinstance(read, Layer) else (read.layer, read.position)
        if (name := f"{read.source}__trtd_{self.format.name}{_suffix(half)}") not in made:
            assert node.graph is not None
            limit = np.array(self.limits[read.source])
            scale = self.format.scales(limit, self._dtype(layer, half))
            parameters = self._add_parameters(node.graph, name, scale, half)
            steps = new_node("QuantizeLinear", [node.inputs[position], *parameters], f"{name}.q")
            restored = new_node("DequantizeLinear", [*steps.outputs, *parameters], name)
            node.prepend([steps, restored])
            made[name] = restored.outputs[0]
        node.replace_input_with(position, made[name])
        return position

    def weight(self, node: ir.Node, layer: Layer, half: Half | None, made: Made) -> ir.Value:
        """The layer's weights, stored quantised and then dequantised."""
        if (name := self._weight_name(layer, half)) not in made:
            assert node.graph is not None
            steps, scales = self._round(layer, half)
            inputs = [add_constant(node.graph, f"{name}.q", steps)]
            if layer.block:
                inputs.append(add_constant(node.graph, f"{name}.scale{_suffix(half)}", scales))
                layout = {"axis": 1 - layer.axis, "block_size": layer.block}
            else:
                inputs += self._add_parameters(node.graph, name, scales.ravel(), half)
                layout = {"axis": layer.axis}
            node.prepend(restored := new_node("DequantizeLinear", inputs, name, **layout))
            made[name] = restored.outputs[0]
        return made[name]

    def exact(self, layer: Layer) -> Array:
        return array(self.weights[layer.weight])

    def dequantised(self, layer: Layer, half: Half | None) -> Array:
        """In the type of the model's own weights."""
        steps, scales = (each.astype(np.float32) for each in self._round(layer, half))
        if layer.block:
            scales = scales.repeat(layer.block, axis=1 - layer.axis)
        return np.ascontiguousarray(steps * scales, self._dtype(layer, None))

    def _round(self, layer: Layer, half: Half | None) -> _Rounded:
        if (name := self._weight_name(layer, half)) in self._rounded:
            return self._rounded[name]
        values, dtype = self.exact(layer).astype(np.float32, copy=False), self._dtype(layer, half)
        if not np.isfinite(values).all():
            raise Refused(
                f'weight "{self.weights[layer.weight].name}" holds NaN or infinity, which '
                f"{self.format.name} cannot. Name the layer that reads it in keep_fp32."
            )
        if layer.block and self.format.blocks:
            order = (1 - layer.axis, layer.axis)
            moments = self.moments.get(layer.name)
            parts = self.format.blocks.round(values.transpose(order), layer.block, dtype, moments)
            steps, scales = (np.ascontiguousarray(each.transpose(order)) for each in parts)
        else:
            others = tuple(other for other in range(values.ndim) if other != layer.axis)
            scales = self.format.scales(np.abs(values).max(others, keepdims=True, initial=0), dtype)
            steps = self.format.steps(values, scales)
        return self._rounded.setdefault(name, (steps, scales))

    def _dtype(self, layer: Layer, half: Half | None) -> np.dtype[Any]:
        return (half.element_type if half else self.weights[layer.weight].dtype).numpy()

    def _weight_name(self, layer: Layer, half: Half | None) -> str:
        return f"{layer.weight}__trtd_{self.format.name}_axis{layer.axis}{_suffix(half)}"

    def _add_parameters(
        self, graph: ir.Graph, name: str, scales: Array, half: Half | None
    ) -> list[ir.Value]:
        return [
            add_constant(graph, f"{name}.scale{_suffix(half)}", scales),
            add_constant(graph, f"{name}.zero", np.zeros(scales.shape, self.format.dtype)),
        ]


def _suffix(half: Half | None) -> str:
    return half.suffix if half else ""
