"""Measures the extremes of a graph's intermediate tensors.

Each tensor is reduced inside the graph, so memory stays near that of a plain run, and tensors
inside If, Loop and Scan, which cannot be made outputs, are measured too.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import count

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.operators import RESHAPING
from trtd.compiler.graph.session import Session
from trtd.compiler.graph.structure import (
    add_constant,
    bodies,
    element_type,
    name_of,
    new_node,
    scopes,
    walk,
)
from trtd.compiler.samples.dataset import Case
from trtd.runtime.arrays import Array


@dataclass(frozen=True)
class Extremes:
    low: float = 0.0
    high: float = 0.0
    nan: bool = False  # also when there are infinities of both signs


Records = list[tuple[str, Extremes]]


class ProbedSession:
    def __init__(self, model: ir.Model, tensors: Collection[str], *, sizes: bool) -> None:
        """Without `sizes`, the figures tell only whether a tensor is finite."""
        probed, outputs = model.clone(), list(map(name_of, model.graph.outputs))
        probes = _Probes(probed.graph, tensors, sizes)
        self._records = name_of(probes.attach(probed.graph))
        self._names, self._sizes = probes.names, sizes
        self._session = Session(probed, [self._records, *outputs])

    def run(self, case: Case) -> tuple[Records, dict[str, Array]]:
        """Each tensor's extremes in the order computed, once a round in a loop; and the outputs."""
        outputs, records = self._session.run(case), []
        rows = outputs.pop(self._records).reshape(-1, 4 if self._sizes else 2)
        for index, *figures in rows.tolist():
            total, low, high = figures if self._sizes else figures * 3
            extremes = Extremes(min(low, 0), max(high, 0), math.isnan(total))
            records += [(name, extremes) for name in self._names[int(index)]]
        return records, outputs


def float_tensors(graph: ir.Graph) -> set[str]:
    values = [value for scope in scopes(graph) for value in scope.inputs]
    values += (value for node in walk(graph) for value in node.outputs)
    return {name_of(value) for value in values if element_type(value) == ir.DataType.FLOAT}


def overall(records: Iterable[tuple[str, Extremes]]) -> dict[str, Extremes]:
    found: dict[str, Extremes] = {}
    for name, new in records:
        old = found.get(name, new)
        found[name] = Extremes(min(old.low, new.low), max(old.high, new.high), old.nan or new.nan)
    return found


class _Probes:
    """Each scope yields one vector of records: a tensor's index, its sum, and its min and max."""

    def __init__(self, root: ir.Graph, tensors: Collection[str], sizes: bool) -> None:
        self.names: list[list[str]] = []  # Of each record: the tensor, then its copies.
        # Minimum and maximum may skip a NaN, but a sum cannot.
        self._reductions = ("ReduceSum", "ReduceMin", "ReduceMax") if sizes else ("ReduceSum",)
        self._root = root
        self._tensors = tensors
        self._record_of: dict[ir.Value | None, list[str]] = {}
        self._fresh = (f"__trtd_probe_{number}" for number in count(1))
        self._flat = self._constant(np.array([-1], np.int64))
        self._nothing = self._constant(np.zeros(0, np.float32))

    def attach(self, graph: ir.Graph, earlier: ir.Value | None = None) -> ir.Value:
        """Add probes to a scope, and return its records."""
        nodes, records = list(graph), [earlier or self._nothing]
        for value in graph.inputs:
            records += self._measure(graph, value)
        for node in nodes:
            graph.append(node)  # Moves it, so that each probe runs right after its tensor is made.
            if node.op_type in ("If", "Loop"):
                records.append(self._lead_out(node))
            elif node.op_type == "Scan":
                records.append(self._emit(graph, "Reshape", self._stack(node), self._flat))
            for value in node.outputs:
                records += self._measure(graph, value)
        return self._emit(graph, "Concat", *records, axis=0)

    def _measure(self, graph: ir.Graph, value: ir.Value) -> list[ir.Value]:
        if (name := name_of(value)) not in self._tensors:
            return []
        maker = value.producer()
        if maker and maker.op_type in RESHAPING and (names := self._record_of.get(maker.inputs[0])):
            names.append(name)
            self._record_of[value] = names
            return []
        index = self._constant(np.array([len(self.names)], np.float32))
        self.names.append(self._record_of.setdefault(value, [name]))
        flat = self._emit(graph, "Reshape", value, self._flat)
        return [index, *(self._emit(graph, op, flat) for op in self._reductions)]

    def _lead_out(self, node: ir.Node) -> ir.Value:
        """Make the records of a node's bodies one more of its outputs."""
        if node.op_type == "If":
            place = len(node.outputs)
            for body in bodies(node):
                body.outputs.append(_as_vector(self.attach(body)))
        else:
            # They grow as a carried value, and those come before a loop's other outputs.
            (body,) = bodies(node)
            place = len(body.inputs) - 2
            body.inputs.append(earlier := _as_vector(ir.Value(name=next(self._fresh))))
            body.outputs.insert(1 + place, _as_vector(self.attach(body, earlier)))
            node.resize_inputs(3 + place)
            node.replace_input_with(2 + place, self._nothing)
        return _as_vector(_insert_output(node, place, next(self._fresh)))

    def _stack(self, scan: ir.Node) -> ir.Value:
        """Make the records of a Scan's body one more of the outputs that it stacks."""
        (body,) = bodies(scan)
        body.outputs.append(_as_vector(self.attach(body)))
        for name in ("scan_output_axes", "scan_output_directions"):
            if given := scan.attributes.get_ints(name):
                scan.attributes.add(ir.AttrInt64s(name, [*given, 0]))
        return _insert_output(scan, len(scan.outputs), next(self._fresh))

    def _constant(self, content: Array) -> ir.Value:
        return add_constant(self._root, next(self._fresh), content)

    def _emit(self, graph: ir.Graph, op: str, *inputs: ir.Value, **settings: int) -> ir.Value:
        graph.append(node := new_node(op, inputs, next(self._fresh), **settings))
        return node.outputs[0]


def _insert_output(node: ir.Node, place: int, name: str) -> ir.Value:
    """onnx-ir adds outputs only at the end, so each later one hands over to the next."""
    node.resize_outputs(max(len(node.outputs), place) + 1)
    for index in reversed(range(place, len(node.outputs) - 1)):
        old, new = node.outputs[index : index + 2]
        new.name, new.type, new.shape = old.name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    node.outputs[place].name = name
    return node.outputs[place]


def _as_vector(value: ir.Value) -> ir.Value:
    value.type, value.shape = ir.TensorType(ir.DataType.FLOAT), ir.Shape([None])
    return value
