"""Takes models through the daemon's own pipeline, one after another, in one process."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx

from benchmarks.conformance.forking import forked_workers
from trtd.app import single
from trtd.base.errors import TrtdError
from trtd.builds.environment import open_environment
from trtd.builds.job_status import JobStatus
from trtd.builds.runner import Job
from trtd.builds.saved_graphs import save_graphs
from trtd.config.loader import Origin, load
from trtd.launcher.errors import JobError, Rejected
from trtd.models.discovery import ModelFile
from trtd.store.layout import Layout
from trtd.store.manifest import Manifest


@dataclass(frozen=True)
class Outcome:
    state: str  # "built", "repaired", "failed", or "waiting" if the daemon would try again.
    error: str = ""
    manifest: Manifest | None = None
    graph: Path | None = None  # What the builder was given, if it was repaired.
    cure: str | None = None


def build_each(
    folder: Path, models: Iterable[tuple[str, onnx.ModelProto]], settings: str = ""
) -> dict[str, Outcome]:
    """`settings` is more of the configuration. Sidecars may be put in `folder`/models first."""
    (folder / "models").mkdir(parents=True, exist_ok=True)
    file = folder / "trtd.toml"
    file.write_text(f'models_dir = "models"\nengines_dir = "engines"\n{settings}')
    with forked_workers():
        return asyncio.run(_build_each(load(Origin(str(file))), models))


async def _build_each(config, models):
    outcomes = {}
    async with open_environment(config, Layout.of(config)) as builds:
        await builds.prober.probe()
        for name, model in models:
            onnx.save(model, config.models_dir / f"{name}.onnx")
            try:
                outcomes[name] = await _build(config, builds, ModelFile(name, f"{name}.onnx"))
            except (Rejected, TrtdError) as error:
                outcomes[name] = Outcome("failed", str(error), cure=getattr(error, "cure", None))
            except JobError as error:
                outcomes[name] = Outcome("waiting", str(error))
    return outcomes


async def _build(config, builds, found):
    model, layers = single.read_whole(config, found)
    specs = partial(single._specs, found, model, layers, None, builds, ())
    (spec,) = (await builds.analyser.answered(specs)).values()
    job = Job(spec, JobStatus())
    entry = await builds.pipeline.build(job)
    if spec.gate and (verdict := builds.entries.verdict(entry.id, spec.gate.id)) and verdict.error:
        return Outcome("failed", verdict.error)
    if not entry.manifest.repairs:
        return Outcome("built", manifest=entry.manifest)
    graph = config.models_dir.parent / f"{found.name}.repaired.onnx"
    await save_graphs(builds.pipeline, {"default": (spec, entry)}, graph)
    return Outcome("repaired", manifest=entry.manifest, graph=graph)
