"""What a rule is given: one node to read, and a way to write the nodes that replace it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.session import CannotRunGraph, Session
from trtd.compiler.graph.structure import walk
from trtd.runtime.arrays import Array

Value = ir.Value
Size = int | Value  # As a tensor, it has one element.
FLOAT, INT32, INT64 = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64
END = 2**31 - 1  # Of a slice.


class Unrepairable(Exception):
    """Why a rule cannot replace its node. Folding may change that, so it is asked again."""


class Replacement:
    """`op.Add(x, 1.0)` writes a node. A float becomes a constant of `float_type`, an int int64."""

    def __init__(
        self,
        node: ir.Node,
        names: Iterator[int],
        *,
        is_blamed: bool = False,
        may_approximate: bool = True,
    ) -> None:
        self.node = node
        self.is_blamed = is_blamed  # TensorRT refused a node with this operator.
        self.may_approximate = may_approximate  # Where a slower repair would be exact.
        self.nodes: list[ir.Node] = []
        self.notes: list[str] = []
        self.is_exact = True
        types = (value.dtype for value in (*node.inputs, *node.outputs) if value is not None)
        self.float_type = next((t for t in types if t and t.is_floating_point()), FLOAT)
        self._names = names

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        return lambda *inputs, **attributes: self.emit(operator, 1, *inputs, **attributes)[0]

    def emit(self, operator: str, count: int, *inputs: Any, **attributes: Any) -> Sequence[Value]:
        values = [x if x is None or isinstance(x, Value) else self.constant(x) for x in inputs]
        while values and values[-1] is None:
            values.pop()
        name = self.new_name(operator)
        given = {key: value for key, value in attributes.items() if value is not None}
        node = ir.node(
            operator, values, given, num_outputs=count, name=name, doc_string=self.node.doc_string
        )
        for index, output in enumerate(node.outputs):
            output.name = f"{name}_{index}"
        self.nodes.append(node)
        return node.outputs

    def new_name(self, operator: str) -> str:
        return f"{self.node.name}/{operator}_{next(self._names)}"

    def constant(self, value: Any, dtype: ir.DataType | None = None) -> Value:
        array = np.asarray(value)
        if dtype is None and not isinstance(value, np.ndarray | np.generic):
            dtype = {"f": self.float_type, "i": INT64}.get(array.dtype.kind)
        tensor = ir.tensor(array.astype(dtype.numpy()) if dtype else array)
        result = self.Constant(value=tensor)
        result.const_value, result.dtype = tensor, tensor.dtype
        result.shape = ir.Shape(array.shape)
        return result

    def inputs(self, count: int) -> list[Any]:
        """With None for those that are left out."""
        return [*self.node.inputs, *[None] * count][:count]

    def attribute(self, name: str, default: Any = None) -> Any:
        value = self.node.attributes[name].value if name in self.node.attributes else default
        return list(value) if isinstance(value, tuple) else value

    def attributes(self, *without: str) -> dict[str, Any]:
        return {name: each for name, each in self.node.attributes.items() if name not in without}

    def needs(self, *outputs: int) -> bool:
        present = (self.node.outputs[i] for i in outputs if i < len(self.node.outputs))
        return any(value.uses() or value.is_graph_output() for value in present)

    def refuse_attributes(self, *names: str) -> None:
        for name in filter(self.attribute, names):
            raise Unrepairable(f"its attribute {name} has no repair")

    def approximates(self, note: str) -> None:
        self.is_exact = False
        self.notes.append(note)

    def cast(self, x: Value, dtype: ir.DataType | None = None) -> Value:
        dtype = dtype or self.float_type
        return x if x.dtype == dtype else self.Cast(x, to=int(dtype))

    def size(self, x: Value, axis: int) -> Value:
        return self.Shape(x, start=axis, end=axis + 1 or None)

    def sizes(self, *parts: Size) -> Value:
        return self.Concat(*(p if isinstance(p, Value) else [int(p)] for p in parts), axis=0)

    def reshape(self, x: Value, *parts: Size) -> Value:
        return self.Reshape(x, self.sizes(*parts))

    def slice(self, x: Value, axis: int, start: Size, end: Size = END, step: int = 1) -> Value:
        return self.Slice(x, self.sizes(start), self.sizes(end), [axis], [step])

    def scalar(self, x: Value) -> Value:
        return self.Reshape(x, np.zeros(0, np.int64))

    def arange(self, count: Size) -> Value:
        return self.Range(0, self.scalar(self.sizes(count)), 1)

    def places(self, x: Value, rank: int) -> Value:
        """What NonZero would give, were nothing zero."""
        shape = self.Shape(x)
        ranges = (
            self.reshape(self.arange(self.size(x, a)), -1, *[1] * (rank - 1 - a))
            for a in range(rank)
        )
        return self.Concat(*(self.reshape(self.Expand(r, shape), 1, -1) for r in ranges), axis=0)

    def loop(
        self,
        most_rounds: Size,
        states: Sequence[tuple[Value, ir.DataType]],
        step: Callable[..., Sequence[Value]],
    ) -> Sequence[Value]:
        """`step(round, *states)` gives whether to go on, and then the new states."""
        first = len(self.nodes)
        inputs = [ir.val(self.new_name("state"), each, []) for each in (INT64, ir.DataType.BOOL)]
        inputs += [ir.val(self.new_name("state"), dtype) for _, dtype in states]
        outputs = step(inputs[0], *inputs[2:])
        for output, carried in zip(outputs, inputs[1:], strict=True):
            output.dtype = dtype_of(carried)
        body = ir.Graph(inputs, outputs, nodes=self.nodes[first:], name=self.new_name("round"))
        del self.nodes[first:]
        starts = (start for start, _ in states)
        return self.emit("Loop", len(states), most_rounds, self.constant(True), *starts, body=body)

    def discard(self) -> None:
        """What was written must not keep the tensors that it reads in use."""
        for node in walk(self.nodes):
            detach(node)

    def plus(self, x: Value, bias: Value | None) -> Value:
        return x if bias is None else self.Add(x, bias)


Outputs = Value | Sequence[Value | None] | None  # None leaves the node as it is.
Rule = Callable[[Replacement], Outputs]


def detach(node: ir.Node) -> None:
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)


def known(value: Value | None) -> Array | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def constant_of(value: Value) -> Array:
    if (array := known(value)) is None:
        raise Unrepairable(f'"{value.name}" is not a constant')
    return array


def rank_of(value: Value) -> int:
    if value.shape is None:
        raise Unrepairable(f'the number of axes of "{value.name}" is not known')
    return len(value.shape)


def dtype_of(value: Value) -> ir.DataType:
    if value.dtype is None:
        raise Unrepairable(f'the type of "{value.name}" is not known')
    return value.dtype


def static_size(value: Value, axis: int) -> int:
    if value.shape is None or not isinstance(size := value.shape[axis], int):
        raise Unrepairable(f'axis {axis} of "{value.name}" has no fixed size')
    return size


def producer(value: Value | None, *operators: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in operators else None


def lowest(dtype: ir.DataType) -> Array:
    return np.asarray(dtype.min, dtype.numpy())


def ask_runtime(text: str, **inputs: Array) -> Array:
    """What only ONNX Runtime knows of its operators: `y` of a tiny model in ONNX's text form."""
    try:
        return Session(ir.from_onnx_text(text)).run(inputs)["y"]
    except CannotRunGraph:
        raise Unrepairable("ONNX Runtime does not run it on this host") from None
