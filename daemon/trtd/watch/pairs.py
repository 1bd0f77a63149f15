"""Tells when only some of a model's files have been replaced, so that the rest may be on the way.

Old weights often fit a new graph, and no parser can tell that they do not belong to it.
"""

import contextlib
import glob
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from trtd.base import disk
from trtd.base.errors import quoted
from trtd.base.text import printable, timestamp
from trtd.config.schema import Config
from trtd.models import checksums
from trtd.models.results import Pair, ReadResult, SourceFile, SourceModel
from trtd.store import manifest

_GRAPH = ""  # In a pair. External data goes by its location.


@dataclass(frozen=True)
class HalfUpdate:
    """Some of a model's files are new, and others are still those of its last whole version."""

    graph: SourceFile
    new: dict[str, SourceFile]
    old: dict[str, SourceFile]
    copying_age: float  # Of the latest write to a temporary copy of an old file. Else infinite.

    @property
    def digests(self) -> dict[str, str]:
        return {place: file.sha256 for place, file in self.new.items()}

    @property
    def age(self) -> float:
        return max(0.0, min(file.stamp.age(time.time()) for file in self.new.values()))

    def wait(self, config: Config) -> float:
        """A graph is small, and often stays the same when a model is trained again."""
        lacks_weights = self.old.keys() != {_GRAPH}
        return config.watch.weights_wait if lacks_weights else config.watch.graph_wait

    def reason(self, until: float) -> str:
        graph = printable(Path(self.graph.path).name)
        old, new = (quoted((p or graph for p in side), 3) for side in (self.old, self.new))
        return (
            f"waiting until {timestamp(until)} for a new {old} to go with the new {new}. "
            f'If none is coming, list the graph and its data in "{graph}{checksums.SUFFIX}"'
        )


def pair_of(model: SourceModel) -> Pair:
    return {place: (file.sha256, file.stamp.mtime_ns) for place, file in _files(model).items()}


def half_update(config: Config, reading: ReadResult, whole: Pair | None) -> HalfUpdate | None:
    """`whole` is the model's last whole version, if that is remembered."""
    model = reading.outcome
    if not isinstance(model, SourceModel) or not model.external or model.is_vouched_for:
        return None
    whole = whole or _published_pair(config, reading.found.name)
    new, old = {}, {}
    for place, file in _files(model).items():
        sha256, mtime_ns = whole.get(place, (None, None))
        if sha256 != file.sha256:
            new[place] = file
        elif mtime_ns in (None, file.stamp.mtime_ns):  # Else it was delivered again, as it was.
            old[place] = file
    if not (new and old):
        return None
    ages = (age for file in old.values() for age in _ages_of_copies(Path(file.path)))
    return HalfUpdate(model.graph, new, old, min(ages, default=math.inf))


def _files(model: SourceModel) -> dict[str, SourceFile]:
    return {_GRAPH: model.graph, **model.external}


def _published_pair(config: Config, name: str) -> Pair:
    """What the model's latest published engine was built from."""
    found = []
    for link in config.engines_dir.glob(f"*/{glob.escape(name)}@*"):
        with contextlib.suppress(OSError, ValueError):
            content = (link / manifest.NAME).read_bytes()
            recipe = msgspec.json.decode(content, type=manifest.Manifest).recipe
            found.append((link.lstat().st_mtime_ns, {_GRAPH: recipe.model, **recipe.external}))
    _, digests = max(found, key=lambda each: each[0], default=(0, {}))
    return {place: (sha256, None) for place, sha256 in digests.items()}


def _ages_of_copies(path: Path) -> Iterator[float]:
    """rsync writes `.NAME.RANDOM` and then renames it. Other tools add `.part` or the like."""
    for prefix in (".", ""):
        for copy in path.parent.glob(f"{prefix}{glob.escape(path.name)}.*"):
            if stamp := disk.stamp(copy):
                yield abs(stamp.age(time.time()))
