"""Fourier transforms, as products with tables of sines and cosines."""

import math

from trtd.compiler.repair.replacement import (
    FLOAT,
    INT64,
    Outputs,
    Replacement,
    Rule,
    Value,
    constant_of,
    rank_of,
    static_size,
)

_MEMORY = "a Fourier transform of length n takes tables of n by n numbers"


def dft(op: Replacement) -> Outputs:
    x, length, axis_given = op.inputs(3)
    rank = rank_of(x)
    axis = (-2 if axis_given is None else constant_of(axis_given).item()) % rank
    order = list(range(rank))
    order[axis], order[-2] = order[-2], order[axis]
    given = op.size(x, axis)
    if length is not None:
        length = op.reshape(op.cast(length, INT64), 1)
    elif op.attribute("inverse") and op.attribute("onesided"):
        length = op.Mul(op.Sub(given, 1), 2)
    y = _transform(op, op.Transpose(x, perm=order), static_size(x, -1), length or given, 0)
    return op.Transpose(y, perm=order)


def stft(op: Replacement) -> Outputs:
    if not op.is_blamed:
        return None
    x, step, window, length = op.inputs(4)
    length = op.size(window, 0) if length is None else op.reshape(op.cast(length, INT64), 1)
    step = op.cast(step, INT64)
    count = op.Add(op.Div(op.Sub(op.size(x, 1), length), step), 1)
    index = op.Add(op.Unsqueeze(op.Mul(op.arange(count), step), [1]), op.arange(length))
    parts = 1 if rank_of(x) == 2 else static_size(x, -1)
    frames = op.Gather(op.reshape(x, 0, 0, parts), index, axis=1)
    if window is not None:
        frames = op.Mul(frames, op.Unsqueeze(window, [1]))
    return _transform(op, frames, parts, length, 1)


def _transform(op: Replacement, x: Value, parts: int, length: Value, onesided: int) -> Value:
    """Along the last axis but one. The last has the real part, and may have the imaginary."""
    op.notes.append(_MEMORY)
    is_inverse, is_half = op.attribute("inverse"), op.attribute("onesided", onesided)
    half = op.Add(op.Div(length, 2), 1)
    used = op.Min(op.size(x, -2), half if is_inverse and is_half else length)
    x, sources = op.slice(x, -2, 0, used), op.Unsqueeze(op.arange(used), [1])
    turns = op.Mod(
        op.Mul(sources, op.arange(half if is_half and not is_inverse else length)), length
    )
    count = op.cast(length, FLOAT)
    full_turn = op.constant(2 * math.pi if is_inverse else -2 * math.pi, FLOAT)
    angles = op.Mul(op.cast(turns, FLOAT), op.Div(full_turn, count))
    tables = [op.Cos(angles), op.Sin(angles)]
    if is_inverse:
        weight = op.Reciprocal(count)
        if is_half:  # Each frequency but the first and the middle stands for its mirror image too.
            is_alone = op.Equal(op.Mod(op.Mul(sources, 2), length), 0)
            weight = op.Where(is_alone, weight, op.Add(weight, weight))
        tables = [op.Mul(table, weight) for table in tables]
    cos, sin = (op.cast(table) for table in tables)
    source = op.Gather(x, 0, axis=-1)
    real, imaginary = op.MatMul(source, cos), op.MatMul(source, sin)
    if parts == 2:
        source = op.Gather(x, 1, axis=-1)
        real = op.Sub(real, op.MatMul(source, sin))
        imaginary = op.Add(imaginary, op.MatMul(source, cos))
    results = [real] if is_inverse and is_half else [real, imaginary]
    return op.Concat(*(op.Unsqueeze(each, [-1]) for each in results), axis=-1)


RULES: dict[str, Rule] = {"DFT": dft, "STFT": stft}
