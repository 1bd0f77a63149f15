"""Entries: immutable folders at `entries/<key>/<n>-<random>`, with verdicts beside them.

Each is stored private. What lies beside an entry has the entry's audience.
"""

import contextlib
import errno
import os
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import Struct, structs

from trtd.backends.base import HEADER_BYTES
from trtd.base import audience, disk, runtime_cache
from trtd.base.accuracy import Accuracy
from trtd.base.audience import PRIVATE, Audience
from trtd.base.scratch import claimed_folder
from trtd.models.access import has_writer
from trtd.store import manifest as manifests
from trtd.store.layout import Layout
from trtd.store.manifest import Manifest, StoredFile


@dataclass(frozen=True)
class Entry:
    id: str
    folder: Path
    manifest: Manifest

    @property
    def main(self) -> Path:
        return self.folder / self.manifest.main

    @property
    def size(self) -> int:
        return sum(file.size for file in self.manifest.files.values())


@dataclass(frozen=True)
class Damaged:
    id: str
    reason: str


class Verdict(Struct, frozen=True):
    """What one check found of one entry."""

    error: str | None = None
    notes: tuple[str, ...] = ()
    cosine: float | None = None
    cure: tuple[str, ...] = ()  # Nodes that end the error if they are kept in a higher precision.
    is_inaccurate: bool = False  # The error is of a graph whose outputs differ.
    fails_here: bool = False  # The error is of an engine that fails, or is wrong, on this host.
    without_gpu: bool = False  # Says that no GPU ran it, where an earlier release would not say.
    seconds: float | None = None  # That a search took.
    drift: float | None = None
    format: int = 1
    accuracy: Accuracy | None = None


# The verdict that marks an entry as permanently damaged.
_DAMAGE = "damage"
# Or a file that is on its way to lie beside an entry could miss a change of its audience.
_changing_audience = threading.Lock()


