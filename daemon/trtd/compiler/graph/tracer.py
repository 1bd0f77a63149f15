"""Follows given input shapes through a graph, without its weights and without computing it."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.constants import bind_inputs
from trtd.compiler.graph.constraints import UNCHECKED, Violation, sliced_rows, starts_on_last_row
from trtd.compiler.graph.inference import (
    ABSENT,
    MOST_ELEMENTS,
    UNKNOWN,
    NodeInference,
    Value,
    known_prefix,
    literal,
)
from trtd.compiler.graph.labels import label
from trtd.compiler.graph.loops import Counter, counters_of
from trtd.compiler.graph.normalisation import normalise
from trtd.compiler.graph.operators import BROADCASTING, INDEXING, MEASURING
from trtd.compiler.graph.storage import array, read_model
from trtd.compiler.graph.structure import (
    bodies,
    constants,
    downstream,
    name_of,
    opset_of,
    shape_sources,
    sizing_inputs,
    walk,
)
from trtd.runtime import parent_link

_Inference = Callable[[Sequence[Value]], list[Value] | Violation]
_GATHERS = ("Gather", "GatherElements", "GatherND")


@dataclass(frozen=True)
class Fault:
    """Why a graph does not run at some shapes."""

    message: str
    step: int = 0  # How far the graph got.
    sizes: tuple[int, ...] = ()  # Those that the failing node met, as clues to one that works.
    rows: int | None = None  # Of the table that an index has passed.
    operands: tuple[ir.Value | None, ...] = ()  # Of the failing node, if it broadcasts them.
    is_silent: bool = False  # A run would not fail, but give a wrong result.

    @property
    def reason(self) -> str:
        return f"the position table has {self.rows} rows" if self.rows else self.message


@dataclass
class Trace:
    values: dict[ir.Value | None, Value]
    fault: Fault | None = None
    is_followed: bool = True  # Every shape, and every position in a table, is known.
    is_checked: bool = True  # So is all that each operator demands.
    sliced_rows: set[int] = field(default_factory=set)
    conditions: dict[ir.Node, bool | None] = field(default_factory=dict)  # Of each If reached.

    @property
    def is_complete(self) -> bool:
        """Whether no real run is needed."""
        return self.is_followed and self.is_checked

    def of(self, tensor: ir.Value | None) -> Value:
        return self.values.get(tensor, UNKNOWN)


@dataclass(frozen=True)
class _Step:
    number: int
    node: ir.Node
    inputs: tuple[ir.Value | None, ...]
    outputs: tuple[ir.Value | None, ...]  # None for one that is left out.
    infer: _Inference
    branches: dict[str, "_Scope"]
    rounds: "_Rounds | None" = None


@dataclass(frozen=True)
class _Scope:
    steps: list[_Step]
    outputs: list[ir.Value]


@dataclass(frozen=True)
class _Rounds:
    """Of a Loop that only counts."""

    body: ir.Graph
    scope: _Scope
    counters: list[Counter]


def load_for_tracing(path: Path, fixed: Mapping[str, object]) -> ir.Model:
    """The normal form less its inference, which a trace does not read.

    A model's profiles share the result, so do not change what it computes.
    """
    return _loaded(path.resolve(), json.dumps(fixed, sort_keys=True))


@lru_cache(maxsize=3)  # Both branches of a merged decoder, and its encoder.
def _loaded(path: Path, fixed: str) -> ir.Model:
    model = read_model(path)
    bind_inputs(model.graph, json.loads(fixed))
    normalise(model, infers=False)
    return model


parent_link.forgetting.append(_loaded.cache_clear)


class Tracer:
    def __init__(self, model: ir.Model, *, enters_branches: bool = False) -> None:
        """With `enters_branches`, those that are not known to be taken are followed too."""
        graph = model.graph
        self._enters_branches = enters_branches
        self.distrusted: set[int] = set()  # Steps that were seen to fail only in a trace.
        self._inputs = list(graph.inputs)
        self.needed = shape_sources(graph, ("If", "RotaryEmbedding", *INDEXING))
        loops = (node for node in walk(graph) if node.op_type == "Loop")
        self._counters = {node: found for node in loops if (found := counters_of(node))}
        self.needed.update(v for c in self._counters.values() for each in c for v in each if v)
        self._lookups = _position_lookups(graph)
        self._slices = _moving_slices(graph)
        self._opset = opset_of(model)
        self._shared: dict[object, NodeInference] = {}
        self._count = 0
        self._constants: dict[ir.Value | None, Value] = {None: ABSENT}
        for value, tensor in constants(graph).items():
            data = array(tensor) if value in self.needed and tensor.size <= MOST_ELEMENTS else None
            self._constants[value] = Value(
                int(tensor.dtype), tuple(tensor.shape.numpy()), data, True
            )
        self._main = self._scope(graph)

    def trace(self, inputs: Mapping[str, Value]) -> Trace:
        trace = Trace(dict(self._constants))
        for tensor in self._inputs:
            given = inputs.get(name_of(tensor), UNKNOWN)
            is_followed = tensor in self.needed
            trace.values[tensor] = given if is_followed else Value(given.dtype, given.shape)
        self._follow(self._main, trace)
        return trace

    def _scope(self, graph: ir.Graph) -> _Scope:
        steps = []
        for node in graph:
            if value := literal(node):
                self._constants[node.outputs[0]] = value
            if node.outputs and node.outputs[0] in self._constants:
                continue
            branches = node.attributes.values() if node.op_type == "If" else ()
            scopes = {each.name: self._scope(each.as_graph()) for each in branches}
            rounds = None
            if counters := self._counters.get(node):
                rounds = _Rounds(body := bodies(node)[0], self._scope(body), counters)
            self._count += 1
            tensors = tuple(node.inputs), tuple(v if v.name else None for v in node.outputs)
            steps.append(_Step(self._count, node, *tensors, self._inference(node), scopes, rounds))
        return _Scope(steps, list(graph.outputs))

    def _inference(self, node: ir.Node) -> _Inference:
        if bodies(node):  # Nothing is inferred of what a body gives.
            return lambda _: [UNKNOWN] * len(node.outputs)
        is_needed = not self.needed.isdisjoint(node.outputs)
        given = map(ir.serde.serialize_attribute, node.attributes.values())
        attributes = tuple(each.SerializeToString() for each in given)
        present = [tuple(bool(name_of(v)) for v in side) for side in (node.inputs, node.outputs)]
        key = (node.domain, node.op_type, attributes, *present, is_needed)
        if key not in self._shared:
            self._shared[key] = NodeInference(node, self._opset, is_needed)
        return self._shared[key]

    def _follow(self, scope: _Scope, trace: Trace) -> None:
        values = trace.values
        for step in scope.steps:
            inputs = [values.get(tensor, UNKNOWN) for tensor in step.inputs]
            if step.branches:
                outputs = self._branch(step, inputs[0], trace)
                if trace.fault:
                    return
            elif step.rounds:
                outputs = self._loop(step.rounds, inputs, trace)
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
                if step.node in self._slices and starts_on_last_row(inputs[1].data, rows):
                    message = f'Slice node "{label(step.node)}" reads past its {rows} rows'
                    trace.fault = Fault(message, step.number, (rows,), rows, is_silent=True)
                    return
            if step.node in self._lookups:  # Too many positions are not followed.
                trace.is_followed &= inputs[1].data is not None
            trace.is_checked &= step.node.op_type not in UNCHECKED
            for tensor, value in zip(step.outputs, outputs, strict=False):
                if tensor:
                    values[tensor] = value
                    trace.is_followed &= value.sizes is not None

    def _branch(self, step: _Step, given: Value, trace: Trace) -> list[Value]:
        condition = trace.conditions[step.node] = (
            None if given.data is None else bool(given.data.all())
        )
        name = None if condition is None else "then_branch" if condition else "else_branch"
        for each, branch in step.branches.items() if self._enters_branches else ():
            if each != name:  # A fault there is no fault of the whole.
                self._follow(branch, Trace(trace.values, conditions=trace.conditions))
        if not name:
            return [UNKNOWN] * len(step.outputs)
        self._follow(step.branches[name], trace)
        return list(map(trace.of, step.branches[name].outputs))

    def _loop(self, rounds: _Rounds, inputs: list[Value], trace: Trace) -> list[Value]:
        """Follows the last round, which reads furthest, if no round changes a shape."""
        trace.is_checked = False
        body, (most, condition, *carried) = rounds.body, inputs
        unknown = [UNKNOWN] * (len(body.outputs) - 1)
        spans = [(trace.of(each.start), trace.of(each.limit)) for each in rounds.counters]
        needed = [value for value in (most, condition, *chain(*spans)) if value is not ABSENT]
        if any(value.data is None or value.data.size != 1 for value in needed):
            return unknown
        counts = (_number(limit, 0) - _number(start, 0) for start, limit in spans)
        count = min(_number(most, 1 << 62), *counts) * _number(condition, 1)
        if count < 1:
            return unknown
        inner = Trace(dict(trace.values))
        first = [Value.of(np.array(count - 1)), Value.of(np.array(True))]
        first += (Value(each.dtype, each.shape) for each in carried)
        inner.values.update(zip(body.inputs, first, strict=False))
        for counter, (start, _) in zip(rounds.counters, spans, strict=True):
            if start.data is not None:
                inner.values[counter.inner] = Value.of(np.asarray(start.data + count - 1))
        self._follow(rounds.scope, inner)
        made = [inner.of(value) for value in body.outputs[1:]]
        is_steady = all(a.sizes == b.sizes for a, b in zip(carried, made, strict=False))
        if inner.fault or not inner.is_followed or not is_steady:
            return unknown
        rows = (Value(each.dtype, (count, *(each.shape or ()))) for each in made[len(carried) :])
        return [*first[2:], *rows]


def _number(value: Value, if_absent: int) -> int:
    return if_absent if value.data is None else int(value.data.item())


def _fault(step: _Step, inputs: list[Value], found: Violation, sliced: set[int]) -> Fault:
    sizes = [size for value in inputs for size in value.shape or () if size]
    for value in inputs:
        if value.data is not None and value.data.dtype.kind == "i" and value.data.size <= 8:
            sizes += [int(size) for size in value.data.flat if size > 0]
    message = f'{step.node.op_type} node "{label(step.node)}" {found.cause}'
    rows = found.rows or min(sliced.intersection(sizes), default=None)
    operands = step.inputs if step.node.op_type in BROADCASTING else ()
    return Fault(message, step.number, tuple(dict.fromkeys(sizes)), rows, operands)


def _position_lookups(graph: ir.Graph) -> set[ir.Node]:
    """The nodes that index, by counted positions, a table that no input fills."""
    nodes = list(walk(graph))
    counters = [node.outputs[0] for node in nodes if node.op_type in ("CumSum", "Range")]
    named = [value for value in graph.inputs if "position" in name_of(value).lower()]
    positions, given = _made_of(nodes, [*counters, *named]), _made_of(nodes, graph.inputs)
    return {
        node
        for node in nodes
        if node.op_type in _GATHERS
        and not positions.isdisjoint(node.inputs[1:2])
        and node.inputs[0] not in given
    }


def _moving_slices(graph: ir.Graph) -> set[ir.Node]:
    """The Slice nodes whose end depends on the inputs."""
    inputs = set(graph.inputs)
    moving = inputs | downstream(graph, lambda node: not inputs.isdisjoint(node.inputs))
    slices = (node for node in walk(graph) if node.op_type == "Slice")
    return {node for node in slices if not moving.isdisjoint(node.inputs[2:3])}


def _made_of(nodes: list[ir.Node], sources: Iterable[ir.Value]) -> set[ir.Value]:
    """The tensors that take values, and not only a shape, from the sources."""
    found = set(sources)
    for node in nodes:
        read = found.intersection(node.inputs)
        if read and node.op_type not in MEASURING and read.difference(sizing_inputs(node)):
            found.update(node.outputs)
    return found
