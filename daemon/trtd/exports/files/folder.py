"""An export's folder of files, and the receipts for what trtd wrote there.

Each file comes in a single rename, and the main one after the others. The receipts are kept in
the folder, so that they outlast the store.
"""

import contextlib
import hashlib
import os
import stat
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from msgspec import Struct, structs

from trtd.base import audience, disk, scratch
from trtd.base.audience import PRIVATE, Audience
from trtd.base.errors import TrtdError
from trtd.base.scratch import claimed_folder
from trtd.exports.formats.base import ExportFile, split_additions, write_content
from trtd.exports.ownership import Owner
from trtd.store.entries import Entry
from trtd.store.layout import Slot
from trtd.store.manifest import Manifest
from trtd.store.records import Record, read_record, write_record

_RECEIPTS = ".trtd"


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
        self.private = folder / _RECEIPTS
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


class ExportFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.receipts = Receipts(path)

    def place(
        self,
        name: str,
        slot: Slot,
        files: Sequence[ExportFile],
        entry: Entry,
        readers: Audience = PRIVATE,
    ) -> bool:
        """False if they were all there already."""
        before = self.receipts[name]
        stamped = {each.unstamped(): each for each in reversed(before.files)}
        wanted = [Written.of(file, entry.manifest) for file in files]
        missing = [
            file
            for file, each in zip(files, wanted, strict=True)
            if not stamped.get(each, each).is_in(self.path) or (file.cache and each not in stamped)
        ]
        if files[-1] in missing:
            self._check_replaceable(files[-1], before)
        for file in files:
            if file in missing:
                self._put(name, slot, file, entry, readers, is_main=file is files[-1])
            elif file.cache:  # A more open model may share it. Only `limit` closes it.
                audience.widen(self.path / file.name, readers)
            else:
                audience.give(self.path / file.name, readers)

        is_same = [each.unstamped() for each in before.current[-1:]] == wanted[-1:]
        names = {file.name for file in files}
        earlier = before.previous if is_same else before.current[:-1]
        previous = tuple(each for each in earlier if each.name not in names)
        kept = names | {each.name for each in previous}
        self._remove(name, (each for each in self.receipts[name].files if each.name not in kept))
        current = tuple(each.stamped_as(self.path / each.name) for each in wanted)
        self.receipts.save(Receipt(name, slot, current, previous))
        return bool(missing)

    def limit(self, name: str, readers: Audience) -> None:
        for each in self.receipts[name].files:
            if each.is_in(self.path):
                audience.limit(self.path / each.name, readers)

    def withdraw(self, name: str) -> None:
        """A file that has the user's lines stays, and gets them back if the model returns."""
        receipt = self.receipts[name]
        files = (*reversed(receipt.current), *reversed(receipt.pending), *receipt.previous)
        extended = tuple(filter(self._has_additions, files))
        self._remove(name, (each for each in files if each not in extended))
        if extended:
            self.receipts.save(Receipt(name, None, extended))
        else:
            self.receipts.drop(name)

    def _put(
        self,
        name: str,
        slot: Slot,
        file: ExportFile,
        entry: Entry,
        readers: Audience,
        is_main: bool,
    ) -> None:
        path = self.path / file.name
        disk.make_folder(self.receipts.private)
        with claimed_folder(self.receipts.private) as staging:
            with audience.create(staged := staging / "file", readers) as sink:
                write_content(file, entry, sink, path)
                sink.flush()
                os.fsync(sink.fileno())
            receipt, written = self.receipts[name], Written.of(file, entry.manifest)
            others = (each for each in receipt.pending if each.unstamped() != written)
            pending = (*others, written.stamped_as(staged))
            self.receipts.save(structs.replace(receipt, slot=slot, pending=pending))
            if is_main:  # Again, since a large plan takes a while to copy.
                self._check_replaceable(file, receipt)
            staged.replace(path)
        disk.sync_folder(self.path)

    def _check_replaceable(self, main: ExportFile, receipt: Receipt) -> None:
        ours = [each for each in receipt.files if each.name == main.name]
        path = self.path / main.name
        if not os.path.lexists(path) or any(each.is_in(self.path) for each in ours):
            return
        cause = "has changed since trtd wrote it" if ours else "is in the way, and is not trtd's"
        then = ", and add your own lines at the end of the new one" * main.is_extensible
        raise TrtdError(f"{path} {cause}. Move it away{then}.")

    def _has_additions(self, file: Written) -> bool:
        is_ours = file.is_extensible and file.is_in(self.path)
        return is_ours and bool(split_additions(self.path / file.name)[1].strip())

    def _remove(self, name: str, files: Iterable[Written]) -> None:
        for each in files:
            if each.is_in(self.path) and not self.receipts.is_shared(each, name):
                (self.path / each.name).unlink()
                disk.sync_folder(self.path)