class Entries:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._digested: dict[str, dict[str, disk.Stamp | None]] = {}  # By entry, then file.
        self._damaged: dict[str, str] = {}  # Also in memory, in case the disk is full.
        self.too_large: dict[str, int] = {}  # By key: the size of what the disk had no room for.

    def ids(self, key: str) -> list[str]:
        """Newest first, by a count that a clock set back cannot disturb."""
        try:
            names = [name for name in os.listdir(self._layout.entries / key) if _number(name)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [f"{key}/{name}" for name in sorted(names, key=_number, reverse=True)]

    def good(self, key: str) -> Iterator[Entry]:
        whole = (entry for id in self.ids(key) if isinstance(entry := self.open(id), Entry))
        return (entry for entry in whole if not entry.manifest.has_outdated_repairs)

    def newest_intact(self, key: str) -> Entry | None:
        """For use at once: its digests are checked, and its grace starts again."""
        for entry in self.good(key):
            with contextlib.suppress(OSError):  # A store that is read-only evicts nothing.
                self.touch(entry.id)
            if isinstance(self.verify_digests(entry), Entry):
                return entry
        return None

    def open(self, id: str) -> Entry | Damaged:
        """Check all that is cheap to check. An I/O error is raised, since it proves nothing."""
        folder = self._layout.entries / id
        if reason := self._damaged.get(id) or (self.verdict(id, _DAMAGE) or Verdict()).error:
            return Damaged(id, reason)
        try:
            manifest = _manifest_in(folder)
            fault = _fault(id, folder, manifest)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
            fault = f"{Path(error.filename).name if folder.is_dir() else 'its entry'} is missing"
        except msgspec.DecodeError:
            fault = "its manifest cannot be read"
        return Damaged(id, f"damaged: {fault}") if fault else Entry(id, folder, manifest)

    def described(self, id: str) -> Entry | None:
        """As its manifest has it, though its files may be damaged."""
        folder = self._layout.entries / id
        try:
            return Entry(id, folder, _manifest_in(folder))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, msgspec.DecodeError):
            return None

    def verify_digests(self, entry: Entry, *, afresh: bool = False) -> Entry | Damaged:
        """Unless `afresh`, a file that has not changed since we last hashed it is trusted."""
        if isinstance(found := self.open(entry.id), Damaged):
            return found
        for name, stored in entry.manifest.files.items():
            path = entry.folder / name
            stamp = disk.stamp(path)
            if afresh or self._digested.get(entry.id, {}).get(name) != stamp:
                if disk.digest_of(path) != stored.sha256:
                    return self.mark_damaged(entry.id, f"damaged: {name} does not match its digest")
                self._digested.setdefault(entry.id, {})[name] = stamp
        return entry

    def mark_damaged(self, id: str, reason: str) -> Damaged:
        self._damaged[id] = reason
        with contextlib.suppress(OSError):
            self.save_verdict(id, _DAMAGE, Verdict(error=reason))
        return Damaged(id, reason)

    def verdict(self, id: str, check: str) -> Verdict | None:
        try:
            return msgspec.json.decode(_read(self._beside(id, check)), type=Verdict)
        except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
            return None

    def accuracy(self, id: str) -> Accuracy | None:
        """What the latest check that compared it found, whatever the settings are now."""
        folder = self._layout.entries / id
        with contextlib.suppress(FileNotFoundError):
            for path in sorted(files_beside(folder, ".json"), key=os.path.getmtime)[::-1]:
                found = self.verdict(id, path.stem.removeprefix(f"{folder.name}."))
                if found and found.accuracy:
                    return found.accuracy
        return None

    def save_verdict(self, id: str, check: str, verdict: Verdict) -> None:
        self._write(path := Path(self._beside(id, check)), verdict)
        self._share_audience(id, path)

    def audience(self, id: str) -> Audience:
        return audience.of(self._layout.entries / id)

    def set_audience(self, id: str, wanted: Audience) -> None:
        folder, digested = self._layout.entries / id, self._digested.get(id, {})
        with _changing_audience:
            audience.limit(folder, wanted)  # The folder closes first, and opens last.
            for path in (*folder.iterdir(), *files_beside(folder)):
                is_digested = path.name in digested and digested[path.name] == disk.stamp(path)
                with contextlib.suppress(FileNotFoundError):
                    audience.give(path, wanted)
                if is_digested:
                    digested[path.name] = disk.stamp(path)
            audience.give(folder, wanted)

    def grants(self, id: str) -> dict[str, Audience]:
        """By model: who could read it when it had the bytes that this entry was made from."""
        try:
            return msgspec.json.decode(_read(self._grants_file(id)), type=dict[str, Audience])
        except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
            return {}

    def save_grants(self, id: str, grants: dict[str, Audience]) -> None:
        self._write(self._grants_file(id), grants)

    def keep_grants_of(self, ids: Iterable[str]) -> None:
        """Remove the rest: a command may have evicted entries while no daemon ran."""
        for path in set(self._layout.records.glob("grants.*")) - set(map(self._grants_file, ids)):
            path.unlink()

    def _grants_file(self, id: str) -> Path:
        return self._layout.records / f"grants.{id.replace('/', '.')}.json"

    def _write(self, path: Path, content: object) -> None:
        with claimed_folder(self._layout.scratch) as scratch:
            disk.replace_file(path, msgspec.json.encode(content), scratch, PRIVATE)

    def _share_audience(self, id: str, beside: Path) -> None:
        with _changing_audience, contextlib.suppress(FileNotFoundError):
            audience.give(beside, self.audience(id))

    def save_runtime_cache(self, entry: Entry, gpu: str, made: Path) -> None:
        with claimed_folder(self._layout.scratch) as scratch:
            take(made, scratch / made.name)
            path = (scratch / made.name).replace(runtime_cache.path_for(entry.folder, gpu))
        self._share_audience(entry.id, path)

    def touch(self, id: str) -> None:
        """The folder's time is when the entry was last in use: for eviction, and for its grace."""
        with contextlib.suppress(FileNotFoundError):
            os.utime(self._layout.entries / id)

    def commit(self, made: Path, draft: Manifest) -> Entry:
        """Take a worker's files in. The entry appears whole and durable, or not at all."""
        size = sum(path.lstat().st_size for path in made.iterdir())
        try:
            entry = self._commit(made, draft)
        except OSError as error:
            if error.errno == errno.ENOSPC:
                self.too_large[draft.key] = size
            raise
        self.too_large.pop(draft.key, None)
        return entry

    def forget(self, id: str) -> None:
        """Drop what is remembered of an entry that was evicted."""
        self._damaged.pop(id, None)
        self._digested.pop(id, None)
        with contextlib.suppress(OSError):
            self._grants_file(id).unlink()

    def _commit(self, made: Path, draft: Manifest) -> Entry:
        with claimed_folder(self._layout.scratch) as scratch:
            staged = scratch / "entry"
            staged.mkdir()
            staged.chmod(0o700)
            files = {path.name: take(path, staged / path.name) for path in sorted(made.iterdir())}
            header = _read(staged / draft.main, HEADER_BYTES)
            manifest = structs.replace(draft, files=files, header=header.hex())
            text = msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"
            disk.replace_file(staged / manifests.NAME, text, scratch, PRIVATE)

            newest = next(iter(self.ids(manifest.key)), "/").partition("/")[2]
            id = f"{manifest.key}/{_number(newest) + 1}-{os.urandom(6).hex()}"
            folder = self._layout.entries / id
            disk.make_folder(folder.parent)
            staged.rename(folder)
            disk.sync_folder(folder.parent)
        self._digested[id] = {name: disk.stamp(folder / name) for name in files}
        return Entry(id, folder, manifest)

    def _beside(self, id: str, check: str) -> str:
        return f"{self._layout.entries}/{id}.{check}.json"


