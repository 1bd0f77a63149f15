"""Each command and feature as users call it: a whole process, with no daemon to keep it warm."""

import contextlib
import shutil
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from benchmarks.speed import gauges
from benchmarks.speed.building import Copies, polygraphy
from benchmarks.speed.figures import MICROSECONDS, SECONDS, Figure, interleaved
from benchmarks.speed.one_shot import FP16, ZOO
from tests.harness import downloads
from tests.harness.models import scale_model
from tests.harness.site import TRTD, Site
from tests.precision import graphs
from tests.precision.sentences import sentences
from tests.sources.hub import Hub
from trtd.client import Client

MODELS = {"SegFormer, 15 MB": "segformer", "DistilBERT, 268 MB": "distilbert"}
EXPORTS = {
    "triton": "allow_rtx = true\nrepository",
    "onnxruntime": "directory",
    "ultralytics": "allow_rtx = true\ndirectory",
    "deepstream": "allow_rtx = true\ndirectory",
}
CALLS = 5000


def _seconds(site: Site, *arguments: object) -> float:
    return gauges.seconds_of([TRTD, *map(str, arguments)], site)


def commands(site: Site, rounds: int) -> Iterator[Figure]:
    for title, name in MODELS.items():
        folder = shutil.copytree(ZOO / name, site.models / name)
        site.once()
        yield from _commands_on(site, rounds, title, folder / "model.onnx")
        shutil.rmtree(folder)


def _commands_on(site: Site, rounds: int, title: str, model: Path) -> Iterator[Figure]:
    copies, name = Copies(site.root, model), f"{model.parent.name}/model"
    new = shutil.copytree(model.parent, site.root / model.parent.name) / model.name

    def on_a_new_file(*words: object):
        return lambda _: _seconds(site, words[0], copies.fresh().replace(new), *words[1:])

    theirs = polygraphy(copies.fresh(), site.manifest(name)["recipe"]["shapes"])
    pairs = interleaved(rounds, on_a_new_file("build"), lambda _: gauges.seconds_of(theirs, site))
    yield Figure(f"`build` of {title}", SECONDS, pairs[0], None, "Polygraphy", pairs[1])
    trials = {
        "`build` again": lambda _: _seconds(site, "build", new),
        "`inspect`": on_a_new_file("inspect"),
        "`check`": on_a_new_file("check", "--against", name),
        "`compare`": on_a_new_file("compare"),
        "`history`": lambda _: _seconds(site, "history", name),
    }
    for what, trial in trials.items():
        yield Figure(what, SECONDS, *interleaved(rounds, trial))


def _once(site: Site, rounds: int, what: str, copies: Copies, sidecar: str) -> Figure:
    def trial(_: int) -> float:
        copies.fresh().replace(site.models / "model.onnx")
        return _seconds(site, "run", "--once")

    # Each feature has another model under the one name.
    site.configure('[build]\non_interface_change = "publish"')
    site.drop("model.toml", sidecar)
    return Figure(what, SECONDS, *interleaved(rounds, trial))


def steps(site: Site, rounds: int) -> Iterator[Figure]:
    quantised = Copies(site.root, downloads.minilm("model_quantized"))
    yield _once(site, rounds, "A repair: MiniLM's `model_quantized.onnx`", quantised, "")
    yield _once(site, rounds, "The same in fp16", quantised, FP16)

    resnet = Copies(site.root, graphs.trained_convnet(site.root / "net.onnx"))
    small = '[build]\nprecision = "int8"\nweights_only = true'
    yield _once(site, rounds, "A search: ResNet-18 with int8 weights", resnet, small)
    assert site.manifest("model")["search_seconds"]

    site.drop("tokenizer.json", downloads.download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    lines = sentences(100).splitlines()
    site.drop("a.txt", "".join(f"{a} {b}\n" for a in lines for b in lines[:10]))
    sampled = f'{FP16}\nverify.data = "a.txt"'
    yield _once(site, rounds, "MiniLM in fp16, on 1,000 sentences", Copies(site.root), sampled)


def deliveries(site: Site, rounds: int) -> Iterator[Figure]:
    """With the engine stored already, so that only the delivery is timed."""
    site.drop("model.onnx", model := ZOO / "yolo_static/yolo11n.onnx")
    site.once()
    idle = interleaved(rounds, lambda _: _seconds(site, "run", "--once"))[0]

    def delivered(table: str) -> float:
        site.configure(table)
        return _seconds(site, "run", "--once")

    for kind, key in EXPORTS.items():
        tables = (f'[[exports]]\nkind = "{kind}"\n{key} = "{kind}{n}"' for n in range(rounds))
        what = f"YOLO11n to a `{kind}` export"
        yield Figure(what, SECONDS, [*map(delivered, tables)], None, "An idle `run --once`", idle)
    with contextlib.closing(Hub()) as hub:
        hub.push({"model.onnx": model.read_bytes()})
        tables = (hub.table().replace('"acme"', f'"acme{n}"') for n in range(rounds))
        what = "YOLO11n from a source on loopback"
        yield Figure(what, SECONDS, [*map(delivered, tables)], None, "An idle `run --once`", idle)


def session(site: Site, rounds: int) -> Iterator[Figure]:
    """On ONNX Runtime, since no plan runs without a GPU. The model does next to nothing."""
    site.configure('[targets.default]\nbackend = "onnxruntime"')
    onnx.save(scale_model(), site.models / "model.onnx")
    site.once()
    ours, inputs = Client(site.config).session("model"), {"x": np.ones((1, 64), np.float32)}
    bare = onnxruntime.InferenceSession(site.engine("model"))

    def median_of(call) -> float:
        times = []
        for _ in range(CALLS):
            began = time.perf_counter()
            call()
            times.append(time.perf_counter() - began)
        return statistics.median(times)

    pairs = interleaved(
        rounds,
        lambda _: median_of(lambda: ours.run(inputs)),
        lambda _: median_of(lambda: bare.run(None, inputs)),
    )
    yield Figure("One call of a session", MICROSECONDS, pairs[0], None, "ONNX Runtime", pairs[1])
