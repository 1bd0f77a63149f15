"""Changes one model's folder. Whatever Triton can see comes and goes in a single rename."""

import contextlib
import ctypes
import os
import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from trtd.base import audience, disk
from trtd.base.audience import Audience
from trtd.base.errors import TrtdError
from trtd.base.scratch import claimed_folder
from trtd.controller.published import Publication
from trtd.exports.ownership import Owner
from trtd.exports.triton import pbtxt
from trtd.exports.triton.contents import (
    CONFIG,
    RECEIPT,
    FolderContents,
    Receipt,
    plan_stamp,
    read_contents,
)
from trtd.exports.triton.interface import Interface
from trtd.exports.triton.pbtxt import PLAN

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    staging: Path
    owner: Owner

    @contextlib.contextmanager
    def staged(self, publication: Publication, number: int, config: bytes | None) -> Iterator[None]:
        """Prepare a version, and move it in with its configuration when the block ends."""
        with claimed_folder(self.staging) as scratch:
            model = scratch / "model"
            version = model / str(number)
            disk.make_folder(version)
            _fill(version, publication, self.owner, scratch)
            if config:
                disk.replace_file(model / CONFIG, config, scratch, publication.audience)
            yield
            if not self.path.exists():
                model.rename(self.path)
                disk.sync_folder(self.path.parent)
                return
            # Read afresh: the user may have changed it while a large plan was being copied.
            found = read_contents(self.path)
            is_new = config and config != found.config and not found.has_users_config
            if is_new and self._exchange(model, found):
                return
            if is_new and found.config and found.highest and not found.config_names_versions:
                # This takes two steps, and between them Triton must stay with the old version.
                held = pbtxt.serving_only(found.config, found.highest)
                self.offer_config(held, audience.of(self.path / CONFIG))
            version.rename(self.path / version.name)
            disk.sync_folder(self.path)
            if config:
                self.offer_config(config, publication.audience)

    def offer_config(self, config: bytes, readers: Audience) -> None:
        found = read_contents(self.path)
        if found.has_users_config:
            return
        if found.config == config:
            audience.give(self.path / CONFIG, readers)
            return
        with claimed_folder(self.staging) as scratch:
            disk.replace_file(self.path / CONFIG, config, scratch, readers)

    def open_version(self, number: int, readers: Audience) -> None:
        """Only `limit` closes it. Its folder is always open, for Triton to walk."""
        for name in (RECEIPT, PLAN):
            audience.widen(self.path / str(number) / name, readers)

    def limit(self, readers: Audience) -> None:
        found = read_contents(self.path)
        names = [f"{number}/{name}" for number in found.ours for name in (PLAN, RECEIPT)]
        for name in (*names, *found.own_names & {CONFIG}):
            audience.limit(self.path / name, readers)

    def _exchange(self, model: Path, found: FolderContents) -> bool:
        """Swap the whole folder, unless it has the user's files or its file system cannot."""
        if found.names != found.own_names:
            return False
        try:
            for name in map(str, found.ours):
                shutil.copytree(self.path / name, model / name, copy_function=os.link)
                disk.sync_folder(model / name)
            renameat2 = ctypes.CDLL(None).renameat2
        except (OSError, AttributeError):
            return False
        disk.sync_folder(model)
        shutil.copymode(self.path, model)
        paths = (_AT_FDCWD, os.fsencode(model), _AT_FDCWD, os.fsencode(self.path))
        if renameat2(*paths, _RENAME_EXCHANGE):
            return False
        disk.sync_folder(self.path.parent)
        return True

    def remove(self, names: Collection[str]) -> None:
        if not names:
            return
        with claimed_folder(self.staging) as trash:
            for name in names:
                (self.path / name).rename(trash / name)
            disk.sync_folder(self.path)

    def withdraw(self, contents: FolderContents) -> None:
        """Remove all that is ours, and the folder too unless it holds something else."""
        if not (ours := contents.own_names):
            return
        if ours != contents.names:
            self.remove(sorted(ours, reverse=True))  # The configuration first: it fits only ours.
            return
        with claimed_folder(self.staging) as trash:
            self.path.rename(trash / "model")
            disk.sync_folder(self.path.parent)


def _fill(version: Path, publication: Publication, owner: Owner, scratch: Path) -> None:
    # Not a hard link: a write to it would damage the store, and linking or evicting would
    # change its ctime, which a polling Triton takes for a new model.
    entry, manifest, readers = publication.entry, publication.entry.manifest, publication.audience
    with entry.main.open("rb") as original, audience.create(version / PLAN, readers) as copy:
        if disk.digest(original, copy) != manifest.files[manifest.main].sha256:
            raise TrtdError("its engine does not match its digest. Run `trtd audit --deep`.")
        copy.flush()
        os.fsync(copy.fileno())
    stamp = plan_stamp(version)
    assert stamp
    receipt = Receipt(
        publication.slot, manifest.key, publication.mark, stamp, owner, Interface.of(manifest)
    )
    disk.replace_file(version / RECEIPT, msgspec.json.encode(receipt), scratch, readers)
