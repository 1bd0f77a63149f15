"""What one look at a model found, and how to tell whether that still holds."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, field

from trtd.base import audience, disk
from trtd.base.audience import Audience
from trtd.base.errors import ModelError
from trtd.config.layers import Layers
from trtd.models.access import AllowedPaths, has_writer
from trtd.models.discovery import ModelFile
from trtd.models.hints import Hints
from trtd.models.info import ModelInfo


def digest_of(graph: str, external: Mapping[str, str]) -> str:
    """Names a model's graph and weights together."""
    digests = " ".join((graph, *(external[location] for location in sorted(external))))
    return hashlib.sha256(digests.encode()).hexdigest() if external else graph


class Pair(Struct, frozen=True):
    """The version of a graph and its external data that was last accepted."""

    files: dict[str, tuple[str, int | None]]  # Each one's digest, and its `mtime_ns` if known.
    whole: dict[str, str]  # The digests of the last version for which no wait ran out.
    overdue: frozenset[str] = frozenset()  # The files that were waited for and did not come.
    wait_ended: float = 0.0


class SourceFile(Struct, frozen=True):
    path: str
    stamp: disk.Stamp
    sha256: str
    info: ModelInfo | None = field(default=None, name="outline")  # As the history stores it.


class SampleSet(SourceFile, frozen=True, kw_only=True):
    """Texts, or a folder of samples. Its size and digest are those of its index."""

    index: bytes
    members: dict[str, SourceFile]  # By what errors call each.
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class SourceModel:
    graph: SourceFile
    info: ModelInfo
    external: dict[str, SourceFile]  # By location in the graph.
    data: dict[Path, SourceFile]  # For calibration and the accuracy gate.
    allowed: AllowedPaths
    hints: Hints = Hints()  # noqa: RUF009  (frozen)
    encoder: SourceFile | None = None  # The one beside a decoder.
    is_vouched_for: bool = False  # One checksum file lists the graph and all its external data.

    def notes_on(self, data_files: Iterable[Path]) -> list[str]:
        sets = (self.data[path] for path in data_files)
        return sorted({note for each in sets if isinstance(each, SampleSet) for note in each.notes})

    @property
    def files(self) -> tuple[SourceFile, ...]:
        return self.graph, *self.external.values()

    @property
    def digest(self) -> str:
        return digest_of(self.graph.sha256, {at: file.sha256 for at, file in self.external.items()})

    def audience_in(self, place: Path) -> Audience:
        """Who may read what is made from it and put in this folder, as its files are now."""
        return audience.for_copy((file.path for file in self.files), place)

    @property
    def size(self) -> int:
        return sum(file.stamp.size for file in self.files)


@dataclass(frozen=True)
class BeingWritten:
    """A file is being written, or may be on its way. Worth another look soon."""

    reason: str


@dataclass(frozen=True)
class Incomplete:
    """A file has yet to arrive, or could not be read just now."""

    reason: str


@dataclass(frozen=True)
class Invalid:
    message: str


class Access(NamedTuple):
    """What decides who may read a model. A folder's mode can change with no file's stamp."""

    graph: str
    of_files: Audience
    folders: frozenset[str]

    def audience(self, of_folder: Callable[[str], Audience] = audience.of_folder) -> Audience:
        return audience.narrowest((self.of_files, *map(of_folder, self.folders)))


@dataclass(frozen=True)
class ReadResult:
    found: ModelFile
    outcome: SourceModel | BeingWritten | Incomplete | Invalid
    layers: Layers | None  # None while the sidecar cannot be read.
    seen: dict[str, disk.Stamp | None]  # Every path that the outcome depends on.
    files: tuple[SourceFile, ...]
    trusted: tuple[SourceFile, ...]  # Those too old to change again under the same stamp.
    is_missing: bool
    access: Access | None = None  # None if its files were missing, or changed meanwhile.
    audience: Audience | None = None  # Of its engines in the store.

    def is_version(self, graph: str, external: dict[str, str]) -> bool:
        """Whether the model has exactly these digests."""
        if not isinstance(model := self.outcome, SourceModel):
            return False
        own = {location: file.sha256 for location, file in model.external.items()}
        return (model.graph.sha256, own) == (graph, external)

    @property
    def digests(self) -> dict[str, str]:
        return {file.path: file.sha256 for file in self.files}

    def is_outdated(self) -> bool:
        return any(disk.stamp(path) != stamp for path, stamp in self.seen.items())

    def is_quiet(self) -> bool:
        """The last check before publishing: nothing has changed, and nothing is being written."""
        if not isinstance(self.outcome, SourceModel):
            return False
        try:
            for source in self.files:
                with self.outcome.allowed.open(Path(source.path)) as file:
                    if has_writer(file):
                        return False
        except (OSError, ModelError):
            return False
        return not self.is_outdated()
