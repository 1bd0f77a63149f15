"""Measures activations on samples: the range that int8 or fp8 should cover, and int4's moments.

Only one batch's activations are in memory at a time. ONNX Runtime's histogram calibrators keep
every batch's, and write beside the model.
"""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.growth import Growth
from trtd.compiler.graph.inputs import model_inputs
from trtd.compiler.graph.session import CannotRunGraph, Session
from trtd.compiler.graph.storage import stored_tensors, to_proto
from trtd.compiler.precision.halves import peak
from trtd.compiler.precision.layers import Layer
from trtd.compiler.samples.dataset import Case, Dataset
from trtd.runtime.arrays import Array
from trtd.runtime.failures import Refused

Method = Literal["minmax", "entropy", "percentile"]

_BINS = 2048
_LEVELS = 128  # of int8, on one side of zero
_PERCENTILE = 99.999
# Entropy never clips more than this: on a spiky histogram its optimum can cut off real signal.
_ENTROPY_KEEPS = 99.99

# The gate and its search judge on the first cases, and weights fitted to those would flatter it.
_LEFT_FOR_THE_GATE = 16
_FEWEST_TO_FIT, _MOST_TO_FIT = 16, 256
_MOST_BYTES = 2 << 30  # Past this, the widest inputs get only the diagonal.
_ROWS_AT_ONCE = 512
_last: dict[object, dict[str, float]] = {}  # A worker keeps it between tasks.


def _open(model: ir.Model, tensors: Sequence[str], data: Path) -> tuple[Session, Dataset]:
    try:
        dataset = Dataset.open(data, model_inputs(model.graph), "the calibration data")
        if not dataset.count:
            raise Refused(
                "no calibration sample has this engine's values of its fixed inputs. Add some, "
                "or build only another mode, with `fixed` under [build]."
            )
        Growth(model).check(next(dataset.cases()))
        return Session(model, tensors), dataset
    except CannotRunGraph as error:
        raise Refused(
            f"calibration runs the model in ONNX Runtime, which cannot load it: {error}. "
            'Export it with Q/DQ nodes, or use precision = "fp16".'
        ) from error


def _run(session: Session, case: Case) -> dict[str, Array]:
    try:
        return session.run(case)
    except CannotRunGraph as error:
        raise Refused(
            f"the model does not run on the calibration data: {error}. "
            "Save the values that the model is really given."
        ) from error


def calibrate(
    model: ir.Model, tensors: Sequence[str], data: Path, method: Method
) -> dict[str, float]:
    """The magnitude at which each tensor is to be clipped.

    A search, and the conversion after it, ask again for what the first conversion found.
    """
    stored = stored_tensors(model)
    files = {data, *(Path(each.path) for each in stored if isinstance(each, ir.ExternalTensor))}
    found = ((file, file.stat()) for file in files if file.exists())
    stamps = {(file, each.st_ino, each.st_size, each.st_mtime_ns) for file, each in found}
    graph = hashlib.sha256(to_proto(model).SerializeToString()).digest()
    if (key := (graph, frozenset(stamps), tuple(tensors), method)) not in _last:
        _last.clear()
        _last[key] = _limits(model, tensors, data, method)
    return _last[key]


def _limits(
    model: ir.Model, tensors: Sequence[str], data: Path, method: Method
) -> dict[str, float]:
    session, dataset = _open(model, tensors, data)
    peaks = dict.fromkeys(tensors, 0.0)
    for name, values in _activations(session, dataset):
        if not np.isfinite(largest := peak(values)):
            largest = peak(_magnitudes(values))
        peaks[name] = max(peaks[name], largest)
    if method == "minmax":
        return peaks

    # A second pass, so that the bins are fixed and the order of the samples does not matter.
    histograms = {name: np.zeros(_BINS, np.int64) for name in tensors}
    for name, values in _activations(session, dataset):
        if peaks[name]:
            histograms[name] += np.histogram(_magnitudes(values) / peaks[name], _BINS, (0, 1))[0]
    bins_kept = entropy_bins if method == "entropy" else percentile_bins
    return {name: top and top * bins_kept(histograms[name]) / _BINS for name, top in peaks.items()}


def percentile_bins(histogram: Array, percentile: float = _PERCENTILE) -> int:
    """How many of the first bins hold this share of the values."""
    return int(np.searchsorted(histogram.cumsum(), histogram.sum() * percentile / 100)) + 1


def entropy_bins(histogram: Array) -> int:
    """How many of the first bins to keep so that quantising loses the least information."""
    fewest = max(_LEVELS, percentile_bins(histogram, _ENTROPY_KEEPS))
    candidates = range(len(histogram), fewest - 1, -8)
    return min(candidates, key=lambda count: _divergence(histogram, count))


def _divergence(histogram: Array, count: int) -> float:
    """Kullback-Leibler divergence between the clipped distribution and its quantised form."""
    clipped = histogram[:count].astype(np.float64)
    clipped[-1] += histogram[count:].sum()
    occupied = np.flatnonzero(clipped)
    level = occupied * _LEVELS // count
    # Each level's mass is spread over its occupied bins. The half keeps an empty level finite.
    mass = np.maximum(np.bincount(level, histogram[occupied]), 0.5)
    quantised = mass[level] / np.bincount(level)[level]
    p, q = clipped[occupied] / clipped.sum(), quantised / quantised.sum()
    return float(np.sum(p * np.log(p / q)))


def _activations(session: Session, dataset: Dataset) -> Iterator[tuple[str, Array]]:
    for case in dataset.cases():
        activations = _run(session, case)
        while activations:
            yield activations.popitem()


def _magnitudes(values: Array) -> Array:
    """Zero is exact at any scale, and after a ReLU it would swamp the histogram."""
    kept: Array = np.abs(values[np.isfinite(values) & (values != 0)], dtype=np.float32)
    return kept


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


def measure_moments(model: ir.Model, layers: Sequence[Layer], data: Path) -> dict[str, Array]:
    """By the name of each layer: XᵀX of its input X, or the diagonal if the cases are too few."""
    session, dataset = _open(model, [layer.source for layer in layers], data)
    enough = _LEFT_FOR_THE_GATE + _FEWEST_TO_FIT
    fits = sum(1 for _ in islice(dataset.cases(), enough)) == enough
    first, room = (_LEFT_FOR_THE_GATE, _MOST_BYTES) if fits else (0, 0)
    sums: dict[tuple[str, bool], _Sum] = {}
    inputs = {layer.name: (layer.source, layer.transposes_source) for layer in layers}
    for case in islice(dataset.cases(), first, first + _MOST_TO_FIT):
        found = _run(session, case)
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
