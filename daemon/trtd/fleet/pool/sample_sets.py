"""A recipe names a set of samples by the digest of its index, which names the other files."""

from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

import msgspec

from trtd.base import sample_index
from trtd.base.concurrency import in_thread
from trtd.fleet.errors import Unusable
from trtd.models.results import SampleSet, SourceFile
from trtd.models.samples import libraries_for
from trtd.store.manifest import StoredFile

Fetch = Callable[[list[StoredFile]], Awaitable[dict[str, SourceFile]]]

_LARGEST_INDEX = 16 << 20


async def with_members(source: SourceFile, fetch: Fetch) -> SourceFile:
    """On a builder: the whole set if `source` is an index, and otherwise `source`."""
    content = await in_thread(_start_of, Path(source.path))
    if not content.startswith(sample_index.START):
        return source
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
