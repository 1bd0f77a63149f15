"""Changes one name's files. Each comes in a single rename, and the main one after the others."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec import structs

from trtd.base import audience, disk
from trtd.base.audience import PRIVATE, Audience
from trtd.base.errors import TrtdError
from trtd.base.scratch import claimed_folder
from trtd.exports.files.receipts import Receipt, Receipts, Written
from trtd.exports.formats.base import ExportFile, split_additions, write_content
from trtd.store.entries import Entry
from trtd.store.layout import Slot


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
