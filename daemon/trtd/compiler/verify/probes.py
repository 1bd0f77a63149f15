"""Measures the extremes of a graph's intermediate tensors.

Each tensor is reduced inside the graph, so memory stays near that of a plain run, and tensors
inside If and Loop, which cannot be made outputs, are measured too.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper

from trtd.compiler.graph.dataset import Case
from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.operators import RESHAPING
from trtd.compiler.graph.session import CannotRunGraph, Session
from trtd.compiler.graph.traversal import add_constant, bodies, element_types, set_nodes
from trtd.runtime.arrays import Array


@dataclass(frozen=True)
class Extremes:
    low: float = 0.0
    high: float = 0.0
    nan: bool = False  # also when there are infinities of both signs


Records = list[tuple[str, Extremes]]


class ProbedSession:
    def __init__(self, model: OnnxModel, tensors: Collection[str], *, sizes: bool) -> None:
        """Without `sizes`, the figures tell only whether a tensor is finite."""
        probed = model.copy()
        self._outputs = [output.name for output in model.graph.output]
        self._probes = _Probes(probed.graph, tensors, sizes)
        self._records = self._probes.attach(probed.graph)
        self._session = Session(probed, [self._records, *self._outputs])

    def run(self, case: Case) -> tuple[Records, dict[str, Array]]:
        """Each tensor's extremes in the order computed, once a round in a loop; and the outputs."""
        outputs, probes = self._session.run(case), self._probes
        records = []
        for index, *figures in outputs.pop(self._records).reshape(-1, probes.width).tolist():
            total, low, high = figures if probes.sizes else figures * 3
            extremes = Extremes(min(low, 0), max(high, 0), math.isnan(total))
            records += [(name, extremes) for name in probes.names[int(index)]]
        return records, outputs


class MeasuredModel:
    """Measures its fp32 tensors whenever it is run, so that no case has to be run twice."""

    def __init__(self, model: OnnxModel) -> None:
        self.model = model
        types = element_types(model.graph)
        self.floats = {name for name in types if types[name] == TensorProto.FLOAT}
        self._measured: list[tuple[Case, dict[str, Extremes]]] = []

    def run(self, case: Case) -> dict[str, Array]:
        try:
            records, outputs = self._probed.run(case)
        except CannotRunGraph:  # It may still run without probes.
            return self._plain.run(case)
        self._measured.append((case, overall(records)))
        return outputs

    def extremes(self, case: Case) -> dict[str, Extremes]:
        known = (found for each, found in self._measured if each is case)
        return next(known, None) or overall(self._probed.run(case)[0])

    def free_sessions(self) -> None:
        for name in ("_probed", "_plain"):
            vars(self).pop(name, None)

    @cached_property
    def _probed(self) -> ProbedSession:
        return ProbedSession(self.model, self.floats, sizes=True)

    @cached_property
    def _plain(self) -> Session:
        return Session(self.model)


def overall(records: Iterable[tuple[str, Extremes]]) -> dict[str, Extremes]:
    found: dict[str, Extremes] = {}
    for name, new in records:
        old = found.get(name, new)
        found[name] = Extremes(min(old.low, new.low), max(old.high, new.high), old.nan or new.nan)
    return found


class _Probes:
    """Each scope yields one vector of records: a tensor's index, its sum, and its min and max."""

    def __init__(self, root: GraphProto, tensors: Collection[str], sizes: bool) -> None:
        self.names: list[list[str]] = []  # Of each record: the tensor, then its copies.
        self.sizes = sizes
        # Minimum and maximum may skip a NaN, but a sum cannot.
        self._reductions = ("ReduceSum", "ReduceMin", "ReduceMax") if sizes else ("ReduceSum",)
        self.width = 1 + len(self._reductions)
        self._root = root
        self._tensors = tensors
        self._record_of: dict[str, list[str]] = {}
        self._count = 0
        self._flat = add_constant(root, self._fresh(), np.array([-1], np.int64))
        self._nothing = add_constant(root, self._fresh(), np.zeros(0, np.float32))

    def attach(self, graph: GraphProto, earlier: str | None = None) -> str:
        """Add probes to a scope, and return the name of its records."""
        nodes: list[NodeProto] = []
        records = [earlier or self._nothing]
        for value in graph.input:
            records += self._measure(nodes, value.name)
        for node in graph.node:
            nodes.append(node)
            if node.op_type in ("If", "Loop"):
                records.append(self._lead_out(node))
            for name in node.output:
                records += self._measure(nodes, name, node)
        result = self._emit(nodes, "Concat", *records, axis=0)
        set_nodes(graph, nodes)
        return result

    def _measure(
        self, nodes: list[NodeProto], name: str, maker: NodeProto | None = None
    ) -> list[str]:
        if name not in self._tensors:
            return []
        if maker and maker.op_type in RESHAPING and (names := self._record_of.get(maker.input[0])):
            names.append(name)
            self._record_of[name] = names
            return []
        index = add_constant(self._root, self._fresh(), np.array([len(self.names)], np.float32))
        self.names.append(self._record_of.setdefault(name, [name]))
        flat = self._emit(nodes, "Reshape", name, self._flat)
        return [index, *(self._emit(nodes, op, flat) for op in self._reductions)]

    def _lead_out(self, node: NodeProto) -> str:
        """Make the records of a node's bodies one more of its outputs."""
        result = self._fresh()
        if node.op_type == "If":
            for body in bodies(node):
                body.output.append(_vector(self.attach(body)))
            node.output.append(result)
            return result
        # They grow as a carried value, and those come before a loop's other outputs.
        (body,) = bodies(node)
        carried = len(body.input) - 2
        body.input.append(_vector(self._fresh()))
        body.output.insert(1 + carried, _vector(self.attach(body, body.input[-1].name)))
        node.input.extend([""] * (2 - len(node.input)) + [self._nothing])
        node.output.insert(carried, result)
        return result

    def _emit(self, nodes: list[NodeProto], op: str, *inputs: str, **settings: int) -> str:
        result = self._fresh()
        node = helper.make_node(op, inputs, [result])
        node.attribute.extend(helper.make_attribute(*each) for each in settings.items())
        nodes.append(node)
        return result

    def _fresh(self) -> str:
        self._count += 1
        return f"__trtd_probe_{self._count}"


def _vector(name: str) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [None])
