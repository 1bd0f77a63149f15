"""Follows given input shapes through a graph, without its weights and without computing it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from onnx import GraphProto, NodeProto

from trtd.compiler.graph.constraints import UNCHECKED, Violation, sliced_rows, starts_on_last_row
from trtd.compiler.graph.exemptions import label
from trtd.compiler.graph.inference import (
    ABSENT,
    MOST_ELEMENTS,
    UNKNOWN,
    NodeInference,
    Value,
    known_prefix,
    literal,
)
from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.operators import BROADCASTING
from trtd.compiler.graph.sizing import shape_sources
from trtd.compiler.graph.traversal import bodies, constants
from trtd.compiler.shapes.positions import INDEXING, moving_slices, position_lookups


@dataclass(frozen=True)
class Fault:
    """Why a graph does not run at some shapes."""

    message: str
    step: int = 0  # How far the graph got.
    sizes: tuple[int, ...] = ()  # Those that the failing node met, as clues to one that works.
    rows: int | None = None  # Of the table that an index has passed.
    operands: tuple[str, ...] = ()  # Of the failing node, if it broadcasts them.
    is_silent: bool = False  # A run would not fail, but give a wrong result.

    @property
    def reason(self) -> str:
        return f"the position table has {self.rows} rows" if self.rows else self.message


@dataclass
class Trace:
    values: dict[str, Value]
    fault: Fault | None = None
    is_complete: bool = True  # Every node was checked, so no real run is needed.
    sliced_rows: set[int] = field(default_factory=set)


@dataclass(frozen=True)
class _Step:
    number: int
    node: NodeProto
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    infer: NodeInference
    branches: dict[str, "_Scope"]


@dataclass(frozen=True)
class _Scope:
    steps: list[_Step]
    outputs: list[str]


class Tracer:
    def __init__(self, model: OnnxModel) -> None:
        self.distrusted: set[int] = set()  # Steps that were seen to fail only in a trace.
        self.sizing = shape_sources(model.graph)  # Their values decide shapes.
        self._needed = shape_sources(model.graph, ("If", *INDEXING))
        self._lookups = position_lookups(model.graph)
        self._slices = moving_slices(model.graph)
        self._opset = model.opset
        self._shared: dict[object, NodeInference] = {}
        self._count = 0
        self._constants = {"": ABSENT}
        for name, tensor in constants(model.graph).items():
            is_followed = name in self._needed and math.prod(tensor.dims) <= MOST_ELEMENTS
            data = model.array(tensor) if is_followed else None
            self._constants[name] = Value(tensor.data_type, tuple(tensor.dims), data, True)
        self._main = self._scope(model.graph)

    def trace(self, inputs: Mapping[str, Value]) -> Trace:
        followed = {
            name: value if name in self._needed else Value(value.dtype, value.shape)
            for name, value in inputs.items()
        }
        trace = Trace(self._constants | followed)
        self._follow(self._main, trace)
        return trace

    def _scope(self, graph: GraphProto) -> _Scope:
        steps = []
        for node in graph.node:
            if value := literal(node):
                self._constants[node.output[0]] = value
            if node.output and node.output[0] and node.output[0] in self._constants:
                continue
            branches = node.attribute if node.op_type == "If" else ()
            scopes = {each.name: self._scope(each.g) for each in branches}
            self._count += 1
            names = tuple(node.input), tuple(node.output)
            steps.append(_Step(self._count, node, *names, self._inference(node), scopes))
        return _Scope(steps, [output.name for output in graph.output])

    def _inference(self, node: NodeProto) -> NodeInference:
        if bodies(node):  # Nothing is inferred of what a body gives.
            return NodeInference(NodeProto(input=node.input, output=node.output), 0, False)
        is_needed = not self._needed.isdisjoint(node.output)
        attributes = tuple(each.SerializeToString() for each in node.attribute)
        present = tuple(map(bool, node.input)), tuple(map(bool, node.output))
        key = (node.domain, node.op_type, attributes, present, is_needed)
        if key not in self._shared:
            self._shared[key] = NodeInference(node, self._opset, is_needed)
        return self._shared[key]

    def _follow(self, scope: _Scope, trace: Trace) -> None:
        values = trace.values
        for step in scope.steps:
            inputs = [values.get(name, UNKNOWN) for name in step.inputs]
            if step.branches and (condition := inputs[0].data) is not None:
                branch = step.branches["then_branch" if condition.all() else "else_branch"]
                self._follow(branch, trace)
                if trace.fault:
                    return
                outputs = [values.get(name, UNKNOWN) for name in branch.outputs]
            elif not isinstance(result := step.infer(inputs), Violation):
                outputs = result
            elif step.number in self.distrusted:
                outputs = [UNKNOWN] * len(step.outputs)
            else:
                trace.fault = _fault(step, inputs, result, trace.sliced_rows)
                return
            if inputs[2:] and (rows := sliced_rows(step.node, known_prefix(inputs))):
                trace.sliced_rows.add(rows)
                # What is left of the table broadcasts, so no later node would fail.
                if step.outputs[0] in self._slices and starts_on_last_row(inputs[1].data, rows):
                    message = f'Slice node "{label(step.node)}" reads past its {rows} rows'
                    trace.fault = Fault(message, step.number, (rows,), rows, is_silent=True)
                    return
            if not self._lookups.isdisjoint(step.outputs):  # Too many positions are not followed.
                trace.is_complete &= inputs[1].data is not None
            trace.is_complete &= step.node.op_type not in UNCHECKED
            for name, value in zip(step.outputs, outputs, strict=False):
                if name:
                    values[name] = value
                    trace.is_complete &= value.sizes is not None


def _fault(step: _Step, inputs: list[Value], found: Violation, sliced: set[int]) -> Fault:
    sizes = [size for value in inputs for size in value.shape or () if size]
    for value in inputs:
        if value.data is not None and value.data.dtype.kind == "i" and value.data.size <= 8:
            sizes += [int(size) for size in value.data.flat if size > 0]
    message = f'{step.node.op_type} node "{label(step.node)}" {found.cause}'
    rows = found.rows or min(sliced.intersection(sizes), default=None)
    operands = step.inputs if step.node.op_type in BROADCASTING else ()
    return Fault(message, step.number, tuple(dict.fromkeys(sizes)), rows, operands)
