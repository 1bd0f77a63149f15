"""The real exports of `make zoo`, dropped at once, beside Polygraphy taking them in turn."""

import contextlib
import json
import shutil
import subprocess
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from benchmarks.speed import gauges
from benchmarks.speed.building import polygraphy
from benchmarks.speed.figures import SECONDS, Figure, interleaved, rest
from benchmarks.speed.floor import Build, warm_builds
from benchmarks.speed.one_shot import FLOOR, ZOO, alone
from benchmarks.zoo.inputs import COMMON
from tests.harness.site import Site


def _copy_exports(folder: Path, names: Collection[str]) -> Path:
    """These models, and the files that were exported with them."""
    for name in {name.partition("/")[0] for name in names}:
        shutil.copytree(ZOO / name, folder / name)
    for path in list(folder.glob("*/*.onnx")):
        if str(path.relative_to(folder).with_suffix("")) not in names:
            path.unlink()
    return folder


def _builds(site: Site) -> dict[str, Build]:
    """At the shapes that trtd chooses, for the models that Polygraphy builds too."""
    exports = _copy_exports(site.models, COMMON)
    site.trtd("run", "--once", expect=None, timeout=gauges.PATIENCE)
    builds = {}
    for row in site.status()["engines"]:
        if (row["state"], row["profile"]) == ("ready", "default"):  # Polygraphy has no modes.
            manifest = json.loads(Path(row["path"]).with_name("manifest.json").read_bytes())
            build = exports / f"{row['model']}.onnx", manifest["recipe"]["shapes"]
            if not subprocess.run(polygraphy(*build), env=site.env, capture_output=True).returncode:
                builds[row["model"]] = build
    shutil.rmtree(site.engines)
    return builds


def _at_once(root: Path, names: list[str]) -> float:
    """In a new site, so that nothing is cached."""
    with contextlib.closing(Site(root)) as site:
        staged = _copy_exports(root / "staged", names)
        site.start()
        rest()
        began = time.perf_counter()
        for folder in list(staged.iterdir()):
            folder.replace(site.models / folder.name)
        seconds = gauges.seconds_until_published(site, dict.fromkeys(names), began)
    shutil.rmtree(root)
    return seconds


def exports(site: Site, rounds: int) -> Iterator[Figure]:
    builds = _builds(site)
    commands = [polygraphy(*each) for each in builds.values()]
    with warm_builds(list(builds.values())) as warm:
        ours, theirs, at_once, least = interleaved(
            rounds,
            lambda _: _at_once(site.root / "at-once", list(builds)),
            lambda _: alone(site, *commands),
            lambda _: gauges.seconds_on_every_core(commands, site),
            warm,
        )
    what, baseline = f"{len(commands)} real exports at once", "Polygraphy in turn, told the shapes"
    yield Figure(what, SECONDS, ours, 0.4, baseline, theirs)
    yield Figure("Polygraphy on them, on every core", SECONDS, at_once, None, "In turn", theirs)
    yield Figure(FLOOR, SECONDS, least, None, "Polygraphy in turn", theirs)
