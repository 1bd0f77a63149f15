"""Quantises the weights of matrix products to int4, so that each changes as little as possible.

Each block's scale is the best of a few, where plain rounding takes the one that covers its largest
weight. Given the moments of the layer's input, the error of each row is also made up for in the
rows that follow, as in GPTQ (Frantar et al., 2022).
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from trtd.compiler.passes.base import quantising_pass
from trtd.compiler.precision.layers import Blocks, Format
from trtd.runtime.arrays import Array

_LOWEST, _HIGHEST = -8, 7
_CLIPPINGS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.74)
# Of the mean moment. Far above GPTQ's hundredth, since a few sentences are all that many give.
_DAMPING = 0.1
_COLUMNS_AT_ONCE = 2048  # To stay in the CPU's cache.


def round_in_blocks(
    weights: Array, block: int, dtype: np.dtype[Any], moments: Array | None
) -> tuple[Array, Array]:
    """The steps and scales of `weights[inputs, outputs]`.

    `moments` is XᵀX of the layer's input X, or only its diagonal.
    """
    importance, feedback = _factorise(moments, len(weights))
    parts = [
        _round(weights[:, start : start + _COLUMNS_AT_ONCE], block, dtype, importance, feedback)
        for start in range(0, weights.shape[1], _COLUMNS_AT_ONCE)
    ]
    steps, scales = (np.hstack(each) for each in zip(*parts, strict=True))
    return steps.astype(FORMAT.dtype), scales


def _factorise(moments: Array | None, rows: int) -> tuple[Array, Array | None]:
    """How much each row's error costs, and the share of it that each later row takes up."""
    diagonal = moments if moments is None or moments.ndim == 1 else moments.diagonal()
    if moments is None or diagonal is None or not 0 < (mean := diagonal.mean()) < np.inf:
        return np.ones(rows, np.float32), None
    if moments.ndim == 1:
        return (diagonal / mean + _DAMPING).astype(np.float32), None
    damped = moments.astype(np.float64) / mean + _DAMPING * np.eye(rows)
    upper = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]  # damped = upper @ upper.T
    shares = (upper / upper.diagonal()).T
    return (upper.diagonal() ** 2).astype(np.float32), np.ascontiguousarray(shares, np.float32)


def _round(
    weights: Array, block: int, dtype: np.dtype[Any], importance: Array, feedback: Array | None
) -> tuple[Array, Array]:
    steps, errors = np.empty(weights.shape, np.int8), np.empty(weights.shape, np.float32)
    all_scales = []
    for start in range(0, len(weights), block):
        rows = slice(start, start + block)
        wanted = np.array(weights[rows], np.float32, order="C")
        if feedback is not None:
            wanted += feedback[rows, :start] @ errors[:start]
        all_scales.append(_best_scales(wanted, importance[rows], dtype))
        scales = all_scales[-1].astype(np.float32)
        if feedback is None:
            steps[rows] = _nearest(wanted, scales)
            continue
        for row, values in enumerate(wanted, start):
            carried = _weighted_sum(feedback[row, start:row], errors[start:row])
            steps[row] = _nearest(values + carried, scales)
            errors[row] = weights[row] - steps[row] * scales
    return steps, np.stack(all_scales)


def _best_scales(values: Array, importance: Array, dtype: np.dtype[Any]) -> Array:
    limits = np.maximum(values.max(axis=0), values.min(axis=0) * _HIGHEST / _LOWEST)
    candidates = np.stack([FORMAT.scales(limits * share, dtype) for share in _CLIPPINGS])
    costs = [
        _weighted_sum(importance, np.square(values - _nearest(values, scales) * scales))
        for scales in candidates.astype(np.float32)
    ]
    return np.take_along_axis(candidates, np.argmin(costs, axis=0)[None], axis=0)[0, ...]


def _weighted_sum(weights: Array, rows: Array) -> Array:
    """Not `@`, whose threads cost far more than so small a product when the cores are shared."""
    total: Array = np.einsum("i,ij->j", weights, rows)
    return total


def _nearest(values: Array, scales: Array) -> Array:
    steps: Array = np.rint(values / scales)
    return steps.clip(_LOWEST, _HIGHEST, out=steps)


_BLOCKS = Blocks((64, 32, 16), round_in_blocks)
FORMAT = Format("int4", ir.DataType.INT4, _HIGHEST, 21, ("Gemm", "MatMul"), _BLOCKS)
apply = quantising_pass(FORMAT)
