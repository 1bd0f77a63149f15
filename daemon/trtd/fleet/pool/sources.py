"""A model's files and samples in the remote, where hosts send them and builders fetch them.

Samples stay there only as long as their job. Each host sends its own copy, so that it can delete
that copy while others still wait. A file in the jobs folder stands for each copy, so that a copy
is deleted after a crash too.

A request names a set of samples by the digest of its index, which names the other files.
"""

import asyncio
import contextlib
import fcntl
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from pathlib import Path

import msgspec

from trtd.base import sample_index
from trtd.base.concurrency import in_thread
from trtd.base.logs import log
from trtd.builds.spec import BuildSpec
from trtd.fleet.errors import FleetUnavailable, Unusable
from trtd.fleet.remote import RemoteClient
from trtd.launcher.errors import Superseded, TryLater
from trtd.launcher.folders import job_folder
from trtd.models import snapshots
from trtd.models.results import SampleSet, SourceFile
from trtd.models.samples import libraries_for
from trtd.store.manifest import StoredFile

_PREFIX = "sent-"
_TIMEOUT = 10.0  # How long deleting may hold up a job's end, or the daemon's stop.
Fetch = Callable[[list[StoredFile]], Awaitable[dict[str, SourceFile]]]

_LARGEST_INDEX = 16 << 20


class SentCopy:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.is_whole = False


def sizes_of(spec: BuildSpec, samples: Sequence[SourceFile]) -> dict[str, int]:
    return {source.sha256: source.stamp.size for source in (*spec.model.files, *samples)}


async def send_model(link: RemoteClient, spec: BuildSpec, jobs_dir: Path) -> None:
    async with link.cache() as cache, _copier(spec, jobs_dir) as copy_of:
        for source in spec.model.files:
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


@contextlib.asynccontextmanager
async def sent_copy(link: RemoteClient, job: str, jobs_dir: Path) -> AsyncIterator[SentCopy]:
    """A place for this host's copy of the samples of `job`, which is deleted afterwards."""
    copy = SentCopy(f"{job}/{os.urandom(8).hex()}")
    record = jobs_dir / f"{_PREFIX}{link.name}-{copy.folder.replace('/', '-')}"
    with contextlib.ExitStack() as stack:
        try:
            # Locked under another name, or `delete_abandoned` could take it for a dead host's.
            draft = record.with_name(f"draft.{os.urandom(6).hex()}")
            fcntl.flock(stack.enter_context(draft.open("xb")), fcntl.LOCK_EX)
            draft.rename(record)
        except OSError as error:
            raise TryLater(f"cannot write in {jobs_dir}: {error.strerror}") from None
        try:
            yield copy
        finally:
            # An upload that was cut short may still land, so that copy is deleted again later.
            if await _delete(link, copy.folder) and copy.is_whole:
                record.unlink(missing_ok=True)


async def delete_abandoned(link: RemoteClient, jobs_dir: Path) -> None:
    """The copies of jobs that were killed, or that ended while the remote was down."""
    start = f"{_PREFIX}{link.name}-"
    for record in _records(jobs_dir, start):
        with contextlib.suppress(OSError), record.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not await _delete(link, record.name.removeprefix(start).replace("-", "/")):
                return
            record.unlink()


def _records(jobs_dir: Path, start: str) -> list[Path]:
    return list(jobs_dir.glob(f"{start}?*-?*"))


async def _delete(link: RemoteClient, folder: str) -> bool:
    try:
        async with asyncio.timeout(_TIMEOUT), link.cache() as cache:
            await cache.delete_samples(folder)
    except (FleetUnavailable, TimeoutError):
        log.warning("samples will be deleted from the remote later", folder=f"samples/{folder}")
        return False
    return True


async def with_members(source: SourceFile, fetch: Fetch) -> SampleSet:
    """On a builder: the whole set, of which `source` is the index."""
    content = await in_thread(_start_of, Path(source.path))
    try:
        index = msgspec.json.decode(content, type=sample_index.SampleIndex)
    except msgspec.DecodeError:
        index = None
    if not index or index["revision"] != sample_index.REVISION:
        raise Unusable("its trtd reads the samples differently. Give it the hosts' version")
    for name, version in libraries_for(index["kind"]).items():
        if version != (wanted := index["libraries"].get(name)):
            raise Unusable(f"it prepares samples with {name} {version}. Install {wanted}")
    used = {*index["samples"], *([index["text"]["tokenizer"]] if index["text"] else [])}
    if not index["samples"] or used != index["files"].keys():
        raise Unusable("the index of the samples does not list their files")
    members = await fetch([StoredFile(size, sha256) for sha256, size in index["files"].items()])
    return SampleSet(source.path, source.stamp, source.sha256, index=content, members=members)


def with_names(rejection: str, samples: Iterable[SourceFile]) -> str:
    """A builder knows each sample only by its digest."""
    for source in samples:
        for name, member in source.members.items() if isinstance(source, SampleSet) else ():
            rejection = rejection.replace(member.sha256, name)
    return rejection


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_LARGEST_INDEX)
