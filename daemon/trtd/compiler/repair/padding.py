"""Gives a fixed size to tensors whose size depends on the data, where no output's size does.

Such a tensor has one axis whose length varies. It is replaced by one that is as long there as it
can ever be, with its own rows first. What follows them is padding, which no result may depend on.
`padded_rules.py` has the operators that must know where the rows end.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import sympy

from trtd.compiler.graph import inference
from trtd.compiler.graph.operators import MOVING
from trtd.compiler.graph.structure import operand
from trtd.compiler.repair.counts import Count, Counts, computed
from trtd.compiler.repair.replacement import (
    INT64,
    Replacement,
    Unrepairable,
    Value,
    dtype_of,
    known,
    rank_of,
)
from trtd.compiler.repair.simplification import OPSET
from trtd.runtime.arrays import Array

_STAND_IN = 1_000_003  # For a count, in ONNX's inference. No other axis has a multiple of it.


class Tensor(NamedTuple):
    value: Value
    sizes: tuple[Count, ...]  # Without the padding.


class Padding:
    """What is known of a graph's tensors. `op` writes the nodes for the one being replaced."""

    op: Replacement

    def __init__(self) -> None:
        self.counts = Counts()
        self.copies: dict[Value | None, Value] = {}  # What stands for a tensor of the original.
        self.padded: set[Value | None] = set()
        # The tensors that are computed from counts. None if it is not known how.
        self.counting: dict[Value | None, Array | None] = {}
        self.searches: dict[Value, Count] = {}  # How many places of each mask are set.
        self._sizes: dict[Value, tuple[Count, ...]] = {}

    def record(self, old: Value, new: Tensor) -> None:
        if sum(map(self.counts.varies, new.sizes)) > 1:
            raise Unrepairable("two of its axes depend on the data")
        self.copies[old], self._sizes[old] = new
        if self.axis(new) is not None:
            self.padded.add(old)

    def inputs(self) -> list[Value | None]:
        return [self.copies.get(value, value) for value in self.op.node.inputs]

    def tensor(self, old: Value) -> Tensor:
        new = self.copies.get(old, old)
        if old not in self._sizes:
            rank_of(old)
            self._sizes[old] = self._measured(new, old.shape or ())
        return Tensor(new, self._sizes[old])

    def numbers(self, old: Value | None) -> Array | None:
        """The elements of a small tensor of integers."""
        if old is None or old in self.counting:
            return self.counting.get(old)
        found = self._followed(node) if (node := old.producer()) and known(old) is None else None
        if found is not None:
            return found
        return self.counts.of_tensor(self.op, old, self.copies.get(old, old))

    def _followed(self, node: ir.Node) -> Array | None:
        """A shape that is put together from others, so that a -1 in it is not taken for a size."""
        if node.op_type == "Shape" and operand(node).shape is not None:
            ends = (node.attributes.get_int(name) for name in ("start", "end"))
            return np.array(self.tensor(operand(node)).sizes[slice(*ends)], object)
        if node.op_type not in (*MOVING, "Cast"):
            return None
        return computed(node, list(map(self.numbers, node.inputs)))

    def sizes_in(self, old: Value) -> list[Count]:
        if (numbers := self.numbers(old)) is None:
            raise Unrepairable(f'"{old.name}" depends on the data in a way that is not known')
        return list(map(self.counts.settled, numbers.flat))

    def axis(self, x: Tensor) -> int | None:
        return next((at for at, size in enumerate(x.sizes) if self.counts.varies(size)), None)

    def actual(self, *counts: Count) -> Value:
        parts = [self.counts.value(self.op, each) for each in counts]
        return self.op.sizes(*parts) if parts else self.op.constant(np.zeros(0, np.int64))

    def room(self, *counts: Count) -> Value:
        """With the padding."""
        return self.actual(*map(self.counts.most, counts))

    def is_row(self, x: Tensor) -> Value | None:
        """False in the padding. It broadcasts against `x`."""
        if (axis := self.axis(x)) is None:
            return None
        op, count = self.op, x.sizes[axis]
        flags = op.Less(op.arange(self.room(count)), self.actual(count))
        return op.reshape(flags, -1, *[1] * (len(x.sizes) - 1 - axis))

    def filled(self, x: Tensor, filler: Value) -> Value:
        is_row = self.is_row(x)
        return x.value if is_row is None else self.op.Where(is_row, x.value, filler)

    def rows(self, x: Tensor, axis: int, count: Count, places: Value | None = None) -> Tensor:
        """`count` of them along an axis, the first ones or those at `places`."""
        op, count = self.op, self.counts.settled(count)
        sizes = (*x.sizes[:axis], count, *x.sizes[axis + 1 :])
        places = op.arange(self.room(count)) if places is None else places
        inside = op.Max(op.Min(places, op.Sub(op.size(x.value, axis), 1)), 0)
        return Tensor(op.Gather(x.value, inside, axis=axis), sizes)

    def selected(self, flags: Value, most: Count) -> tuple[Value, Count]:
        """The flat places of the flags that are set, and their number. There are `most` flags."""
        op, room = self.op, self.room(most)
        flags = op.reshape(flags, -1)
        totals = op.cast(op.CumSum(op.Cast(flags, to=ir.DataType.INT32), 0), INT64)
        # The others go to a spare row.
        targets = op.Unsqueeze(op.Where(flags, op.Sub(totals, 1), room), [1])
        places = op.ScatterND(op.Expand(0, op.Add(room, 1)), targets, op.arange(room))
        count = op.ReduceSum(op.Cast(flags, to=INT64), [0])
        return op.slice(places, 0, 0, room), self.counts.new(count, most)

    def repeated(self, inputs: Sequence[Value | None] | None = None) -> list[Tensor]:
        """The node itself, on padded inputs. ONNX's inference tells where their rows go."""
        op, node = self.op, self.op.node
        counts: dict[Count, int] = {}

        def size(count: Count) -> int | None:
            if self.counts.varies(count):
                return counts.setdefault(count, _STAND_IN * 1009 ** len(counts))
            return int(count) if count.is_Integer else None

        def described(old: Value | None) -> inference.Value:
            if old is None:
                return inference.ABSENT
            if (given := known(old)) is not None:
                return inference.Value.of(given)
            return inference.Value(int(dtype_of(old)), tuple(map(size, self.tensor(old).sizes)))

        infer = inference.NodeInference(node, OPSET, needs_values=False)
        found = infer.outputs(list(map(described, node.inputs)))
        made = op.emit(node.op_type, len(node.outputs), *inputs or self.inputs(), **op.attributes())
        meant = {stand_in: count for count, stand_in in counts.items()}
        tensors = []
        for value, each in zip(made, found, strict=False):
            if each.shape is None or any(
                (n or 0) >= _STAND_IN and n not in meant for n in each.shape
            ):
                break
            tensors.append(
                Tensor(value, self._measured(value, (meant.get(n or 0, n) for n in each.shape)))
            )
        if len(tensors) < len(made):
            raise Unrepairable("it mixes rows whose number depends on the data")
        return tensors

    def broadcast(self, value: Value, columns: Iterable[Sequence[Count]]) -> Tensor:
        """A result whose operands have these sizes on each of its axes."""
        wide = ({size for size in column if size != 1} or {sympy.Integer(1)} for column in columns)
        return Tensor(
            value, self._measured(value, (s.pop() if len(s) == 1 else None for s in wide))
        )

    def _measured(self, value: Value, shape: Iterable[object]) -> tuple[Count, ...]:
        return tuple(
            sympy.sympify(size)
            if isinstance(size, int | sympy.Expr)
            else self.counts.new(self.op.size(value, axis))
            for axis, size in enumerate(shape)
        )


def product(sizes: Iterable[Count]) -> Count:
    return sympy.sympify(math.prod(sizes))
