"""Finds the nodes that 16 bits would harm on some plausible input, whatever the samples show.

Each tensor gets a `Magnitude` from those that it is made of. What learned layers make of
normalised values is ordinary, and the accuracy gate measures it. All else stays in fp32 until a
node brings it back to that.
"""

from collections.abc import Collection
from enum import IntEnum, auto

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.flow import LAYERS, MOVING, reached, sources
from trtd.compiler.graph.norms import Norms
from trtd.compiler.graph.operators import MEASURING
from trtd.compiler.graph.storage import array, element_count
from trtd.compiler.graph.structure import (
    Constants,
    bodies,
    element_type,
    operands,
    results,
)
from trtd.compiler.precision.first_layers import EXPONENTIALS, SENSITIVE, SQUASHING, FirstLayers
from trtd.compiler.precision.halves import Half, peak
from trtd.compiler.precision.sums import Sums
from trtd.compiler.precision.tables import Tables
from trtd.compiler.samples.scales import Scale, scale_of
from trtd.runtime.arrays import Array


class Magnitude(IntEnum):
    """Only an ordinary tensor is rounded for a node that is not a layer."""

    ORDINARY = auto()
    EXACT = auto()  # Its last digits may matter. Any layer may round it.
    RAW = auto()  # A caller's pixels or features. A plain layer may round it.
    LARGE = auto()  # It may not fit. The layer that reads it stays in fp32.
    GROWING = auto()  # With a dynamic axis, and so does what layers make of it.


_OF_INPUTS = {
    Scale.MASK: Magnitude.ORDINARY,
    Scale.CACHE: Magnitude.ORDINARY,
    Scale.FEATURES: Magnitude.RAW,
    Scale.PIXELS: Magnitude.RAW,
    Scale.DEEP_PIXELS: Magnitude.LARGE,
    Scale.SOUND: Magnitude.LARGE,
    Scale.AMOUNTS: Magnitude.LARGE,
}
_BOUNDED = SQUASHING | {"Cos", "GRU", "Hardmax", "LSTM", "RNN", "Sign", "Sin"}
_LOGARITHMS = frozenset({"Asinh", "Log", "LogSoftmax", "ReduceLogSum"})
_STEPS = frozenset({"Ceil", "Floor", "Round"})
_ADDING = ("Add", "Identity", "Sub")
_FEW_ROUNDS = 256
_MASK_BELOW = -1e4
_BOUND = 256.0  # What is clipped to this has been compressed.
_MOST_WHOLE = 256  # bf16 skips whole numbers above this.
_SMALL_TABLE, _LEAST_WIDTH = 1 << 16, 32  # One that is larger and wider holds embeddings.


