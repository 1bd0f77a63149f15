"""Puts Q/DQ nodes before the layers that carry weights, and the rest in the fallback precision.

Biases and outputs are left alone, as are other operators: quantising those makes transformers give
garbage.
"""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from onnx import GraphProto, NodeProto, TensorProto

from trtd.compiler.graph.exemptions import is_exempt, listing
from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.traversal import bodies, constants, drop_unused_constants, set_nodes, walk
from trtd.compiler.passes.calibration import Method, calibrate
from trtd.compiler.passes.formats import FORMATS, INT4, INT8, Format
from trtd.compiler.passes.halves import BF16, HALVES, half_of, original_name
from trtd.compiler.passes.halving import to_half
from trtd.compiler.passes.layers import Layer, find_layers
from trtd.compiler.passes.moments import measure_moments
from trtd.compiler.passes.opsets import describe_new_nodes, raise_for_bf16, raise_opset
from trtd.compiler.passes.quantiser import Quantiser
from trtd.runtime.failures import Refused

_HALF_SCALES_OPSET = 19


def has_own_quantisation(graph: GraphProto, format: Format) -> bool:
    """Refuses Q/DQ nodes of another type. int8 quantises what a repair has left beside them."""
    nodes = [n for n in walk(graph.node) if n.op_type in ("QuantizeLinear", "DequantizeLinear")]
    if format is INT8 or not nodes:
        return False
    known = constants(graph)
    types = {known[name].data_type for node in nodes for name in node.input if name in known}
    types |= {each.i for node in nodes for each in node.attribute if each.name == "output_dtype"}
    if format.element_type in types:
        return True
    own = next((each.name for each in FORMATS.values() if each.element_type in types), None)
    raise Refused(
        f'precision "{format.name}" cannot be applied: the graph is already quantised'
        f"{f' to {own}' if own else ''}. Use the export that is not, or remove precision."
    )


class Quantisation:
    """Calibrates once, for any choice of the layers to leave out. Raises the model's opset."""

    def __init__(
        self, model: OnnxModel, format: Format, settings: Mapping[str, Any], data: Path | None
    ) -> None:
        self._format, self._keep_fp32 = format, settings["keep_fp32"]
        self._method: Method = settings["calibration_method"] or "minmax"
        self.fallback = HALVES.get(settings.get("fallback_precision") or "fp32")
        self.weights_only = format is INT4 or bool(settings.get("weights_only"))
        if data is None and not self.weights_only:
            raise Refused(
                f"{format.name} needs calibration data, since the graph has no Q/DQ nodes. "
                'Add under [build]:\n    calibration = { data = "FILE.npz" }'
            )
        # Stored keys name graphs that the first form of int8 wrote, so it must not change.
        is_first_form = format is INT8 and not self.fallback and not self.weights_only
        self._types = [TensorProto.FLOAT] + [TensorProto.FLOAT16] * (not is_first_form)
        opset = format.opset if is_first_form else max(format.opset, _HALF_SCALES_OPSET)
        raise_opset(model, opset, format.name)
        if self.fallback is BF16:
            raise_for_bf16(model)
        elif not is_first_form:
            describe_new_nodes(model)

        self._weights = constants(model.graph)
        self.layers = self._find(model.graph.node)
        limits, moments = {}, {}
        if data and not self.weights_only:
            self._require_layers()
            limits = calibrate(model, [layer.source for layer in self.layers], data, self._method)
        elif data and self.layers:
            moments = measure_moments(model, self.layers, data)
        self.quantiser = Quantiser(model, self._weights, format, limits, moments)

    def apply(self, model: OnnxModel, left_out: Collection[str]) -> list[str]:
        """Rewrite the model, or a copy of it, in place. Returns notes."""
        graph = model.graph
        layers = {layer.output: layer for layer in self.layers if layer.name not in left_out}
        notes = self._notes(graph, layers)
        if self.fallback:
            said = to_half(model, self._keep_fp32, self.fallback)
            notes += [note for note in said if not layers or "has no effect" not in note]
        nodes: list[NodeProto] = []
        made: set[str] = set()  # layers share the Q/DQ nodes of a tensor that they both read
        for node in graph.node:
            if node.op_type != "Cast" and (layer := layers.get(original_name(node.output[0]))):
                nodes += self._quantise(graph, node, layer, made)
            nodes.append(node)
        set_nodes(graph, nodes)
        drop_unused_constants(graph)
        graph.ClearField("value_info")
        return notes

    def _quantise(
        self, graph: GraphProto, node: NodeProto, layer: Layer, made: set[str]
    ) -> list[NodeProto]:
        quantiser, nodes = self.quantiser, []
        half = half_of(node.input[1]) if node.input[1] != layer.weight else None
        if not self.weights_only:
            node.input[0] = quantiser.activation_name(layer, half)
            if node.input[0] not in made:
                nodes += quantiser.activation_nodes(graph, layer, half)
        node.input[1] = quantiser.weight_name(layer, half)
        if node.input[1] not in made:
            nodes.append(quantiser.weight_node(graph, layer, half))
        made.update(node.input[:2])
        return nodes

    def _find(self, nodes: Iterable[NodeProto]) -> list[Layer]:
        free = (node for node in nodes if not is_exempt(node, self._keep_fp32))
        return find_layers(free, self._weights, self._format, self._types)

    def _require_layers(self) -> None:
        if not self.layers:
            raise Refused(
                f"{self._format.name} has nothing to quantise: {self._takes()}. "
                'Use precision = "fp16".'
            )

    def _takes(self) -> str:
        *others, last = self._format.operators
        weights = "constant weights" if len(self._types) > 1 else "fp32 weights"
        if self._format is INT4:
            weights += " for a multiple of 16 inputs"
        nodes = f"{', '.join(others)} and {last} nodes with {weights}"
        return f"it takes {nodes}, outside If, Loop and keep_fp32"

    def _notes(self, graph: GraphProto, layers: Mapping[str, Layer]) -> list[str]:
        name, rest = self._format.name, self.fallback.name if self.fallback else "fp32"
        count = f"{len(layers)} of the graph's layers"
        if not self.layers:
            notes = [f"{name} has no effect, and the graph is in {rest}: {self._takes()}"]
        elif not self.weights_only:
            notes = [f"{name}: quantised {count}, calibrated by {self._method}"]
        else:
            fitted = ", fitted to the calibration data" if self.quantiser.moments else ""
            notes = [f"{name}: quantised the weights of {count}{fitted}"]

        inner = [n for outer in graph.node for body in bodies(outer) for n in walk(body.node)]
        outputs = {layer.output for layer in self._find(inner)}
        if skipped := [node for node in inner if node.output[0] in outputs]:
            notes.append(
                f"{name}: layers inside If, Loop or Scan stay in {rest}: {listing(skipped)}"
            )
        limits = self.quantiser.limits
        outputs = {output for output, layer in layers.items() if limits.get(layer.source) == 0}
        if idle := [node for node in graph.node if node.output[0] in outputs]:
            notes.append(f"{name}: the calibration data gave only zeros to {listing(idle)}")
        return notes
