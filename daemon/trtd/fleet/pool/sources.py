"""Sends a model's files and samples to the remote, where builders fetch them."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path

from trtd.base.concurrency import in_thread
from trtd.builds.spec import BuildSpec
from trtd.fleet.pool.samples import SentCopy
from trtd.fleet.remote import RemoteClient
from trtd.launcher.errors import Superseded, TryLater
from trtd.launcher.folders import job_folder
from trtd.models import snapshots
from trtd.models.results import SampleSet, SourceFile
from trtd.store.manifest import StoredFile


def sizes_of(spec: BuildSpec, samples: Sequence[SourceFile]) -> dict[str, int]:
    return {source.sha256: source.stamp.size for source in (*_model_files(spec), *samples)}


async def send_model(link: RemoteClient, spec: BuildSpec, jobs_dir: Path) -> None:
    async with link.cache() as cache, _copier(spec, jobs_dir) as copy_of:
        for source in _model_files(spec):
            if not await cache.has_source(file := _stored(source)):
                await cache.upload_source(file, await copy_of(source))


async def send_samples(
    link: RemoteClient, spec: BuildSpec, samples: Sequence[SourceFile], jobs_dir: Path, to: SentCopy
) -> None:
    sets = (each for each in samples if isinstance(each, SampleSet))
    members = [member for each in sets for member in each.members.values()]
    async with link.cache() as cache, _copier(spec, jobs_dir) as copy_of:
        for source in {each.sha256: each for each in (*members, *samples)}.values():
            await cache.upload_sample(to.folder, _stored(source), await copy_of(source))
    to.is_whole = True


def _model_files(spec: BuildSpec) -> list[SourceFile]:
    return [spec.model.graph, *spec.model.external.values()]


def _stored(source: SourceFile) -> StoredFile:
    return StoredFile(source.stamp.size, source.sha256)


@contextlib.asynccontextmanager
async def _copier(
    spec: BuildSpec, jobs_dir: Path
) -> AsyncIterator[Callable[[SourceFile], Awaitable[Path]]]:
    """Each file goes from a private copy, so that what is sent is what its name says."""

    async def copy_of(source: SourceFile) -> Path:
        await in_thread(snapshots.copy_file, source, spec.model.allowed, folder / "source")
        return folder / "source"

    try:
        async with job_folder(jobs_dir) as folder:
            yield copy_of
    except snapshots.SourceChanged as changed:
        raise Superseded(f"{changed} changed") from None
    except OSError as error:
        raise TryLater(f"cannot copy the model: {error.strerror}") from None
