"""What one look at a model found, and how to tell whether that still holds."""

from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from trtd import disk
from trtd.config.layering import Layers
from trtd.errors import ModelError
from trtd.models.finding import Found
from trtd.models.limits import Limits
from trtd.models.opening import Bounds, has_writer
from trtd.models.outline import Outline


class SourceFile(Struct, frozen=True):
    path: str
    stamp: disk.Stamp
    sha256: str
    outline: Outline | None = None


@dataclass(frozen=True)
class Model:
    graph: SourceFile
    outline: Outline
    external: dict[str, SourceFile]  # By location in the graph.
    data: dict[Path, SourceFile]  # For calibration and the accuracy gate.
    limits: Limits
    bounds: Bounds

    @property
    def size(self) -> int:
        return sum(file.stamp.size for file in (self.graph, *self.external.values()))


@dataclass(frozen=True)
class InFlux:
    """A file is being written. Worth another look soon."""

    reason: str


@dataclass(frozen=True)
class Incomplete:
    """A file has yet to arrive, or could not be read just now."""

    reason: str


@dataclass(frozen=True)
class Invalid:
    message: str


@dataclass(frozen=True)
class Reading:
    found: Found
    outcome: Model | InFlux | Incomplete | Invalid
    layers: Layers | None  # None while the sidecar cannot be read.
    seen: dict[str, disk.Stamp | None]  # Every path that the outcome depends on.
    files: tuple[SourceFile, ...]
    trusted: tuple[SourceFile, ...]  # Those too old to change again under the same stamp.
    is_missing: bool

    @property
    def digests(self) -> dict[str, str]:
        return {file.path: file.sha256 for file in self.files}

    def is_outdated(self) -> bool:
        return any(disk.stamp(path) != stamp for path, stamp in self.seen.items())

    def is_quiet(self) -> bool:
        """The last check before publishing: nothing has changed, and nothing is being written."""
        if not isinstance(self.outcome, Model):
            return False
        try:
            for source in self.files:
                with self.outcome.bounds.open(Path(source.path)) as file:
                    if has_writer(file):
                        return False
        except (OSError, ModelError):
            return False
        return not self.is_outdated()