def files_beside(folder: Path, suffix: str = "") -> list[Path]:
    """An entry's verdicts and runtime caches. A glob would compile a pattern for each entry."""
    try:
        names = os.listdir(folder.parent)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
    own = (name for name in names if name.startswith(f"{folder.name}.") and name.endswith(suffix))
    return list(map(folder.with_name, own))


def _number(name: str) -> int:
    number = name.partition("-")[0]
    return int(number) if number.isdecimal() and "." not in name else 0


def _read(path: str | Path, most: int = -1) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read(most)


def _manifest_in(folder: Path) -> Manifest:
    return msgspec.json.decode(_read(f"{folder}/{manifests.NAME}"), type=Manifest)


def _fault(id: str, folder: Path, manifest: Manifest) -> str | None:
    # Paths are joined as text here, since every audit comes this way for every slot.
    if not id.partition("/")[0] == manifest.key == manifest.recipe.key:
        return "its manifest does not match its key"
    for name, stored in manifest.files.items():
        if (size := os.stat(f"{folder}/{name}").st_size) != stored.size:
            return f"{name} has {size} bytes, not {stored.size}"
    if _read(f"{folder}/{manifest.main}", HEADER_BYTES).hex() != manifest.header:
        return f"the header of {manifest.main} has changed"
    return None


def take(source: Path, destination: Path) -> StoredFile:
    """Leaves `destination` durable, and private."""
    with open(source, "rb", opener=_unless_a_link) as original, destination.open("x+b") as fresh:
        if _can_replace(original, fresh) and _move(source, destination):
            return _sync_and_hash(original)
        disk.copy(original, fresh)
        return _sync_and_hash(fresh)


def _unless_a_link(path: str, flags: int) -> int:
    """A container's worker could leave a link to a file that only we can see."""
    return os.open(path, flags | os.O_NOFOLLOW)


def _can_replace(original: BinaryIO, fresh: BinaryIO) -> bool:
    """A container's worker may own its file, have labelled it, or still have it open."""
    return _ownership(original) == _ownership(fresh) and has_writer(original) is False


def _ownership(file: BinaryIO) -> object:
    found, attributes = os.fstat(fd := file.fileno()), {}
    with contextlib.suppress(OSError):  # Not every file system has them.
        attributes = {name: os.getxattr(fd, name) for name in os.listxattr(fd)}
    return found.st_uid, found.st_gid, found.st_nlink, attributes


def _move(source: Path, destination: Path) -> bool:
    try:
        source.replace(destination)
    except OSError:  # They are on different mounts.
        return False
    return True


def _sync_and_hash(file: BinaryIO) -> StoredFile:
    os.fchmod(file.fileno(), 0o600)
    with ThreadPoolExecutor(1) as pool:  # One waits for the disk, the other for a core.
        synced = pool.submit(os.fsync, file.fileno())
        sha256 = disk.digest(file)
        synced.result()
    return StoredFile(file.tell(), sha256)
