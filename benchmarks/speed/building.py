"""What a build costs through trtd, beside the compiler on its own."""

import itertools
import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import onnx

from benchmarks.speed import gauges
from benchmarks.speed.figures import MEGABYTES, SECONDS, Figure, flush, interleaved
from tests.harness import downloads
from tests.harness.site import TRTD, Site

_LAYERS = ("Add", "Conv", "Gather", "Gemm", "MatMul", "Mul")
INPUTS = ("input_ids", "attention_mask", "token_type_ids")
SHAPES = {"min": [1, 1], "opt": [1, 128], "max": [8, 256]}  # As in MINILM_SIDECAR.
BARE = Path(downloads.__file__).with_name("bare_build.py")


class Copies:
    """A model, or else MiniLM, with each of its layers' weights changed a little each time."""

    def __init__(self, folder: Path, model: Path | None = None) -> None:
        self._folder = folder
        self._model = onnx.load(model or downloads.minilm())
        layers = (node for node in self._model.graph.node if node.op_type in _LAYERS)
        learned = {name for node in layers for name in node.input}
        floats = (each for each in self._model.graph.initializer if each.data_type == each.FLOAT)
        self._weights = [each for each in floats if each.name in learned and each.raw_data[4:]]
        self._numbers = itertools.count()

    def fresh(self) -> Path:
        number = next(self._numbers)
        for each in self._weights:
            each.raw_data = number.to_bytes(2, "little") + each.raw_data[2:]
        onnx.save(self._model, path := self._folder / f"staged-{number}.onnx")
        flush()
        return path


def bare(model: Path) -> list:
    shapes = json.dumps({name: list(SHAPES.values()) for name in INPUTS})
    return [sys.executable, BARE, model, model.with_name("bare.engine"), shapes]


def polygraphy(model: Path, ranges: dict) -> list:
    command = ["env", "POLYGRAPHY_USE_TENSORRT_RTX=1", Path(TRTD).with_name("polygraphy")]
    command += ["convert", model, "-o", model.with_name("polygraphy.engine")]
    for bound in SHAPES if ranges else ():
        command += [f"--trt-{bound}-shapes", *(f"{n}:{each[bound]}" for n, each in ranges.items())]
    return command


def earlier_content(site: Site, rounds: int) -> Iterator[Figure]:
    models, builds, returns = Copies(site.root), [], []
    site.configure(downloads.MINILM_SIDECAR, settle="0s")
    site.start()
    for _ in range(rounds):
        first = models.fresh()
        again = Path(shutil.copy(first, site.root / "again.onnx"))
        second = models.fresh()
        builds.append(gauges.rename_in(site, {"minilm": first}))
        gauges.rename_in(site, {"minilm": second})
        returns.append(gauges.rename_in(site, {"minilm": again}))
    assert site.builds_started == 2 * rounds
    what = "A return to earlier content, to published, settle 0"
    yield Figure(what, SECONDS, returns, 0.1, "Its build", builds)


def child_memory(site: Site, rounds: int) -> Iterator[Figure]:
    models = Copies(site.root)
    model = models.fresh()
    site.configure(downloads.MINILM_SIDECAR)

    def through_trtd(_: int) -> float:
        models.fresh().replace(site.models / "minilm.onnx")
        return gauges.peak_memory_of([TRTD, "run", "--once"], site)

    ours, of_script = interleaved(
        rounds, through_trtd, lambda n: gauges.peak_memory_of(bare(model), site)
    )
    yield Figure("Peak memory of a build's child", MEGABYTES, ours, 1.1, "A bare script", of_script)
