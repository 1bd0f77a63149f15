"""Tells when only some of a model's files have been replaced, so that the rest may be on the way.

Old weights often fit a new graph, and no parser can tell that they do not belong to it.
"""

import contextlib
import glob
import math
import time
from collections.abc import Container, Iterator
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
    """Some of a model's files are new, and others are still those of its last accepted version."""

    graph: SourceFile
    last: Pair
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


def pair_of(model: SourceModel, half: HalfUpdate | None, last: Pair | None) -> Pair:
    """What to remember of a version. `half` is given if the wait for the rest of it ran out."""
    files: dict[str, tuple[str, int | None]] = {
        place: (file.sha256, file.stamp.mtime_ns) for place, file in _files(model).items()
    }
    if half:
        return Pair(files, half.last.whole, frozenset(half.old), time.time())
    digests = _digests(model)
    if last and not model.is_vouched_for and digests == {p: f[0] for p, f in last.files.items()}:
        overdue = frozenset(place for place in last.overdue if files[place] == last.files[place])
        if overdue:
            return Pair(files, last.whole, overdue, last.wait_ended)
    return Pair(files, digests)


def half_update(config: Config, reading: ReadResult, last: Pair | None) -> HalfUpdate | None:
    """`last` is the model's last accepted version, if that is remembered."""
    model = reading.outcome
    if not isinstance(model, SourceModel) or not model.external or model.is_vouched_for:
        return None
    last = last or _published_pair(config, reading.found.name)
    if _digests(model) == last.whole:
        return None
    new, old = {}, {}
    for place, file in _files(model).items():
        sha256, mtime_ns = last.files.get(place, (None, None))
        if sha256 != file.sha256:
            new[place] = file
        elif mtime_ns in (None, file.stamp.mtime_ns):  # Else it was delivered again, as it was.
            old[place] = file
    if not (new and old):
        return None
    copied = {
        place: min(_ages_of_copies(Path(file.path), reading.seen), default=math.inf)
        for place, file in old.items()
    }
    if _is_late_half(new, last, _most_lateness(config, reading.found.source)):
        # The files that came early are not waited for, unless they are being replaced again.
        since_wait = time.time() - last.wait_ended
        old = {p: file for p, file in old.items() if p in last.overdue or copied[p] < since_wait}
    return HalfUpdate(model.graph, last, new, old, min(copied[p] for p in old)) if old else None


def _most_lateness(config: Config, source: str | None) -> float:
    """A source's files arrive only at its next poll."""
    interval = next((each.interval for each in config.sources if each.name == source), 0.0)
    return max(config.watch.weights_wait, config.watch.graph_wait) + interval


def _is_late_half(new: dict[str, SourceFile], last: Pair, most_lateness: float) -> bool:
    """Whether `new` completes the update whose wait ran out, rather than begins another."""
    if not new.keys() <= last.overdue:
        return False
    first = min((file.stamp for file in new.values()), key=lambda stamp: stamp.ctime_ns)
    # A copy that keeps files' times shows a later export, however soon it arrives. The limit
    # is doubled for a copy that does not, whose times are also a wait apart.
    early = (mtime for place, (_, mtime) in last.files.items() if place not in last.overdue)
    apart = min((abs(first.mtime_ns - mtime) / 1e9 for mtime in early if mtime), default=0.0)
    return first.ctime_ns / 1e9 - last.wait_ended <= most_lateness and apart <= 2 * most_lateness


def _digests(model: SourceModel) -> dict[str, str]:
    return {place: file.sha256 for place, file in _files(model).items()}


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
    return Pair({place: (sha256, None) for place, sha256 in digests.items()}, digests)


def _ages_of_copies(path: Path, own_files: Container[str]) -> Iterator[float]:
    """rsync writes `.NAME.RANDOM` and then renames it. Other tools add `.part` or the like."""
    for prefix in (".", ""):
        for copy in path.parent.glob(f"{prefix}{glob.escape(path.name)}.*"):
            # `m.onnx.data` and `m.onnx.sha256` are not copies of `m.onnx`.
            if str(copy) not in own_files and (stamp := disk.stamp(copy)):
                yield abs(stamp.age(time.time()))
