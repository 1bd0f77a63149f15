"""Tells weights that were learned from those that spell out arithmetic, such as `[1, -1]`."""

import numpy as np
import onnx_ir as ir

from trtd.runtime.arrays import Array

_NOTHING = 2.0**-24  # Of the weights' sizes: float32 cannot tell such a sum from zero.
_UNITS = (1, 60, 3600, 86_400, 10**3, 10**6, 10**9)  # Two times may be given in different ones.


def by_result(node: ir.Node, place: int, weights: Array) -> Array:
    """The weights that are input `place` of a layer, with a row for each result."""
    if weights.ndim < 2 or not weights.size:
        return weights.reshape(1, -1)
    if node.op_type == "Conv":
        return weights.reshape(len(weights), -1)
    is_transposed = node.attributes.get_int("transB" if place else "transA")
    if bool(place) != bool(is_transposed):
        weights = weights.swapaxes(-1, -2)
    return weights.reshape(-1, weights.shape[-1])


def is_written(weights: Array) -> bool:
    """Whether all are whole numbers or their reciprocals."""
    sizes = np.abs(weights[np.isfinite(weights) & (weights != 0)])
    sizes = np.maximum(sizes, 1 / np.maximum(sizes, _NOTHING**2))
    return bool(np.allclose(sizes, np.round(sizes), 1e-12, 0))


def blends(rows: Array) -> bool:
    """Whether each result is a learned sum of several inputs, and so is no time or id."""
    return not is_written(rows) and bool((np.count_nonzero(rows, axis=1) != 1).all())


def subtracts(rows: Array) -> bool:
    """Whether some result holds a difference of its inputs."""
    if (np.abs(rows.sum(1)) < _NOTHING * np.abs(rows).sum(1)).any():
        return True
    return is_written(rows) and any(
        np.isin(np.outer(row[row != 0], _UNITS), -row).any() for row in rows
    )
