"""A graph in which each part's loss of precision can be turned off by an input.

One session then serves a whole search, where converting again would cost seconds for each trial.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from trtd.compiler.graph.exemptions import exempt_outputs
from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.session import Session
from trtd.compiler.graph.traversal import bodies, constants, drop_unused_constants, set_nodes, walk
from trtd.compiler.passes.halves import Half
from trtd.compiler.passes.halving_plan import HalvedPositions, Planner
from trtd.compiler.passes.masks import clamp_masks
from trtd.compiler.passes.quantising import Quantisation
from trtd.runtime.arrays import Array


@dataclass
class Part:
    name: str
    weights: dict[str, int] = field(default_factory=dict)  # The size of each.
    feeds: dict[str, tuple[Array, Array]] = field(default_factory=dict)  # When kept, and when not.


class Switchable:
    def __init__(self, model: OnnxModel, parts: Sequence[Part]) -> None:
        """Mutates the model."""
        self.parts = parts
        for part in parts:
            for name, (value, _) in part.feeds.items():
                element_type = helper.np_dtype_to_tensor_dtype(value.dtype)
                model.graph.input.append(
                    helper.make_tensor_value_info(name, element_type, value.shape)
                )
        drop_unused_constants(model.graph)
        self._session = Session(model)

    def run(self, case: Mapping[str, Array], kept: Collection[int]) -> dict[str, Array]:
        feeds = {
            name: high if index in kept else low
            for index, part in enumerate(self.parts)
            for name, (high, low) in part.feeds.items()
        }
        return self._session.run({**case, **feeds})


def with_layer_switches(original: OnnxModel, quantisation: Quantisation) -> Switchable:
    """The fallback precision's own rounding is left out, as it is far smaller."""
    model, quantiser = original.copy(), quantisation.quantiser
    layers = {layer.output: layer for layer in quantisation.layers}
    nodes: list[NodeProto] = []
    parts, made = [], set()
    for node in model.graph.node:
        if layer := layers.get(node.output[0]):
            parts.append(part := Part(layer.name, {layer.weight: layer.size}))
            node.input[1] = f"{layer.output}.trtd_weight"
            low = quantiser.dequantised(layer, quantisation.fallback)
            part.feeds[node.input[1]] = quantiser.exact(layer), low
            if not quantisation.weights_only:
                if (rounded := quantiser.activation_name(layer, None)) not in made:
                    nodes += quantiser.activation_nodes(model.graph, layer, None)
                    made.add(rounded)
                node.input[0] = f"{layer.output}.trtd_source"
                nodes.append(_either(part, layer.source, rounded, node.input[0]))
        nodes.append(node)
    set_nodes(model.graph, nodes)
    return Switchable(model, parts)


def with_node_switches(original: OnnxModel, keep_fp32: Sequence[str], half: Half) -> Switchable:
    model = original.copy()
    switches = _NodeSwitches(model, keep_fp32, half)
    switches.add_to(model.graph)
    return Switchable(model, list(switches.parts.values()))


class _NodeSwitches:
    def __init__(self, model: OnnxModel, keep_fp32: Sequence[str], half: Half) -> None:
        self._model, self._half = model, half
        self._exempt = exempt_outputs(model.graph.node, keep_fp32)
        clamp_masks(model, self._exempt, half)
        self._planner, self._constants = Planner(model, half), constants(model.graph)
        self._operators = {node.op_type for node in walk(model.graph.node)}
        self._values: dict[str, tuple[Array, Array]] = {}
        self.parts: dict[str, Part] = {}

    def add_to(self, graph: GraphProto) -> None:
        nodes: list[NodeProto] = []
        for node in graph.node:
            plan = self._planner.plan(node) if self._exempt.isdisjoint(node.output) else None
            for body in bodies(node):
                self.add_to(body)
            if isinstance(plan, HalvedPositions) and plan.outputs:
                nodes += self._switched(node, plan)
            else:
                nodes.append(node)
        set_nodes(graph, nodes)

    def _switched(self, node: NodeProto, plan: HalvedPositions) -> list[NodeProto]:
        # As a pattern, a name that is also an operator would keep every node of that kind.
        names = node.doc_string.split("\n")
        name = next((each for each in names if each not in self._operators), names[0])
        part, nodes = self.parts.setdefault(name, Part(name)), []
        for index in plan.inputs:
            source = node.input[index]
            node.input[index] = f"{node.output[plan.outputs[0]]}.trtd_operand{index}"
            if source in self._constants:
                part.feeds[node.input[index]] = exact, _ = self._both(source)
                part.weights |= {source: exact.size} if exact.size > 1 else {}
            else:
                nodes += self._rounding(part, source, node.input[index])
        nodes.append(node)
        for index in plan.outputs:
            target = node.output[index]
            node.output[index] = f"{target}.trtd_exact"
            nodes += self._rounding(part, node.output[index], target)
        return nodes

    def _both(self, constant: str) -> tuple[Array, Array]:
        if constant not in self._values:
            exact = self._model.array(self._constants[constant])
            self._values[constant] = exact, np.asarray(self._half.round(exact), np.float32)
        return self._values[constant]

    def _rounding(self, part: Part, source: str, target: str) -> list[NodeProto]:
        narrow, rounded = f"{target}.trtd_narrow", f"{target}.trtd_rounded"
        return [
            helper.make_node("Cast", [source], [narrow], to=self._half.element_type),
            helper.make_node("Cast", [narrow], [rounded], to=TensorProto.FLOAT),
            _either(part, source, rounded, target),
        ]


def _either(part: Part, exact: str, rounded: str, target: str) -> NodeProto:
    flag = f"{part.name}.trtd_kept"
    part.feeds[flag] = np.array(True), np.array(False)
    return helper.make_node("Where", [flag, exact, rounded], [target])
