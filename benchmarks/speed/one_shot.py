"""A checked engine through trtd, beside an unchecked one from the one-shot tools."""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

from benchmarks.speed import gauges
from benchmarks.speed.building import Copies, polygraphy
from benchmarks.speed.figures import SECONDS, Figure, Trial, interleaved, rest
from benchmarks.speed.floor import warm_builds
from tests.harness.models import scale_model
from tests.harness.site import Site
from tests.precision import graphs
from trtd.launcher.processes import KEPT_HEAP

CONVERTERS = [sys.executable, Path(__file__).with_name("converters.py")]
ZOO = Path(__file__).parents[2] / ".cache/zoo/models"
FP16 = '[build]\nprecision = "fp16"'
POLYGRAPHY = "`polygraphy convert`"
FLOOR = "TensorRT alone, warm"
LENGTHS = (32, 128, 512)
TINY = 50


def alone(site: Site, *commands: list) -> float:
    rest()
    return sum(gauges.seconds_of(command, site) for command in commands)


def dropping(site: Site, name: str, copies: Copies, sidecar: str, profiles=("default",)) -> Trial:
    if sidecar:
        site.drop(f"{name}.toml", sidecar)
    slots = [f"{name}@{each}" for each in profiles]

    def drop(_: int) -> float:
        staged = copies.fresh()
        rest()
        return gauges.rename_in(site, {name: staged}, slots)

    return drop


def _ranges(site: Site, slot: str) -> dict:
    return site.manifest(slot)["recipe"]["shapes"]


def _told_the_shapes(site: Site, slot: str, model: Path) -> list:
    return polygraphy(model, _ranges(site, slot))


def _new_weights(site: Site, rounds: int, what: str, source: Path | None) -> Iterator[Figure]:
    copies = Copies(site.root, source)
    (drop := dropping(site.start(), "model", copies, ""))(0)
    command = polygraphy(*(build := (copies.fresh(), _ranges(site, "model"))))
    tuned = ["env", f"GLIBC_TUNABLES={KEPT_HEAP}", *command]
    with warm_builds([build]) as warm:
        ours, theirs, of_tuned, least = interleaved(
            rounds, drop, lambda _: alone(site, command), lambda _: alone(site, tuned), warm
        )
    assert site.builds_started == rounds + 1
    yield Figure(f"New weights for {what}", SECONDS, ours, 0.5, POLYGRAPHY, theirs)
    yield Figure("Polygraphy with trtd's allocator", SECONDS, of_tuned, None, "Without", theirs)
    yield Figure(FLOOR, SECONDS, least, None, POLYGRAPHY, theirs)


def resnet(site: Site, rounds: int) -> Iterator[Figure]:
    return _new_weights(site, rounds, "ResNet-18", graphs.trained_convnet(site.root / "net.onnx"))


def yolo(site: Site, rounds: int) -> Iterator[Figure]:
    return _new_weights(site, rounds, "YOLO11n", ZOO / "yolo_static/yolo11n.onnx")


def minilm(site: Site, rounds: int) -> Iterator[Figure]:
    return _new_weights(site, rounds, "MiniLM", None)


def halves(site: Site, rounds: int) -> Iterator[Figure]:
    copies, half = Copies(site.root), site.root / "half.onnx"
    (drop := dropping(site.start(), "model", copies, FP16))(0)
    commands = [*CONVERTERS, "fp16", copies.fresh(), half], _told_the_shapes(site, "model", half)
    ours, theirs = interleaved(rounds, drop, lambda _: alone(site, *commands))
    what, baseline = "The same in fp16, with the gate", "ONNX Runtime's converter, then Polygraphy"
    yield Figure(what, SECONDS, ours, 0.8, baseline, theirs)


def cold(site: Site, rounds: int) -> Iterator[Figure]:
    copies = Copies(site.root)
    dropping(site.start(), "first", copies, "")(0)
    command = _told_the_shapes(site, "first", copies.fresh())

    def drop(number: int) -> float:
        site.restart().wait()  # Quicker than waiting for its workers to end.
        return dropping(site, f"model{number}", copies, "")(number)

    ours, theirs = interleaved(rounds, drop, lambda _: alone(site, command))
    yield Figure("A new MiniLM on an idle daemon", SECONDS, ours, 1.0, POLYGRAPHY, theirs)


def profiles(site: Site, rounds: int) -> Iterator[Figure]:
    copies, names = Copies(site.root), [f"p{length}" for length in LENGTHS]
    sidecar = "".join(
        f"[profiles.p{n}]\nbatch = [1, 8, 32]\ndims.sequence_length = [1, {min(n, 128)}, {n}]\n"
        for n in LENGTHS
    )
    (drop := dropping(site.start(), "model", copies, sidecar, names))(0)
    builds = [(copies.fresh(), _ranges(site, f"model@{name}")) for name in names]
    commands = [polygraphy(*each) for each in builds]
    with warm_builds(builds, at_once=len(builds)) as warm:
        ours, theirs, least = interleaved(rounds, drop, lambda _: alone(site, *commands), warm)
    yield Figure("Three MiniLM profiles", SECONDS, ours, 0.4, "Polygraphy three times", theirs)
    yield Figure(FLOOR, SECONDS, least, None, "Polygraphy three times", theirs)


def tiny(site: Site, rounds: int) -> Iterator[Figure]:
    """Each round's models have new names, so each has its shapes chosen."""

    def staged(number: int) -> dict[str, Path]:
        paths = {f"tiny{number}-{n}": site.root / f"tiny{number}-{n}.onnx" for n in range(TINY)}
        for n, path in enumerate(paths.values()):
            onnx.save(scale_model(2 + n + TINY * number), path)
        rest()
        return paths

    gauges.rename_in(site.start(), first := staged(rounds))
    commands = [_told_the_shapes(site, name, path) for name, path in staged(rounds).items()]
    ours, theirs = interleaved(
        rounds, lambda n: gauges.rename_in(site, staged(n)), lambda _: alone(site, *commands)
    )
    assert site.builds_started == (rounds + 1) * len(first)
    yield Figure("Fifty tiny models at once", SECONDS, ours, 0.1, "Polygraphy in turn", theirs)


def quantised(site: Site, rounds: int) -> Iterator[Figure]:
    copies = Copies(site.root, graphs.trained_convnet(site.root / "net.onnx"))
    np.savez(samples := site.models / "images.npz", **graphs.image_samples(32))
    sidecar = '[build]\nprecision = "int8"\ncalibration.data = "images.npz"'
    (drop := dropping(site.start(), "model", copies, sidecar))(0)
    converting = [*CONVERTERS, "int8", copies.fresh(), small := site.root / "small.onnx", samples]
    commands = converting, _told_the_shapes(site, "model", small)
    ours, theirs = interleaved(rounds, drop, lambda _: alone(site, *commands))
    what = "New weights for ResNet-18 in int8, with the gate"
    yield Figure(what, SECONDS, ours, 1.0, "ONNX Runtime's quantiser, then Polygraphy", theirs)


def detr(site: Site, rounds: int) -> Iterator[Figure]:
    copies = Copies(site.root, ZOO / "detr/model.onnx")
    site.drop("preprocessor_config.json", ZOO / "detr/preprocessor_config.json")
    site.start()
    half, full = interleaved(
        rounds,
        dropping(site, "half", copies, FP16),
        dropping(site, "full", copies, ""),
    )
    yield Figure("DETR, fp16, with the gate", SECONDS, half, 2.0, "Its own fp32 build", full)
