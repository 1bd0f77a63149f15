"""Private copies of the models and samples that slots serve, or could be rolled back to.

.store/sources/DIGEST.model/copy     as `snapshots` lays it out. Samples are DIGEST.samples.
                            whole    made once the copy is durable

A build's own copy is moved here, and its workspace keeps a symbolic link. A hard link will not
do: ONNX refuses weights that have two names. Whatever reads a kept copy checks its digests.
"""

import contextlib
import functools
import json
import os
import shutil
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from trtd.base import audience, disk, sample_index
from trtd.base.errors import ModelError
from trtd.base.scratch import claimed_folder, fresh_name
from trtd.models import snapshots
from trtd.models.access import AllowedPaths
from trtd.models.info import REVISION, ModelInfo, read_info
from trtd.models.results import SampleSet, SourceFile, SourceModel, digest_of
from trtd.recipes.recipe import Recipe
from trtd.store.layout import Layout

_COPY, _WHOLE = "copy", "whole"
_SUFFIXES = (".model", ".samples")


def model_name(digest: str) -> str:
    return f"{digest}.model"


def samples_name(sha256: str) -> str:
    return f"{sha256}.samples"


class Sources:
    def __init__(self, layout: Layout) -> None:
        self.folder = layout.store / "sources"
        self._scratch = layout.scratch
        self._users = Counter[str]()
        self._sizes: dict[str, int] = {}
        self._lock = threading.Lock()

    def has(self, name: str) -> bool:
        return os.path.exists(f"{self.folder}/{name}/{_WHOLE}")

    def model_of(self, recipe: Recipe, info: ModelInfo | None = None) -> SourceModel | None:
        """Without its samples. It parses the graph, unless it is given what that would find."""
        name = model_name(digest_of(recipe.model, recipe.external))
        copy = self.folder / name / _COPY
        if not self.has(name):
            return None
        try:
            graph = _file(copy / snapshots.graph_name(recipe.model), recipe.model)
            external = {at: _file(copy / at, sha256) for at, sha256 in recipe.external.items()}
            if not info or info.revision != REVISION:
                info = _info(graph.path, frozenset(info.node_patterns if info else ()))
        except (OSError, ModelError):
            return None
        return SourceModel(graph, info, external, {}, AllowedPaths((self.folder,)))

    def samples(self, sha256: str) -> SourceFile | None:
        copy = self.folder / (name := samples_name(sha256)) / _COPY
        if not self.has(name):
            return None
        try:
            if not copy.is_dir():
                return _file(copy, sha256)
            index = _file(copy / sample_index.INDEX, sha256)
            names = json.loads((copy / sample_index.NAMES).read_bytes())
            members = {called: _file(copy / digest, digest) for digest, called in names.items()}
            content = Path(index.path).read_bytes()
        except (OSError, ValueError):
            return None
        return SampleSet(index.path, index.stamp, sha256, index=content, members=members)

    @contextlib.contextmanager
    def using(self, name: str) -> Iterator[None]:
        """It is not evicted meanwhile. Unless it has been kept by the end, it is removed."""
        with self._lock:
            self._users[name] += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= Counter([name])
            if not self.has(name):
                self.remove(name)

    def take_in(self, name: str, made: Path) -> bool:
        """Move a workspace's copy here, if that costs nothing, and leave a link in its place."""
        try:
            disk.make_folder(self.folder, 0o700)
            (home := self.folder / name).mkdir(0o700)
        except OSError:  # It is here already, or the disk is full.
            return False
        try:
            (link := fresh_name(made.parent)).symlink_to(home / _COPY)
            made.rename(home / _COPY)
        except OSError:  # They are on different mounts.
            shutil.rmtree(home, ignore_errors=True)
            return False
        link.rename(made)
        return True

    def is_taken_in(self, name: str) -> bool:
        return os.path.exists(self.folder / name / _COPY)

    def flush(self, name: str) -> None:
        for path in _tree(self.folder / name / _COPY):
            disk.stop_if_abandoned()
            if path.is_dir():
                disk.sync_folder(path)
            else:
                with path.open("rb") as file:
                    os.fsync(file.fileno())

    def keep(self, name: str, copy_to: Callable[[Path], None]) -> None:
        """`copy_to` is called only if no workspace has brought its copy here."""
        with self.using(name):
            if self.has(name):
                return
            home = self.folder / name
            if not self.is_taken_in(name):
                with claimed_folder(self._scratch) as scratch:
                    copy_to(scratch / _COPY)
                    disk.make_folder(self.folder, 0o700)
                    home.mkdir(0o700, exist_ok=True)
                    if not self.is_taken_in(name):
                        (scratch / _COPY).rename(home / _COPY)
            self.flush(name)
            disk.sync_folder(home)
            (home / _WHOLE).touch(0o600)
            for folder in (home, self.folder):
                disk.sync_folder(folder)

    def disown_damaged(self, recipe: Recipe, samples: Mapping[str, str]) -> bool:
        """Whether any of these was damaged. It is removed once no workspace uses it."""
        model = self.model_of(recipe)
        kept = {model_name(digest_of(recipe.model, recipe.external)): model.files if model else ()}
        for sha256 in samples.values():
            found = self.samples(sha256)
            members = found.members.values() if isinstance(found, SampleSet) else ()
            kept[samples_name(sha256)] = (found, *members) if found else ()
        damaged = [name for name, files in kept.items() if self.has(name) and not _match(files)]
        for name in damaged:
            with self.using(name):
                (self.folder / name / _WHOLE).unlink()
        return bool(damaged)

    def touch(self, names: Iterable[str]) -> None:
        """A folder's time is when it was last in use, as an entry's is."""
        for name in names:
            with contextlib.suppress(OSError):
                os.utime(self.folder / name)

    def names(self) -> list[str]:
        try:
            return [name for name in os.listdir(self.folder) if name.endswith(_SUFFIXES)]
        except FileNotFoundError:
            return []

    def size(self, name: str) -> int:
        if name not in self._sizes:
            paths = _tree(self.folder / name / _COPY)
            self._sizes[name] = sum(path.stat().st_size for path in paths if not path.is_dir())
        return self._sizes[name]

    def take_out(self, name: str) -> Path | None:
        """Move it to where the next sweep removes it, unless a workspace is using it."""
        with self._lock, contextlib.suppress(OSError):
            if not self._users[name]:
                self._sizes.pop(name, None)
                return (self.folder / name).rename(fresh_name(self._scratch))
        return None

    def remove(self, name: str) -> None:
        if trash := self.take_out(name):
            shutil.rmtree(trash, ignore_errors=True)

    def sweep(self) -> None:
        """Remove what a crash left. Only for whoever holds the store's lock."""
        with contextlib.suppress(FileNotFoundError):  # It may have been restored, or remounted.
            audience.give(self.folder, audience.PRIVATE)
        for name in self.names():
            if not self.has(name):
                self.remove(name)


@functools.lru_cache(maxsize=64)
def _info(graph: str, patterns: frozenset[str]) -> ModelInfo:
    """Safe to cache: a kept file is named by its digest."""
    with open(graph, "rb") as file:
        return read_info(file, patterns)


def _file(path: Path, sha256: str) -> SourceFile:
    return SourceFile(str(path), disk.Stamp.of(path.stat()), sha256)


def _match(files: Sequence[SourceFile]) -> bool:
    return bool(files) and all(disk.digest_of(Path(each.path)) == each.sha256 for each in files)


def _tree(top: Path) -> list[Path]:
    return [*top.rglob("*"), top]
