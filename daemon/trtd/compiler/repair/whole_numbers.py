"""Computes in int64 what a graph computes in float64 from integers, such as Unix times.

Each rule replaces a node that float32 would spoil. What is left after it may be narrowed.
"""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.operators import COMPARING, MOVING
from trtd.compiler.graph.structure import operands
from trtd.compiler.repair.replacement import FLOAT, INT64, Outputs, Replacement, Value, known
from trtd.runtime.arrays import Array

DOUBLE = ir.DataType.DOUBLE
_SELECTING = ("ReduceMax", "ReduceMin")
_JOINING = ("Concat", "Max", "Min")
_MOST_DENOMINATOR = 10**15  # Of days in nanoseconds.
_MOST_FACTOR = 10**6  # A time in milliseconds may be multiplied by this, and stay in int64.
_DEEPEST = 64
_TURN = 2**64


class _Linear(NamedTuple):
    """`whole * scale + offset`."""

    whole: Value
    scale: Array
    offset: Array


class _NotWhole(Exception):
    pass


def exact(op: Replacement) -> Outputs:
    op.float_type = DOUBLE
    try:
        return _Arithmetic(op).result()
    except _NotWhole:
        return None


class _Arithmetic:
    def __init__(self, op: Replacement) -> None:
        self._op = op
        self._found: dict[Value, _Linear] = {}

    def result(self) -> Outputs:
        op, kind = self._op, self._op.node.op_type
        inputs = operands(op.node)
        if _is_sum(op.node):
            return self._sum()
        if kind in COMPARING:
            whole, scale, offset = self._added(*inputs, sign=-1, depth=0)
            return self._compared(whole, scale, offset)
        _require(inputs[0].dtype == DOUBLE)
        x = self._linear(inputs[0], 0)
        if kind in ("Cos", "Sin", "Tan"):
            return op.Cast(op.emit(kind, 1, self._angle(x))[0], to=DOUBLE)
        if kind == "Mod" and (period := known(inputs[1])) is not None:
            return self._remainder(x, period)
        if kind == "Cast" and op.attribute("to") != DOUBLE:
            return op.Cast(op.Div(*self._quotient(x)), to=op.attribute("to"))
        if kind in ("Ceil", "Floor", "Round"):
            return op.Cast(self._rounded(x, kind), to=DOUBLE)
        if kind in ("ArgMax", "ArgMin") and _is_uniform(x) and (x.scale > 0).all():
            return op.emit(kind, 1, x.whole, **op.attributes())[0]
        raise _NotWhole

    def _sum(self) -> Value:
        """As much of the offset as is whole is added to the integers."""
        op = self._op
        whole, scale, offset = self._linear(op.node.outputs[0], 0)
        steps = _integers(np.round(offset / scale))
        has_constant = any(known(value) is not None for value in op.node.inputs)
        _require(bool(steps.any()) or not has_constant)
        result = op.Cast(op.Add(whole, steps) if steps.any() else whole, to=DOUBLE)
        result = op.Mul(result, np.asarray(scale))
        rest = offset - steps * scale
        return op.Add(result, np.asarray(rest)) if rest.any() else result

    def _compared(self, whole: Value, scale: Array, offset: Array) -> Value:
        """Whether the number is above, at or below zero."""
        op, kind = self._op, self._op.node.op_type
        whole, bound = op.Mul(whole, _integers(np.sign(scale))), -offset / np.abs(scale)
        if kind == "Equal":
            is_whole = np.asarray(bound == np.floor(bound))
            return op.And(op.Equal(whole, _integers(np.floor(bound))), is_whole)
        rounding = np.floor if kind in ("Greater", "LessOrEqual") else np.ceil
        return op.emit(kind, 1, whole, _integers(rounding(bound)))[0]

    def _angle(self, x: _Linear) -> Value:
        """With a turn as 2^64, the product of integers wraps around just as the angle does."""

        def turns(angle: Array) -> Array:
            parts = (angle / math.tau + 0.5) % 1 - 0.5
            # Adding a half would cost a small angle its digits.
            parts = np.where(np.abs(angle) < math.pi, angle / math.tau, parts)
            return np.asarray(np.round(parts * _TURN), np.int64)

        op = self._op
        turned = op.Add(op.Mul(x.whole, turns(x.scale)), turns(x.offset))
        return op.Mul(op.Cast(turned, to=FLOAT), np.float32(math.tau / _TURN))

    def _remainder(self, x: _Linear, period: Array) -> Value:
        """It has the sign of the dividend, as for all floats."""
        op = self._op
        above, below = self._quotient(x)
        steps = _integers(period * below)
        rest = op.Sub(above, op.Mul(op.Div(above, steps), steps))
        return op.Div(op.Cast(rest, to=DOUBLE), np.asarray(below, np.float64))

    def _rounded(self, x: _Linear, kind: str) -> Value:
        op = self._op
        above, below = self._quotient(x)
        rest = op.Mod(above, below)
        floor = op.Div(op.Sub(above, rest), below)
        if kind == "Floor":
            return floor
        # Round takes a half to the even neighbour.
        excess = (
            rest if kind == "Ceil" else op.Sub(op.Add(op.Mul(rest, 2), op.Mod(floor, 2)), below)
        )
        return op.Add(floor, op.Cast(op.Greater(excess, 0), to=INT64))

    def _quotient(self, x: _Linear) -> tuple[Value, Array]:
        """The number as integers over a constant."""
        _require(x.offset.size == 1)
        offset = _fraction(x.offset.item())
        scales = [_fraction(each) for each in x.scale.flat]
        below = [math.lcm(each.denominator, offset.denominator) for each in scales]
        factors = [int(each * n) for each, n in zip(scales, below, strict=True)]
        _require(max(map(abs, factors)) <= _MOST_FACTOR)
        parts = (factors, [int(offset * n) for n in below], below)
        factor, shift, divisor = (_integers(np.reshape(p, x.scale.shape)) for p in parts)
        return self._op.Add(self._op.Mul(x.whole, factor), shift), divisor

    def _linear(self, value: Value, depth: int) -> _Linear:
        if value not in self._found:
            node = value.producer()
            if not node or node.domain or depth > _DEEPEST:
                raise _NotWhole
            self._found[value] = self._made_by(node, value.index() or 0, depth + 1)
        return self._found[value]

    def _made_by(self, node: ir.Node, output: int, depth: int) -> _Linear:
        op, kind, inputs = self._op, node.op_type, operands(node)
        if kind == "Cast" and inputs[0].dtype != DOUBLE:
            _require(inputs[0].dtype is not None and not inputs[0].dtype.is_floating_point())
            return _Linear(op.cast(inputs[0], INT64), np.ones(()), np.zeros(()))
        if _is_sum(node):
            return self._added(*inputs, sign=-1 if kind == "Sub" else 1, depth=depth)
        if kind == "Mul" and known(inputs[0]) is not None:
            inputs.reverse()
        x = self._linear(inputs[0], depth)
        if kind in ("Div", "Mul", "Neg"):
            factor = np.float64(-1) if kind == "Neg" else known(inputs[1])
            if factor is None or not (np.isfinite(factor).all() and factor.all()):
                raise _NotWhole
            combine = np.divide if kind == "Div" else np.multiply
            offset = combine(x.offset, factor) if x.offset.any() else x.offset
            return _Linear(x.whole, combine(x.scale, factor), offset)
        if kind == "Cast":
            return x
        _require(_is_uniform(x))
        wholes = [x.whole, *node.inputs[1:]]
        if kind in _JOINING:
            parts = [self._linear(each, depth) for each in inputs]
            _require(all(_is_uniform(p) and p[1:] == x[1:] for p in parts))
            wholes = [part.whole for part in parts]
        elif kind in ("Abs", "CumSum", "ReduceSum"):
            _require(not x.offset.any())
        else:
            _require(kind in _SELECTING or kind in MOVING)
        _require(kind not in ("Abs", "Max", "Min", *_SELECTING) or bool(x.scale > 0))
        made = op.emit(kind, len(node.outputs), *wholes, **node.attributes)
        return x._replace(whole=made[output])

    def _added(self, left: Value, right: Value, *, sign: int, depth: int) -> _Linear:
        op = self._op
        if (constant := known(right)) is not None:
            a = self._linear(left, depth)
            return a._replace(offset=a.offset + sign * constant)
        b = self._linear(right, depth)
        b = _Linear(b.whole, sign * b.scale, sign * b.offset)
        if (constant := known(left)) is not None:
            return b._replace(offset=b.offset + constant)
        a = self._linear(left, depth)
        if np.abs(a.scale).max() > np.abs(b.scale).max():
            a, b = b, a
        # Seconds may be added to milliseconds.
        ratio = np.round(b.scale / a.scale)
        _require(
            np.allclose(ratio * a.scale, b.scale, 1e-15, 0) and abs(ratio).max() <= _MOST_FACTOR
        )
        whole = op.Add(a.whole, op.Mul(b.whole, _integers(ratio)))
        return _Linear(whole, a.scale, a.offset + b.offset)


def _is_sum(node: ir.Node) -> bool:
    return node.op_type in ("Add", "Sub", "Sum") and len(node.inputs) == 2


def _is_uniform(x: _Linear) -> bool:
    """Then its values can be moved about, and the same scale and offset apply."""
    return x.scale.ndim == x.offset.ndim == 0


def _fraction(number: float) -> Fraction:
    _require(math.isfinite(number))
    limits = (1, 10**3, _MOST_FACTOR, _MOST_DENOMINATOR)
    near = [Fraction(number).limit_denominator(limit) for limit in limits]
    if 0 < abs(number) < 1:
        near.insert(0, Fraction(1, round(1 / number)))
    for each in near:
        if math.isclose(each, number, rel_tol=1e-15):
            return each
    raise _NotWhole


def _integers(numbers: Array) -> Array:
    _require(bool((np.abs(numbers) < 2**62).all() and (numbers % 1 == 0).all()))
    return np.asarray(numbers, np.int64)


def _require(holds: bool) -> None:
    if not holds:
        raise _NotWhole
