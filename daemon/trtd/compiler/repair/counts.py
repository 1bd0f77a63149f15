"""Sizes that depend on the data, as expressions, so that `n + (300 - n)` is seen not to."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy

from trtd.compiler.graph import inference
from trtd.compiler.graph.operators import MOVING
from trtd.compiler.repair.replacement import INT32, INT64, Replacement, Unrepairable, Value, known
from trtd.compiler.repair.simplification import OPSET
from trtd.runtime.arrays import Array

Count = Any  # An expression of SymPy, which has no types.

_MOST_SIZES = 64  # In one tensor.
_MOST_TRIED = 100_000
_ARITHMETIC: dict[str, Callable[..., Count]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Div": operator.floordiv,
    "Min": sympy.Min,
    "Max": sympy.Max,
    "Relu": lambda x: sympy.Max(x, 0),
    "Equal": sympy.Eq,
    "Where": lambda test, a, b: sympy.Piecewise((a, test), (b, True)),
}
_REDUCTIONS = {"ReduceMax": "Max", "ReduceMin": "Min", "ReduceProd": "Mul", "ReduceSum": "Add"}
_OPERATORS = {sympy.Add: "Add", sympy.Mul: "Mul", sympy.Min: "Min", sympy.Max: "Max"}


class Counts:
    def __init__(self) -> None:
        self._values: dict[Count, Value] = {}  # Of each symbol, as a tensor of one element.
        self._most: dict[Count, Count] = {}  # Of those that depend on the data.

    def new(self, value: Value, most: Count | None = None) -> Count:
        """With `most`, it depends on the data."""
        symbol = sympy.Symbol(f"n{len(self._values)}", integer=True, nonnegative=True)
        self._values[symbol] = value
        if most is not None:
            self._most[symbol] = self.most(most)
        return symbol

    def varies(self, count: Count) -> bool:
        return not self._most.keys().isdisjoint(count.free_symbols)

    def settled(self, count: Count) -> Count:
        """A number, if it is one whatever the data is."""
        count = sympy.expand(count)
        if len(count.free_symbols) != 1 or not self.varies(count):
            return count
        # It is linear past its own constants.
        reach = 2 * sum(abs(int(each)) for each in count.atoms(sympy.Integer)) + 2
        (symbol,) = count.free_symbols
        if self._most[symbol].is_Integer:
            reach = min(reach, int(self._most[symbol]))
        at = sympy.lambdify(symbol, count, "math")
        is_fixed = reach <= _MOST_TRIED and all(at(n) == at(0) for n in range(reach + 1))
        return sympy.Integer(at(0)) if is_fixed and reach else count

    def most(self, count: Count, *, is_least: bool = False) -> Count:
        """A bound that does not depend on the data."""
        if not self.varies(count := sympy.sympify(count)):
            return count
        if count.is_Symbol:
            return sympy.Integer(0) if is_least else self._most[count]
        if count.func not in (*_OPERATORS, sympy.floor):
            raise Unrepairable("a size that depends on the data has no bound")
        is_least ^= bool(count.is_Mul and count.as_coeff_Mul()[0] < 0)
        return count.func(*(self.most(each, is_least=is_least) for each in count.args))

    def value(self, op: Replacement, count: Count) -> Value:
        """As a tensor of one element."""
        if (count := sympy.sympify(count)).is_Integer:
            return op.constant([int(count)])
        if count.is_Symbol:
            return self._values[count]
        inner = count.args[0] if count.func is sympy.floor else count
        above, below = inner.as_numer_denom()
        if below != 1:
            return op.Div(self.value(op, above), self.value(op, below))
        if count.func not in _OPERATORS:
            raise Unrepairable("a size that depends on the data cannot be worked out")
        parts = (self.value(op, each) for each in count.args)
        return functools.reduce(getattr(op, _OPERATORS[count.func]), parts)

    def of_tensor(self, op: Replacement, old: Value, new: Value) -> Array | None:
        """The elements of a small tensor that no count went into."""
        if (given := known(old)) is not None:
            is_small = given.size <= _MOST_SIZES and given.dtype.kind in "biu"
            return _each(sympy.sympify, given.astype(object)) if is_small else None
        if old.dtype not in (INT32, INT64) or old.shape is None or not old.shape.is_static():
            return None
        if (size := math.prod(old.shape.numpy())) > _MOST_SIZES:
            return None
        flat = op.reshape(op.cast(new, INT64), -1)
        made = [self.new(op.slice(flat, 0, at, at + 1)) for at in range(size)]
        return np.array(made, object).reshape(old.shape.numpy())


def computed(node: ir.Node, inputs: list[Array | None]) -> Array | None:
    """The counts that a node gives from its inputs' counts, if they can be followed."""
    kind, first = node.op_type, inputs[0]
    if kind == "Cast":
        return first if node.attributes["to"].as_int() in (INT32, INT64) else None
    if kind == "Clip":
        for name, bound, given in zip(("Max", "Min"), inputs[1:], node.inputs[1:], strict=False):
            if given is not None:
                first = (
                    None
                    if first is None or bound is None
                    else _each(_ARITHMETIC[name], first, bound)
                )
        return first
    if kind in _REDUCTIONS and first is not None and first.ndim == 1 and first.size:
        result = functools.reduce(_ARITHMETIC[_REDUCTIONS[kind]], first)
        return np.array([result] if node.attributes.get_int("keepdims", 1) else result, object)
    given_inputs = [each for each, value in zip(inputs, node.inputs, strict=True) if value]
    arrays = [each for each in given_inputs if each is not None]
    if len(arrays) < len(given_inputs) or len(node.outputs) > 1:
        return None
    if kind in _ARITHMETIC:
        return _each(_ARITHMETIC[kind], *arrays)
    return _moved(node, arrays if kind == "Concat" else arrays[:1]) if kind in MOVING else None


def _moved(node: ir.Node, arrays: list[Array]) -> Array | None:
    """The node is run on the counts' numbers in a list of them all."""
    every: list[Count] = []
    inputs = []
    for array in arrays:
        numbers = np.arange(array.size).reshape(array.shape) + len(every)
        inputs.append(inference.Value.of(np.asarray(numbers)))
        every += array.flat
    for value in node.inputs[len(arrays) :]:
        if value is not None and known(value) is None:
            return None
        inputs.append(
            inference.ABSENT if (given := known(value)) is None else inference.Value.of(given)
        )
    found = inference.NodeInference(node, OPSET, needs_values=True).outputs(inputs)
    return None if not found or found[0].data is None else _each(every.__getitem__, found[0].data)


def _each(function: Callable[..., Count], *arrays: Array) -> Array:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)
