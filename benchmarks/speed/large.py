"""How the cost of fp16, with the gate, grows with a graph's nodes and with its bytes."""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from benchmarks.speed import gauges
from benchmarks.speed.building import Copies, polygraphy
from benchmarks.speed.figures import MEGABYTES, SECONDS, Figure, interleaved
from benchmarks.speed.one_shot import FP16, alone, dropping
from benchmarks.speed.strain import write_huge
from tests.harness import models
from tests.harness.site import Site

_CONVERT = """
import pathlib, sys
from trtd.compiler.passes.pipeline import run_passes
run_passes(*map(pathlib.Path, sys.argv[1:]), ["fp16"], {"keep_fp32": []}, None)
"""


def layers(path: Path, count: int, width: int) -> Path:
    """Dense layers of three nodes each. Each adds the input again, or the answer would fade."""
    random, weights = np.random.default_rng(0), {}
    nodes = [helper.make_node("Tanh", ["x0"], ["bounded"])]
    for n in range(count):
        weights[f"w{n}"] = random.standard_normal((width, width), np.float32) * (0.5 / width**0.5)
        nodes += [
            helper.make_node("MatMul", [f"x{n}" if n else "bounded", f"w{n}"], [f"product{n}"]),
            helper.make_node("Add", [f"product{n}", "bounded"], [f"sum{n}"]),
            helper.make_node("Tanh", [f"sum{n}"], [f"x{n + 1}"]),
        ]
    ends = ([models.tensor(f"x{n}", ["batch", width])] for n in (0, count))
    onnx.save(models.model_of(nodes, *ends, weights), path)
    return path


def _ten_times(
    site: Site, rounds: int, count: int, width: int, what: str, smaller: str
) -> Iterator[Figure]:
    site.start()
    paths = [layers(site.root / f"layers{n}.onnx", n, width) for n in (10 * count, count)]
    ours = (dropping(site, path.stem, Copies(site.root, path), FP16) for path in paths)
    shapes = {"x0": {"min": [1, width], "opt": [1, width], "max": [8, width]}}
    theirs = (lambda _, path=path: alone(site, polygraphy(path, shapes)) for path in paths)
    large, small, *of_polygraphy = interleaved(rounds, *ours, *theirs)
    yield Figure(f"fp16 of {what}", SECONDS, large, 11, smaller, small)
    yield Figure(
        "Polygraphy's fp32 of the same", SECONDS, of_polygraphy[0], None, smaller, of_polygraphy[1]
    )


def nodes(site: Site, rounds: int) -> Iterator[Figure]:
    return _ten_times(site, rounds, 100, 16, "3,000 nodes", "300 nodes")


def weights(site: Site, rounds: int) -> Iterator[Figure]:
    return _ten_times(site, rounds, 6, 2048, "1 GB", "100 MB")


def conversion_memory(site: Site, rounds: int) -> Iterator[Figure]:
    """The conversion alone, since the peak of a whole build is TensorRT's."""
    data, graph = write_huge(site.root)
    onnx.save(graph, model := site.root / "huge.onnx")
    command = [sys.executable, "-c", _CONVERT, model, site.root / "converted"]
    peaks = [gauges.peak_memory_of(command, site) for _ in range(rounds)]
    what, sizes = "Peak memory while converting 2.5 GiB to fp16", [data.stat().st_size] * rounds
    yield Figure(what, MEGABYTES, peaks, 1.5, "The model's size", sizes)
