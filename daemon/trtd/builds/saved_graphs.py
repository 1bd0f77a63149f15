"""Writes the graph that the builder was given, for `trtd build --save-onnx`."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from trtd.base import disk
from trtd.base.errors import TrtdError
from trtd.builds.job_status import JobStatus
from trtd.builds.pipeline import Pipeline
from trtd.builds.runner import Job
from trtd.builds.spec import BuildSpec
from trtd.launcher.errors import JobError
from trtd.recipes.recipe import fingerprint
from trtd.store.entries import Entry


async def save_graphs(
    pipeline: Pipeline, by_profile: Mapping[str, tuple[BuildSpec, Entry]], file: Path
) -> None:
    """Profiles whose graphs differ get a file each, named as their engines are."""
    are_alike = len({_graph_id(entry) for _, entry in by_profile.values()}) == 1
    files = {
        file if are_alike else file.with_stem(f"{file.stem}@{profile}"): built
        for profile, built in by_profile.items()
    }
    for path, (spec, entry) in files.items():
        deliver = partial(_deliver, spec=spec, destination=path)
        try:
            await pipeline.save_graph(Job(spec, JobStatus()), entry, path.name, deliver)
        except JobError as error:
            raise TrtdError(f"Cannot write {path}: {error}") from None


def _graph_id(entry: Entry) -> object:
    manifest = entry.manifest
    return fingerprint(manifest.recipe.settings), bool(manifest.repairs), manifest.refused_operators


def _deliver(made: Path, spec: BuildSpec, destination: Path) -> None:
    """`made` holds the graph, and its weights if they pass 2 GB."""
    sources = [spec.model.graph, *spec.model.external.values()]
    paths = {file: destination.parent / file.name for file in made.iterdir()}
    for path in paths.values():
        if path.exists() and any(path.samefile(source.path) for source in sources):
            raise TrtdError(f"{path} would overwrite the model. Choose another --save-onnx.")
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        readers = spec.model.audience_in(destination.parent)
        for file, path in paths.items():
            with file.open("rb") as original, disk.output_file(path, readers) as sink:
                disk.copy(original, sink)
    except OSError as error:
        raise TrtdError(
            f"Cannot write {destination}: {error.strerror}. The engine is cached."
        ) from None
