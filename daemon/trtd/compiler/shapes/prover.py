"""Answers whether a graph runs at given shapes: by a trace, or else on ONNX Runtime."""

import math
import re
import time
from collections.abc import Mapping
from functools import cached_property

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.compared import marked_inputs
from trtd.compiler.graph.constants import ConstantTooLarge
from trtd.compiler.graph.growth import Growth
from trtd.compiler.graph.inference import MOST_ELEMENTS, Value
from trtd.compiler.graph.inputs import Input
from trtd.compiler.graph.normalisation import infer_shapes
from trtd.compiler.graph.operators import COUNTING
from trtd.compiler.graph.session import CannotRunGraph, Session
from trtd.compiler.graph.structure import downstream, name_of, shape_sources, sizing_inputs, walk
from trtd.compiler.graph.tracer import Fault, Trace, Tracer
from trtd.compiler.samples.seeds import InputMaker, Role, Shapes
from trtd.compiler.shapes.memory import scratch
from trtd.runtime import parent_link
from trtd.runtime.arrays import Array

RUNTIME_STEP = 1 << 30  # A run fails only what a trace has passed, so it has got further.
# Past these a run could take minutes, or all of the host's memory.
_MOST_BYTES_TO_RUN = 64 << 20
_MOST_TOKENS_TO_RUN = 4096
_MOST_MEMORY_TO_RUN = 4 << 30
_MOST_SECONDS_TO_RUN = 15  # Of processor time, as a smaller run foretells it.
# A few copies of the largest tensor are alive at once.
_LIVE_COPIES = 3
_INPUTS_SHOWN = 2
_FAILED_NODE = re.compile(r"running (\w+) node\. Name:'(.*?)' Status Message: *")
_INTEGERS = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)


