"""Whether a builder that has done hundreds of jobs still gives what a new one does."""

import random
import shutil
import sys
from collections.abc import Iterator

import onnx

from benchmarks.speed import gauges
from benchmarks.speed.building import Copies
from benchmarks.speed.figures import COUNT, MEGABYTES, Figure
from benchmarks.speed.large import layers
from benchmarks.speed.one_shot import FP16, ZOO
from tests.harness import downloads, models
from tests.harness.site import Site
from tests.precision import graphs

JOBS, REAL_EVERY = 300, 50
ATTEMPTS = 20  # New builders, too, give several plans for ResNet-18.


def mixed_jobs(site: Site, rounds: int) -> Iterator[Figure]:
    """A second site has a `python` of its own, so it gets a new builder for each job."""
    (python := site.root / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    site.configure("[workers]\njobs = 1")
    fresh = Site(site.root / "fresh")
    fresh.configure(f'[targets.default]\npython = "{python}"')
    site.start()
    real = [
        Copies(site.root, path)
        for path in (
            downloads.minilm(),
            ZOO / "yolo_static/yolo11n.onnx",
            graphs.trained_convnet(site.root / "net.onnx"),
        )
    ]
    choose, builders, sizes, compared = random.Random(0), set(), [], []
    for number in range(JOBS):
        name, staged = f"m{number}", site.root / "small.onnx"
        if (place := number % REAL_EVERY) < len(real):
            staged = real[place].fresh()
        elif number % 2:
            onnx.save(models.scale_model(number, ("batch", choose.randrange(1, 999))), staged)
        else:
            layers(staged, choose.randrange(1, 6), choose.randrange(8, 400))
        sidecar = FP16 * (number % 3 == 0 and place >= len(real))
        if number >= JOBS - REAL_EVERY:
            compared.append(name)
            fresh.drop(f"{name}.onnx", staged)
            fresh.drop(f"{name}.toml", sidecar)
        site.drop(f"{name}.toml", sidecar)
        gauges.rename_in(site, {name: staged})
        builders.update(workers := site.workers())
        if place == REAL_EVERY - 1:
            sizes.append(sum(map(gauges.memory, workers)))
    differing = compared
    for _ in range(ATTEMPTS):
        fresh.once()
        differing = [
            n for n in differing if site.engine(n).read_bytes() != fresh.engine(n).read_bytes()
        ]
        if not differing:
            break
        for path in fresh.models.glob("*.onnx"):
            if path.stem not in differing:
                path.unlink()
        shutil.rmtree(fresh.engines)
    yield Figure(f"Workers that {JOBS} mixed jobs used", COUNT, [len(builders)])
    yield Figure(
        "Of the last 50 plans, those that no new builder makes", COUNT, [len(differing)], 0
    )
    yield Figure(
        "The workers' memory at the end", MEGABYTES, sizes[-1:], 1.1, "After 100 jobs", sizes[1:2]
    )
