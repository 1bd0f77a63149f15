"""Measures the second moments of layers' inputs, which tell int4 what errors matter."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.passes.calibration import activations_of, open_calibration
from trtd.compiler.passes.layers import Layer
from trtd.runtime.arrays import Array

# The gate and its search judge on the first cases, and weights fitted to those would flatter it.
_LEFT_FOR_THE_GATE = 16
_FEWEST_TO_FIT, _MOST_TO_FIT = 16, 256
_MOST_BYTES = 2 << 30  # Past this, the widest inputs get only the diagonal.
_ROWS_AT_ONCE = 512


class _Sum:
    def __init__(self, width: int, is_whole: bool) -> None:
        self.total = np.zeros((width, width) if is_whole else width, np.float32)
        self._waiting: list[Array] = []

    def add(self, rows: Array) -> None:
        self._waiting.append(np.nan_to_num(rows.astype(np.float32), posinf=0, neginf=0))
        if sum(map(len, self._waiting)) >= _ROWS_AT_ONCE:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            rows, self._waiting = np.vstack(self._waiting), []
            with np.errstate(over="ignore", invalid="ignore"):
                self.total += rows.T @ rows if self.total.ndim == 2 else np.square(rows).sum(axis=0)


def measure_moments(model: OnnxModel, layers: Sequence[Layer], data: Path) -> dict[str, Array]:
    """By the name of each layer: XᵀX of its input X, or the diagonal if the cases are too few."""
    session, dataset = open_calibration(model, [layer.source for layer in layers], data)
    enough = _LEFT_FOR_THE_GATE + _FEWEST_TO_FIT
    fits = sum(1 for _ in islice(dataset.cases(), enough)) == enough
    first, room = (_LEFT_FOR_THE_GATE, _MOST_BYTES) if fits else (0, 0)
    sums: dict[tuple[str, bool], _Sum] = {}
    inputs = {layer.name: (layer.source, layer.transposes_source) for layer in layers}
    for case in islice(dataset.cases(), first, first + _MOST_TO_FIT):
        found = activations_of(session, case)
        values = {key: found[key[0]].T if key[1] else found[key[0]] for key in inputs.values()}
        for key in sorted(values, key=lambda key: values[key].shape[-1]):
            width = values[key].shape[-1]
            if key not in sums:
                room -= 4 * width**2
                sums[key] = _Sum(width, is_whole=room >= 0)
            sums[key].add(values[key].reshape(-1, width))
    for each in sums.values():
        each.flush()
    return {name: sums[key].total for name, key in inputs.items()}