class Magnitudes:
    def __init__(
        self,
        graph: ir.Graph,
        constants: Constants,
        norms: Norms,
        half: Half,
        unbounded: Collection[ir.Node] = (),
    ) -> None:
        """What the `unbounded` nodes give is taken to be large."""
        self._unbounded = set(unbounded)
        self.unsafe: set[ir.Node] = set()
        self.after_sums: set[ir.Node] = set()  # The layers among them that read a growing tensor.
        self.on_large_values: set[ir.Node] = set()  # The layers among them that may read such.
        self.exacting: set[ir.Node] = set()  # The first layers that rounded weights would spoil.
        self._first = FirstLayers(constants, norms)
        self._constants, self._norms, self._half = constants, norms, half
        self._sums, self._tables = Sums(graph, constants), Tables(constants, half)
        self._of = {value: _OF_INPUTS[scale_of(value, constants)] for value in graph.inputs}
        self._data = set(graph.inputs)  # They depend on the inputs' values, and not only on sizes.
        self._inverses: set[ir.Value] = set()  # Of a count or a sum.
        self._traced: set[ir.Value] = set()
        self._scope(graph)

    def _scope(self, graph: ir.Graph) -> None:
        for node in graph:
            if bodies(node):
                self._control_flow(node)
            elif node.outputs[0] not in self._constants:
                self._visit(node)

    def _largest(self, values: list[ir.Value]) -> Magnitude:
        found = (self._of.get(value, Magnitude.ORDINARY) for value in values)
        return max(found, default=Magnitude.ORDINARY)

    def _visit(self, node: ir.Node) -> None:
        given = sources(node)
        read = self._largest(given)
        if not self._data.isdisjoint(given if node.op_type != "Gather" else node.inputs):
            self._data.update(node.outputs)
        if self._sums.grows(node):
            made, is_unsafe = Magnitude.GROWING, True
        elif node.op_type in LAYERS:
            made, is_unsafe = self._layer(node, read)
        else:
            made = self._result(node, given, read)
            is_unsafe = max(read, made) > Magnitude.ORDINARY or self._sums.is_long(node)
        if self._tables.overflows(node):
            made, is_unsafe = max(made, Magnitude.LARGE), True
        for value in self._arguments(node):
            is_unsafe = True
            self._keep_exact(value)
        if is_unsafe:
            self.unsafe.add(node)
        for value in results(node):
            is_flag = element_type(value) is ir.DataType.BOOL
            self._of[value] = Magnitude.ORDINARY if is_flag else made

    def _layer(self, node: ir.Node, read: Magnitude) -> tuple[Magnitude, bool]:
        """The magnitude of its result, and whether it stays in fp32."""
        if read < Magnitude.RAW:
            return Magnitude.ORDINARY, False
        if read is Magnitude.GROWING:
            self.after_sums.add(node)
        elif self._first.is_exacting(node):
            self.exacting.add(node)
        if read is Magnitude.LARGE:
            self.on_large_values.add(node)
        elif read is Magnitude.RAW and self._first.reads_table(node):
            self._tables.start(node)
        elif read is Magnitude.RAW and not (
            node in self.exacting or self._first.is_cheap_and_compressed(node)
        ):
            return Magnitude.ORDINARY, False
        if node.op_type in _BOUNDED:
            return Magnitude.ORDINARY, True
        return read if read is Magnitude.GROWING else Magnitude.EXACT, True

    def _result(self, node: ir.Node, given: list[ir.Value], read: Magnitude) -> Magnitude:
        operator, result = node.op_type, node.outputs[0]
        numbers = self._numbers(node)
        if operator in MEASURING or operator in EXPONENTIALS or node in self._unbounded:
            return max(read, Magnitude.LARGE)
        if operator == "Softmax" and self._sums.is_long(node):
            return Magnitude.EXACT  # Each share may be too small for fp16.
        if operator in _BOUNDED or result in self._norms.normalised:
            return Magnitude.ORDINARY
        if operator == "BatchNormalization" and read < Magnitude.GROWING:
            return Magnitude.ORDINARY
        is_clipped = operator == "Clip" and len(numbers) == 2 and max(map(peak, numbers)) <= _BOUND
        if operator in _LOGARITHMS or is_clipped:
            return min(read, Magnitude.EXACT)
        if operator not in ("Clip", "Div", "Min", "Pow") and not all(
            map(self._half.holds, numbers)
        ):
            return max(read, Magnitude.LARGE)
        if operator == "Mul" and any(each.size and each.max() <= _MASK_BELOW for each in numbers):
            return Magnitude.ORDINARY  # A mask, whatever the input is called.
        if operator in MOVING and self._hands_on_constants(node):
            return max(read, Magnitude.EXACT)
        is_root = operator == "Sqrt" or (operator == "Pow" and all(peak(n) < 1 for n in numbers))
        if is_root and result not in self._data:  # Of a size, as attention scales by.
            return Magnitude.ORDINARY
        return self._quotient(node, given, read)

    def _hands_on_constants(self, node: ir.Node) -> bool:
        """Whether it picks ids from a table, or any stored numbers for an output."""
        tensors = (self._constants[each] for each in sources(node) if each in self._constants)
        tables = [x for x in tensors if x.dtype is ir.DataType.FLOAT and not _holds_embeddings(x)]
        if not tables:
            return False
        if node.op_type.startswith("Gather"):
            values = array(tables[0])
            if peak(values) > _MOST_WHOLE and (values == np.rint(values)).all():
                return True
        moving = (each for each in reached(node.outputs[0], MOVING) if each.op_type in MOVING)
        return any(value.is_graph_output() for each in (node, *moving) for value in each.outputs)

    def _quotient(self, node: ir.Node, given: list[ir.Value], read: Magnitude) -> Magnitude:
        """A sum over its count, or over another sum, is a mean."""
        operator, result = node.op_type, node.outputs[0]
        is_inverse = not self._inverses.isdisjoint(given)
        if operator in ("Div", "Reciprocal") and self._largest(given[-1:]) >= Magnitude.LARGE:
            is_inverse, given = True, given[:-1]
        if not is_inverse or operator not in MOVING | {"Div", "Mul", "Reciprocal"}:
            return read
        others = [each for each in given if each in self._data and each not in self._inverses]
        if not others:
            self._inverses.add(result)
        return Magnitude.LARGE if self._largest(others) is Magnitude.LARGE else Magnitude.EXACT

    def _numbers(self, node: ir.Node) -> list[Array]:
        """Its constant operands, but for a table that it looks up."""
        if node.op_type == "Clip" and not node.inputs[1:]:
            return [
                np.array(node.attributes[x].value) for x in ("min", "max") if x in node.attributes
            ]
        tensors = [self._constants.get(each) for each in sources(node) if node.op_type != "Gather"]
        if node.op_type == "ConstantOfShape" and "value" in node.attributes:
            tensors = [node.attributes["value"].as_tensor()]
        return [array(x) for x in tensors if x is not None and x.dtype is ir.DataType.FLOAT]

    def _arguments(self, node: ir.Node) -> list[ir.Value]:
        """The operands whose rounding the node would magnify."""
        operator = node.op_type
        if operator in SENSITIVE | _STEPS or (operator not in LAYERS and self._sums.grows(node)):
            magnified = sources(node)
        elif operator in ("Div", "Pow") and node.outputs[0] not in self._norms.outputs:
            magnified = operands(node)[1:]
        else:
            return []
        return [value for value in magnified if value in self._data]

    def _keep_exact(self, argument: ir.Value) -> None:
        """Back to a layer or a norm. Past a sum of activations lies the whole residual stream."""
        values = [argument]
        while values:
            node = (value := values.pop()).producer()
            if not node or value in self._traced or value in self._norms.outputs:
                continue
            self._traced.add(value)
            if node.op_type not in LAYERS:
                self.unsafe.add(node)
                given = [each for each in sources(node) if each in self._data]
                values += given if len(given) == 1 or node.op_type not in ("Add", "Sum") else []

    def _control_flow(self, node: ir.Node) -> None:
        self._data.update(node.outputs)
        for body in bodies(node):
            self._data.update(body.inputs)
            # What is carried from round to round adds up the errors of each.
            for inner, outer in zip(reversed(body.inputs), node.inputs[::-1], strict=False):
                self._of[inner] = max(self._largest([outer] if outer else []), Magnitude.EXACT)
            if node.op_type == "Loop" and body.inputs:
                self._of[body.inputs[0]] = Magnitude.LARGE
            self._scope(body)
            totals = self._totals(node, body)
            for outer, inner in zip(node.outputs[::-1], reversed(body.outputs), strict=False):
                made = Magnitude.GROWING if inner in totals else self._largest([inner])
                self._of[outer] = max(made, self._largest([outer]))

    def _totals(self, loop: ir.Node, body: ir.Graph) -> set[ir.Value]:
        """The carried values that each of any number of rounds adds to."""
        is_loop = loop.op_type == "Loop"
        rounds = self._constants.get(loop.inputs[0]) if is_loop else None
        if rounds is not None and peak(array(rounds)) <= _FEW_ROUNDS:
            return set()
        found = set()
        for before, after in zip(body.inputs[is_loop:], body.outputs, strict=False):
            nodes = [n for n in reached(before, _ADDING) if n.op_type in _ADDING]
            if after.producer() in nodes and any(n.op_type != "Identity" for n in nodes):
                found.add(after)
        return found


def _holds_embeddings(table: ir.TensorProtocol) -> bool:
    _, *row = table.shape.numpy() or (1,)
    return element_count(table) > _SMALL_TABLE and max(row, default=1) >= _LEAST_WIDTH
