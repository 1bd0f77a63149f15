"""Finds the range that int8 or fp8 should cover for each activation.

Only one batch's activations are in memory at a time. ONNX Runtime's histogram calibrators keep
every batch's, and write beside the model.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from trtd.compiler.graph.dataset import Case, Dataset
from trtd.compiler.graph.inputs import model_inputs
from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.session import CannotRunGraph, Session
from trtd.compiler.passes.fp16_range import peak
from trtd.runtime.arrays import Array
from trtd.runtime.failures import Refused

Method = Literal["minmax", "entropy", "percentile"]

_BINS = 2048
_LEVELS = 128  # of int8, on one side of zero
_PERCENTILE = 99.999
# Entropy never clips more than this: on a spiky histogram its optimum can cut off real signal.
_ENTROPY_KEEPS = 99.99


def open_calibration(
    model: OnnxModel, tensors: Sequence[str], data: Path
) -> tuple[Session, Dataset]:
    try:
        dataset = Dataset.open(data, model_inputs(model.graph), "the calibration data")
        return Session(model, tensors), dataset
    except CannotRunGraph as error:
        raise Refused(
            f"calibration runs the model in ONNX Runtime, which cannot load it: {error}. "
            'Export it with Q/DQ nodes, or use precision = "fp16".'
        ) from error


def activations_of(session: Session, case: Case) -> dict[str, Array]:
    try:
        return session.run(case)
    except CannotRunGraph as error:
        raise Refused(
            f"the model does not run on the calibration data: {error}. "
            "Save the values that the model is really given."
        ) from error


def calibrate(
    model: OnnxModel, tensors: Sequence[str], data: Path, method: Method
) -> dict[str, float]:
    """The magnitude at which each tensor is to be clipped."""
    session, dataset = open_calibration(model, tensors, data)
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
        activations = activations_of(session, case)
        while activations:
            yield activations.popitem()


def _magnitudes(values: Array) -> Array:
    """Zero is exact at any scale, and after a ReLU it would swamp the histogram."""
    kept: Array = np.abs(values[np.isfinite(values) & (values != 0)], dtype=np.float32)
    return kept
