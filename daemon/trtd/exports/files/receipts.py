"""What trtd wrote in an export's folder. Kept there, so that it outlasts the store."""

import contextlib
import hashlib
import os
import stat
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct, structs

from trtd.base import disk, scratch
from trtd.exports.formats.base import ExportFile, split_additions
from trtd.exports.ownership import Owner
from trtd.store.layout import Slot
from trtd.store.manifest import Manifest
from trtd.store.records import Record, read_record, write_record

PRIVATE = ".trtd"


class Written(Struct, frozen=True):
    name: str
    head_size: int
    head: str  # Its SHA-256.
    plan: str | None
    is_extensible: bool
    stamp: tuple[int, int] | None = None  # Its size and time, which save reading it.
    is_cache: bool = False  # It stays ours whatever the consumer writes in it.

    @classmethod
    def of(cls, file: ExportFile, manifest: Manifest) -> "Written":
        if file.cache:  # Known by the original's size and time, since it may be large.
            found = file.cache.stat()
            version = _sha256(b"%d %d" % (found.st_size, found.st_mtime_ns))
            return cls(file.name, 0, version, None, is_extensible=False, is_cache=True)
        plan = manifest.files[manifest.main].sha256 if file.has_plan else None
        return cls(file.name, len(file.head), _sha256(file.head), plan, file.is_extensible)

    def stamped_as(self, path: Path) -> "Written":
        found = path.lstat()
        return structs.replace(self, stamp=(found.st_size, found.st_mtime_ns))

    def unstamped(self) -> "Written":
        return structs.replace(self, stamp=None)

    def is_in(self, folder: Path) -> bool:
        """Whether the file is there, and is as trtd wrote it."""
        try:
            found = (path := folder / self.name).lstat()
        except FileNotFoundError:
            return False
        if "/" in self.name or not stat.S_ISREG(found.st_mode):
            return False
        if self.is_cache or self.stamp == (found.st_size, found.st_mtime_ns):
            return True
        if self.is_extensible:
            return _sha256(split_additions(path)[0]) == self.head
        with path.open("rb") as file:
            if _sha256(file.read(self.head_size)) != self.head:
                return False
            return hashlib.file_digest(file, "sha256").hexdigest() == (self.plan or _sha256(b""))


class Receipt(Record, frozen=True):
    name: str
    slot: Slot | None = None  # None once it is withdrawn.
    current: tuple[Written, ...] = ()  # The main file is last.
    previous: tuple[Written, ...] = ()  # For a reader that has just read the last main file.
    pending: tuple[Written, ...] = ()  # Noted before they are renamed in, in case of a crash.
    owner: Owner | None = None

    @property
    def files(self) -> tuple[Written, ...]:
        return (*self.pending, *self.current, *self.previous)


class Receipts:
    """All but `holders` and indexing block."""

    def __init__(self, folder: Path) -> None:
        self.private = folder / PRIVATE
        self._known: dict[str, Receipt] = {}
        self._owner: Owner | None = None

    def __getitem__(self, name: str) -> Receipt:
        return self._known.get(name) or Receipt(name)

    def holders(self) -> dict[str, Slot]:
        return {name: receipt.slot for name, receipt in self._known.items() if receipt.slot}

    def is_shared(self, file: Written, name: str) -> bool:
        """Slots with equal keys have one cache."""
        others = (each for each in self._known.values() if each.name != name)
        return file.is_cache and any(file.name == f.name for each in others for f in each.files)

    def load(self, claim: Callable[[list[Receipt]], Owner | None] = lambda _: None) -> None:
        """`claim` raises if they are another trtd's. Also clears away what a crash left."""
        read = (read_record(path, Receipt) for path in self.private.glob("*.json"))
        found = [receipt for receipt in read if receipt]
        self._owner = claim(found)
        if self.private.is_dir():
            scratch.sweep(self.private)
        self._known |= {receipt.name: receipt for receipt in found}
        for receipt in found:
            self.save(receipt)

    def save(self, receipt: Receipt) -> None:
        path, receipt = self._path(receipt.name), structs.replace(receipt, owner=self._owner)
        if receipt != self[receipt.name] or not path.exists():
            disk.make_folder(self.private)
            write_record(path, receipt, self.private)
            self._known[receipt.name] = receipt

    def drop(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)
        self._known.pop(name, None)
        with contextlib.suppress(OSError):  # It has others.
            self.private.rmdir()

    def _path(self, name: str) -> Path:
        return self.private / f"{_sha256(os.fsencode(name))[:24]}.json"


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
