"""How long ONNX Runtime takes to load MiniLM as exported, and as its backend publishes it.

Run from the checkout: .venv/bin/python -m benchmarks.load_time
"""

import statistics
import tempfile
import time
from pathlib import Path

import onnxruntime as ort

from tests.harness import downloads
from tests.harness.site import Site

PAIRS = 9


def seconds_to_load(path: Path, level: ort.GraphOptimizationLevel) -> float:
    options = ort.SessionOptions()
    options.graph_optimization_level = level
    began = time.perf_counter()
    session = ort.InferenceSession(path, options)
    seconds = time.perf_counter() - began
    del session
    return seconds


def load_times(site: Site) -> None:
    site.configure('[targets.default]\nbackend = "onnxruntime"')
    source = site.drop("minilm.onnx", downloads.minilm())
    site.drop("minilm.toml", downloads.MINILM_SIDECAR)
    site.once()
    levels = ort.GraphOptimizationLevel
    cases = ((source, levels.ORT_ENABLE_ALL), (site.engine("minilm"), levels.ORT_DISABLE_ALL))
    pairs = [[seconds_to_load(*case) for case in cases] for _ in range(PAIRS)]
    original, saved = (statistics.median(times) for times in zip(*pairs, strict=True))
    ratio = statistics.median(before / after for before, after in pairs)
    print(f"minilm loads in {saved * 1e3:.0f} ms, against {original * 1e3:.0f} ms: {ratio:.1f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        load_times(Site(Path(folder, "site")))
