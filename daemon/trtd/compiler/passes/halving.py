"""Rewrites a graph to compute in fp16 or bf16 behind its fp32 inputs and outputs.

A tensor is cast only where a reader needs the other type, so a value that passes between two fp32
nodes is never rounded. `keep_fp32` depends on that to cure an overflow, and ONNX Runtime's
converter, which casts around each exempt node, does not give it.
"""

import json
from collections import defaultdict
from collections.abc import Sequence

from onnx import GraphProto, NodeProto, TensorProto, helper

from trtd.compiler.graph.exemptions import exempt_outputs, listing
from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.traversal import (
    add_constant,
    bodies,
    constants,
    drop_unused_constants,
    set_nodes,
)
from trtd.compiler.passes.halves import Half
from trtd.compiler.passes.halving_plan import Fp32Reason, HalvedPositions, Planner
from trtd.compiler.passes.masks import clamp_masks

_KEEP_FP32 = "trtd.keep_fp32"


def to_half(model: OnnxModel, keep_fp32: Sequence[str], half: Half) -> list[str]:
    """Rewrite the model in place, and return notes."""
    exempt = exempt_outputs(model.graph.node, keep_fp32)
    notes, name = [], half.name
    if clamped := clamp_masks(model, exempt, half):
        notes.append(
            f"{name}: constants that stand in for infinity were clamped, at {listing(clamped)}"
        )
    rewrite = _Rewrite(model, exempt, half)
    rewrite.scope(model.graph)
    notes += [
        f"{name}: some nodes stay in fp32 because {why.value.format(name)}: {listing(nodes)}"
        for why, nodes in rewrite.stayed.items()
    ]
    if not rewrite.halved_any:
        notes.append(f"{name} has no effect: no node is left that could compute in it")
    drop_unused_constants(model.graph)
    model.graph.metadata_props.add(key=_KEEP_FP32, value=json.dumps(sorted(set(keep_fp32))))
    return notes


def exemptions_used(converted: OnnxModel) -> list[str]:
    """The `keep_fp32` that a model was converted with."""
    recorded = {entry.key: entry.value for entry in converted.graph.metadata_props}
    return list(json.loads(recorded.get(_KEEP_FP32, "[]")))


class _Rewrite:
    def __init__(self, model: OnnxModel, exempt: set[str], half: Half) -> None:
        self._model = model
        self._half = half
        self._exempt = exempt
        self._planner = Planner(model, half)
        self._constants = constants(model.graph)
        self._made_in: dict[str, list[NodeProto]] = {}  # The new nodes of each tensor's scope.
        self._halved_constants: set[str] = set()
        self.stayed: defaultdict[Fp32Reason, list[NodeProto]] = defaultdict(list)
        self.halved_any = False

    def scope(self, graph: GraphProto) -> None:
        """Rewrite one graph or body. Its own inputs and outputs keep their types."""
        nodes: list[NodeProto] = []
        suffix, made_in = self._half.suffix, self._made_in
        made_in |= {value.name: nodes for value in graph.input}

        def cast(source: str, target: str, to: int) -> None:
            # Beside its source, or a body and the graph around it could both define the name.
            if target not in made_in:
                made_in[target] = made_in.get(source, nodes)
                made_in[target].append(helper.make_node("Cast", [source], [target], to=to))

        def in_fp32(name: str) -> str:
            if self._planner.makes_halved(name):
                cast(name + suffix, name, TensorProto.FLOAT)
            return name

        def in_half(name: str) -> str:
            if name in self._constants:
                self._halve_constant(name)
            else:
                cast(name, name + suffix, self._half.element_type)
            return name + suffix

        for node in graph.node:
            halved = self._plan(node)
            for index, name in enumerate(node.input):
                node.input[index] = in_half(name) if index in halved.inputs else in_fp32(name)
            for body in bodies(node):
                self.scope(body)
            for index in halved.outputs:
                node.output[index] += suffix
            made_in |= dict.fromkeys(node.output, nodes)
            nodes.append(node)
        for output in graph.output:
            in_fp32(output.name)
        set_nodes(graph, nodes)
        graph.ClearField("value_info")

    def _plan(self, node: NodeProto) -> HalvedPositions:
        plan = (
            self._planner.plan(node) if self._exempt.isdisjoint(node.output) else HalvedPositions()
        )
        if isinstance(plan, Fp32Reason):
            self.stayed[plan].append(node)
            return HalvedPositions()
        self.halved_any |= bool(plan.outputs)
        return plan

    def _halve_constant(self, name: str) -> None:
        if name not in self._halved_constants:
            self._halved_constants.add(name)
            values = self._model.array(self._constants[name])
            # In the outermost graph, so that bodies share one copy.
            add_constant(self._model.graph, name + self._half.suffix, self._half.round(values))
