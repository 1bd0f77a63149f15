"""Frees the batch size that a trace left in a graph's constants."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from trtd.compiler.graph.operators import BROADCASTING
from trtd.compiler.graph.structure import operands
from trtd.compiler.repair.replacement import (
    Outputs,
    Replacement,
    Rule,
    Unrepairable,
    Value,
    known,
    producer,
)
from trtd.runtime.protocol import BATCH_AXIS


class TracedBatch:
    """The batch is the first axis of the first input, and of the inputs that match it there."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        if not (shaped := [(value, value.shape) for value in graph.inputs if value.shape]):
            raise Unrepairable("no input has an axis to be the batch")
        self._source, first = shaped[0][0], shaped[0][1][0]
        self._size = first if isinstance(first, int) else None
        self._name = BATCH_AXIS
        if not isinstance(first, int) and first.value and first.value.isidentifier():
            self._name = first.value
        for value, shape in shaped:
            is_alike = shape[0] == first and (len(shape) > 1 or self._size is None)
            if value is self._source or is_alike:
                value.shape = ir.Shape([self._name, *shape[1:]])

    def size(self) -> int:
        return self._size or 1

    def rules(self) -> dict[str, Rule]:
        return {
            **dict.fromkeys((*BROADCASTING, "Concat", "MatMul"), self._align),
            **dict.fromkeys(("GRU", "LSTM", "RNN"), self._recurrent),
            "Expand": self._expand,
            "Reshape": self._reshape,
            "Resize": self._resize,
        }

    def output_shapes(self, declared: Sequence[ir.Shape | None]) -> list[ir.Shape | None]:
        shapes = []
        for value, shape in zip(self._graph.outputs, declared, strict=True):
            if shape and isinstance(shape[axis := self._axis(value) or 0], int):
                is_batch = shape[axis] == self._size
                shape = ir.Shape(
                    [*shape[:axis], self._name if is_batch else None, *shape[axis + 1 :]]
                )
            shapes.append(shape)
        return shapes

    def _reshape(self, op: Replacement) -> Outputs:
        x, shape = op.inputs(2)
        if (axis := self._axis(x)) is None:
            return None
        if (given := known(shape)) is None:
            return self._reshape_in_part(op, axis)
        target = given.tolist()
        if axis < len(target) and target[axis] == 0:
            return None
        traced = self._size or self._guess(x, axis, target)
        sizes = [_evaluate(size, self._name, traced) for size in x.shape]
        target = [size or sizes[at] for at, size in enumerate(target)]
        place = _place(sizes, axis, target, traced)
        if place is None or given[place] < 1 or given[place] % traced:
            return None
        self._size = traced
        return op.Reshape(x, self._with_batch(op, given.tolist(), place), **op.attributes())

    def _reshape_in_part(self, op: Replacement, axis: int) -> Outputs:
        """Only the batch is a constant, and the other sizes are computed."""
        x, shape = op.inputs(2)
        first, *rest = operands(joined) if (joined := producer(shape, "Concat")) else [shape]
        start = known(first)
        if axis or start is None or start[0] < 1 or start[0] != (self._size or start[0]):
            return None
        self._size = int(start[0])
        return op.Reshape(x, op.sizes(op.size(self._source, 0), *start[1:], *rest))

    def _resize(self, op: Replacement) -> Outputs:
        *rest, sizes = op.inputs(4)
        if self._axis(rest[0]) != 0 or (given := known(sizes)) is None or op.attribute("axes"):
            return None
        self._size = self._size or int(given[0])
        return op.Resize(*rest, self._with_batch(op, given.tolist(), 0), **op.attributes())

    def _expand(self, op: Replacement) -> Outputs:
        x, shape = op.inputs(2)
        axis, given = self._axis(x), known(shape)
        if axis is None or given is None or len(given) < len(x.shape) - axis:
            return None
        place = len(given) - len(x.shape) + axis
        if given[place] == 1 or given[place] != self._size:
            return None
        return op.Expand(x, self._with_batch(op, given.tolist(), place))

    def _align(self, op: Replacement) -> Outputs:
        """Beside a batch, a constant with one row for each traced sample."""
        inputs, is_concat = operands(op.node), op.node.op_type == "Concat"
        found = ((self._axis(x), len(x.shape)) for x in inputs if x.shape)
        axis, rank = next((each for each in found if each[0] is not None), (None, 0))
        if axis is None or (is_concat and op.attribute("axis") % rank == axis):
            return None
        axis -= rank
        if op.node.op_type == "MatMul" and axis > -3:
            return None
        changed = list(inputs)
        for index, x in enumerate(inputs):
            size = x.shape[axis] if x.shape and len(x.shape) >= -axis else None
            if isinstance(size, int) and (is_concat or size > 1) and size == (self._size or size):
                self._size = size
                changed[index] = self._repeated(op, x, axis)
        if changed == inputs:
            return None
        return op.emit(op.node.op_type, 1, *changed, **op.attributes())

    def _recurrent(self, op: Replacement) -> Outputs:
        inputs = op.inputs(8)
        baked = [at for at in (5, 6) if known(inputs[at]) is not None]
        if self._axis(inputs[0]) != 1 or not baked:
            return None
        for at in baked:
            self._size = self._size or inputs[at].shape[1]
            inputs[at] = self._repeated(op, inputs[at], -2)
        return op.emit(op.node.op_type, len(op.node.outputs), *inputs, **op.attributes())

    def _repeated(self, op: Replacement, x: Value, axis: int) -> Value:
        shape = op.sizes(op.size(self._source, 0), *[1] * (-axis - 1))
        return op.Expand(op.slice(x, axis, 0, 1), shape)

    def _with_batch(self, op: Replacement, sizes: list[int], place: int) -> Value:
        batch = op.Mul(op.size(self._source, 0), sizes[place] // self.size())
        return op.sizes(*sizes[:place], batch, *sizes[place + 1 :])

    def _axis(self, value: Value) -> int | None:
        for axis, size in enumerate(value.shape or ()):
            if not isinstance(size, int) and size.value and self._name in size.free_symbols():
                return axis
        return None

    def _guess(self, x: Value, axis: int, target: list[int]) -> int:
        sizes = [_evaluate(size, self._name, 1) for size in x.shape or ()]
        if min(sizes) > 0 and min(target, default=0) > 0:
            return max(math.prod(target) // math.prod(sizes), 1)
        return max(target[axis], 1) if axis < len(target) else 1


def _evaluate(size: int | ir.SymbolicDim, name: str, batch: int) -> int:
    """-1 if it depends on another dynamic axis."""
    value = size if isinstance(size, int) else size.evaluate({name: batch})
    return value if isinstance(value, int) else -1


def _place(sizes: list[int], axis: int, target: list[int], traced: int) -> int | None:
    """The axis of a Reshape's result that takes the batch from `axis` of its input."""
    if axis == 0 and sizes[0] == traced:
        return 0 if target else None
    if -1 in sizes:
        return axis if axis < len(target) else None
    if -1 in target:
        missing = math.prod(sizes) // -math.prod(target)
        target = [missing if size == -1 else size for size in target]
    before, through = math.prod(sizes[:axis]), math.prod(sizes[: axis + 1])
    starts = [math.prod(target[:at]) for at in range(len(target))]
    # If the axis is split, the batch is the part with the traced size.
    parts = [
        at for at, start in enumerate(starts) if before <= start and start * target[at] <= through
    ]
    exact = [at for at in parts if target[at] == traced]
    around = [at for at, start in enumerate(starts) if start <= before < start * target[at]]
    return next(iter(exact + around), None)