class Prover:
    def __init__(self, model: ir.Model, values: Mapping[str, list[int]]) -> None:
        """`values` are those of shape tensors."""
        self.model = model
        self.maker = InputMaker(model.graph)
        self.inputs = self.maker.inputs
        self.tracer = Tracer(model)
        self.values = values
        self.uses_runtime = False  # Whether `fault` runs what a trace leaves open.
        self.unproved: str | None = None  # Why a run that was needed did not happen.
        self._sizing = set(map(name_of, shape_sources(model.graph)))
        # Made-up tokens hold none of those that these are searched for.
        searched = marked_inputs(model.graph) - self.maker.end_tokens.keys()
        self._marked = {name for name in searched if self.maker.roles[name] is Role.IDS}
        self._too_large: list[Shapes] = []  # Where a run has needed more than its trace showed.
        self._largest_run = (0, 0.0)  # Its dynamic inputs' elements, and its processor time.

    @property
    def has_runtime(self) -> bool:
        return not isinstance(self._session, str)

    @property
    def weights_read(self) -> list[str] | None:
        """The float initializers whose values traces follow. None if a run may have read all."""
        if "_session" in vars(self):
            return None
        weights = self.tracer.needed.intersection(self.model.graph.initializers.values())
        return sorted(name_of(each) for each in weights if each.dtype not in _INTEGERS)

    @property
    def has_shape_tensors(self) -> bool:
        return any(each.dtype.kind == "i" and self._is_open(each) for each in self.inputs)

    def trace(self, shapes: Shapes) -> Trace:
        return self.tracer.trace({each.name: self._traced(each, shapes) for each in self.inputs})

    def fault(self, shapes: Shapes) -> Fault | None:
        trace = self.trace(shapes)
        if trace.fault or trace.is_complete or not self.uses_runtime:
            return trace.fault
        return self.run(shapes) if self._can_run(shapes) else None

    def confirmed_fault(self, shapes: Shapes) -> Fault | None:
        """A trace's fault counts only if ONNX Runtime, where it can be asked, meets one too."""
        while (fault := self.trace(shapes).fault) and self._can_run(shapes):
            if fault.is_silent or self.run(shapes) or self._is_too_large(shapes):
                break
            self.tracer.distrusted.add(fault.step)
        return fault

    def prove(self, shapes: Shapes) -> Fault | None:
        """Like `fault`, but it always runs what a trace leaves open, or says why not."""
        trace = self.trace(shapes)
        if trace.fault or trace.is_complete:
            return trace.fault
        if self._can_run(shapes):
            fault = self.run(shapes)
            if not self._is_too_large(shapes):
                return fault
        too_large = "it is too large to try on the CPU"
        self.unproved = too_large if self.has_runtime else str(self._session)
        return None

    def run(self, shapes: Shapes) -> Fault | None:
        assert not isinstance(self._session, str)
        dynamic = [each.name for each in self.inputs if None in (each.dims or ())]
        sizes = ", ".join(f"{name} {list(shapes[name])}" for name in dynamic[:_INPUTS_SHOWN])
        parent_link.report(f"running it on the CPU{sizes and ' with '}{sizes}")
        inputs = {each.name: self._made_up(each, shapes) for each in self.inputs}
        try:
            self._growth.check(inputs)
            began = time.process_time()
            with parent_link.limited_memory(_MOST_MEMORY_TO_RUN):
                self._session.run(inputs)
            took = self._elements(shapes), time.process_time() - began
            self._largest_run = max(self._largest_run, took)
        except (parent_link.PastMemoryLimit, ConstantTooLarge):
            self._too_large.append(shapes)
        except CannotRunGraph as error:
            if not self._counts_rows(str(error), shapes):
                return Fault(_failure(str(error)), step=RUNTIME_STEP)
            self.unproved = "it runs only where the data selects the right number of rows"
        return None

    def _counts_rows(self, error: str, shapes: Shapes) -> bool:
        """Whether it failed on what made-up values selected, which says nothing of the shapes."""
        found, trace = _FAILED_NODE.search(error), self.trace(shapes)
        # Exporters may also count the marked places with a sum.
        sources = COUNTING | {"Equal"} if self._marked else COUNTING
        selected = downstream(self.model.graph, lambda node: node.op_type in sources)
        return any(
            (trace.of(value).data if value in sizing_inputs(node) else trace.of(value).sizes)
            is None
            for node in walk(self.model.graph)
            if found and node.name == found[2]
            for value in selected.intersection(node.inputs)
        )

    def memory(self, shapes: Shapes) -> int:
        """Roughly what one run needs, besides the weights."""
        values = (trace := self.trace(shapes)).values
        graph = self.model.graph
        ends = [values[each] for each in (*graph.inputs, *graph.outputs) if each in values]
        inner = (v for v in set(values.values()).difference(ends) if not v.is_weight)
        largest = max((value.byte_size for value in inner), default=0)
        hidden = (scratch(node, trace) for node in graph if node.op_type == "GroupQueryAttention")
        largest = max([largest, *hidden])
        return _LIVE_COPIES * largest + sum(value.byte_size for value in ends)

    def _can_run(self, shapes: Shapes) -> bool:
        sizes = ((each, shapes[each.name]) for each in self.inputs)
        lengths = (max(shapes[name], default=0) for name, rows in self.maker.tables.items() if rows)
        return (
            sum(math.prod(shape) * each.dtype.itemsize for each, shape in sizes)
            <= _MOST_BYTES_TO_RUN
            and max(lengths, default=0) <= _MOST_TOKENS_TO_RUN
            and self.memory(shapes) <= _MOST_MEMORY_TO_RUN
            and not self._is_too_large(shapes)
            and not self._is_too_slow(shapes)
            and self.has_runtime
        )

    def _is_too_slow(self, shapes: Shapes) -> bool:
        """A quick run foretells nothing, since most of its time does not grow with its inputs."""
        (elements, seconds), asked = self._largest_run, self._elements(shapes)
        return (
            seconds > 1 and asked > elements and seconds * asked > _MOST_SECONDS_TO_RUN * elements
        )

    def _elements(self, shapes: Shapes) -> int:
        return sum(
            math.prod(shapes[each.name]) for each in self.inputs if None in (each.dims or ())
        )

    def _is_too_large(self, shapes: Shapes) -> bool:
        return any(
            all(a >= b for name in known for a, b in zip(shapes[name], known[name], strict=True))
            for known in self._too_large
        )

    @cached_property
    def _growth(self) -> Growth:
        return Growth(self.model)

    @cached_property
    def _session(self) -> Session | str:
        """Or why there is none."""
        infer_shapes(self.model)  # The check of its constants' sizes reads the static shapes.
        try:
            return Session(self.model)
        except CannotRunGraph as error:
            return f"ONNX Runtime cannot load it: {error}"
        except ConstantTooLarge as error:
            return str(error).rstrip(".")

    def _is_open(self, wanted: Input) -> bool:
        """Its values decide shapes, so made-up ones prove nothing. Those of tokens and masks do."""
        name = wanted.name
        is_modelled = self.maker.tables.get(name) or self.maker.roles[name] is Role.MASK
        return name in self._sizing and name not in self.values and not is_modelled

    def _traced(self, wanted: Input, shapes: Shapes) -> Value:
        shape = shapes[wanted.name]
        is_data = wanted.dtype.kind == "f" and wanted.name not in self.values
        is_data |= wanted.name in self._marked
        if is_data or self._is_open(wanted) or math.prod(shape) > MOST_ELEMENTS:
            return Value(ir.DataType.from_numpy(wanted.dtype), shape)
        return Value.of(self._made_up(wanted, shapes))

    def _made_up(self, wanted: Input, shapes: Shapes) -> Array:
        if wanted.name in self.values:
            return np.array(self.values[wanted.name], wanted.dtype).reshape(shapes[wanted.name])
        return self.maker.plain(wanted, shapes)


def _failure(message: str) -> str:
    """ONNX Runtime's, with the node first and without the status code."""
    if not (found := _FAILED_NODE.search(message)):
        return f"ONNX Runtime fails: {message}"
    name = f' "{found[2]}"' if found[2] else ""
    return f"{found[1]} node{name} fails on ONNX Runtime: {message[found.end() :]}"
