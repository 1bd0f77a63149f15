"""Sites with thousands of different models, each with a real engine of its own.

A process for each build would take an hour, so the engines are built here, many to a process, and
stored as a build's are. The daemon publishes them. The sites are kept under `.cache`.
"""

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import msgspec
from msgspec import structs

from tests.harness.models import scale_model
from tests.harness.site import Site, sha256
from trtd.store.entries import Entries
from trtd.store.layout import Layout
from trtd.store.manifest import Manifest

CACHE = Path(__file__).parents[2] / ".cache/crowds"
BATCH = 100


@contextlib.contextmanager
def crowd(size: int) -> Iterator[Site]:
    """A site whose every model is published, with no daemon running."""
    site, made = Site(CACHE / str(size)), CACHE / f"{size}.made"
    if not made.exists() or _needs_builds(site):
        made.unlink(missing_ok=True)
        shutil.rmtree(site.root)
        _fill(site := Site(site.root), size)
        made.touch()
    site.trtd("run", "--once")
    (site.root / "daemon.log").unlink(missing_ok=True)
    with contextlib.closing(site):
        yield site


def _needs_builds(site: Site) -> bool:
    plan = site.trtd("run", "--once", "--dry-run", expect=None)
    return plan.returncode != 0 or any(n.startswith("build") for n in plan.stdout.splitlines())


def _fill(site: Site, size: int) -> None:
    print(f"Building {size} engines in {site.root}, once.", file=sys.stderr)
    site.drop("model-0.onnx", scale_model(2))
    site.once()
    template = msgspec.convert(site.manifest("model-0"), Manifest)
    batches = [range(first, min(first + BATCH, size)) for first in range(1, size, BATCH)]
    build = partial(_build, site.models, Layout(site.engines, site.state), template)
    with ProcessPoolExecutor(max_tasks_per_child=1) as pool:
        list(pool.map(build, batches))
    assert site.once() == 0, "the daemon did not take these engines for its own"


def _build(models: Path, layout: Layout, template: Manifest, numbers: range) -> None:
    import tensorrt_rtx as trt

    logger, entries = trt.Logger(trt.Logger.ERROR), Entries(layout)
    builder, shapes = trt.Builder(logger), template.recipe.shapes["x"]
    for number in numbers:
        model = scale_model(2 + number).SerializeToString()
        (models / f"model-{number}.onnx").write_bytes(model)
        network, config = builder.create_network(0), builder.create_builder_config()
        parser, profile = trt.OnnxParser(network, logger), builder.create_optimization_profile()
        assert parser.parse(model)
        profile.set_shape("x", shapes.min, shapes.opt, shapes.max)
        config.add_optimization_profile(profile)
        recipe = structs.replace(template.recipe, model=sha256(model))
        with tempfile.TemporaryDirectory() as out:
            Path(out, template.main).write_bytes(builder.build_serialized_network(network, config))
            entries.commit(Path(out), structs.replace(template, key=recipe.key, recipe=recipe))
