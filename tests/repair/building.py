"""Builds many models with the real pipeline and builder, at the cost of one start."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks.conformance.building import build_each


def build_all(folder, models, sidecars=None, samples=None, sample_files=None):
    """In a process of its own: it forks, and TensorRT keeps its first logger for good."""
    (folder / "models").mkdir()
    for name, text in (sidecars or {}).items():
        (folder / f"models/{name}.toml").write_text(text)
    for name, arrays in ({"samples.npz": samples} | (sample_files or {})).items():
        if arrays:
            np.savez(folder / "models" / name, **arrays)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(build_each, folder, list(models.items())).result()
