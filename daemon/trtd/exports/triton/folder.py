"""One model's folder: what is in it, which of that trtd wrote, and how it is changed.

Whatever Triton can see comes and goes in a single rename.
"""

import contextlib
import ctypes
import os
import re
import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from trtd.base import audience, disk
from trtd.base.audience import Audience
from trtd.base.errors import TrtdError
from trtd.base.scratch import claimed_folder
from trtd.controller.published import Publication
from trtd.exports.formats.base import copy_plan
from trtd.exports.ownership import Owner
from trtd.exports.triton import pbtxt
from trtd.exports.triton.interface import Interface
from trtd.exports.triton.pbtxt import PLAN
from trtd.store.layout import Slot
from trtd.store.records import Record, read_record

CONFIG = "config.pbtxt"
RECEIPT = "trtd.json"

_VERSION = re.compile(r"[1-9][0-9]{0,17}")
_NUMBERED = re.compile(r"0(?![0-9])|[1-9][0-9]{0,17}")
_NAMES_VERSIONS = re.compile(rb"^[^#\n]*\bspecific\s*:?\s*[{<]", re.MULTILINE)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Receipt(Record, frozen=True):
    """Arrives in the same rename as its version, and shows that the version is ours."""

    slot: Slot
    key: str
    mark: str
    plan: tuple[int, int]  # The size and time of the plan as we wrote it.
    owner: Owner | None = None
    interface: Interface | None = None


@dataclass(frozen=True)
class FolderContents:
    names: frozenset[str] = frozenset()
    ours: dict[int, Receipt] = field(default_factory=dict)
    shared: frozenset[int] = frozenset()  # Versions of ours to which someone has added files.
    config: bytes | None = None
    has_users_config: bool = False

    @property
    def versions(self) -> dict[str, int]:
        # Triton takes a name such as "7.old" for a version too.
        numbers = {name: _NUMBERED.match(name) for name in self.names}
        return {name: int(number[0]) for name, number in numbers.items() if number}

    @property
    def highest(self) -> int:
        return max(self.versions.values(), default=0)

    @property
    def own_names(self) -> set[str]:
        versions = {str(number) for number in self.ours.keys() - self.shared}
        return versions if self.config is None or self.has_users_config else versions | {CONFIG}

    @property
    def config_names_versions(self) -> bool:
        return bool(self.config and _NAMES_VERSIONS.search(self.config))

    def version_of(self, mark: str) -> int | None:
        newest = max(self.ours, default=None)
        return newest if newest and self.ours[newest].mark == mark else None


def read_contents(folder: Path) -> FolderContents:
    if folder.is_symlink() or folder.is_file():
        raise TrtdError(
            f"a link or a file is in the way, {folder}. "
            "Remove it, or choose another name in the export's names."
        )
    try:
        names = frozenset(os.listdir(folder))
    except FileNotFoundError:
        return FolderContents()
    receipts = {int(name): _receipt(folder / name) for name in names if _VERSION.fullmatch(name)}
    ours = {number: receipt for number, receipt in receipts.items() if receipt}
    shared = frozenset(n for n in ours if set(os.listdir(folder / str(n))) != {PLAN, RECEIPT})
    config = _read_config(folder / CONFIG)
    # A link is the user's, even if it leads to a file that we once wrote.
    is_users = config is not None and (
        (folder / CONFIG).is_symlink() or not pbtxt.is_generated(config)
    )
    return FolderContents(names, ours, shared, config, is_users)


def users_version(folder: Path, contents: FolderContents, exported: int) -> Path | None:
    """The version that Triton serves, if someone else made it. `exported` is our last, or 0."""
    for name in sorted(contents.versions, key=contents.versions.__getitem__, reverse=True):
        version = folder / name
        if files := os.listdir(version) if version.is_dir() else []:
            has_lost_receipt = name == str(exported) and files == [PLAN]
            return None if RECEIPT in files or has_lost_receipt else version
    return None


def newest_receipts(repository: Path) -> dict[Path, Receipt]:
    """Of each model that any trtd wrote, by its version's folder."""
    found = {}
    for folder in repository.iterdir():
        with contextlib.suppress(OSError):
            if folder.is_dir() and not folder.is_symlink() and (ours := read_contents(folder).ours):
                found[folder / str(max(ours))] = ours[max(ours)]
    return found


def _read_config(path: Path) -> bytes | None:
    if not os.path.lexists(path):
        return None
    return path.read_bytes() if path.is_file() and os.access(path, os.R_OK) else b""


def _plan_stamp(version: Path) -> tuple[int, int] | None:
    stamp = disk.stamp(version / PLAN)
    return (stamp.size, stamp.mtime_ns) if stamp else None


def _receipt(version: Path) -> Receipt | None:
    if version.is_symlink() or not os.path.isfile(version / RECEIPT):
        return None
    receipt = read_record(version / RECEIPT, Receipt)
    return receipt if receipt and receipt.plan == _plan_stamp(version) else None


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
    with audience.create(version / PLAN, readers) as copy:
        copy_plan(entry, copy)
        copy.flush()
        os.fsync(copy.fileno())
    stamp = _plan_stamp(version)
    assert stamp
    receipt = Receipt(
        publication.slot, manifest.key, publication.mark, stamp, owner, Interface.of(manifest)
    )
    disk.replace_file(version / RECEIPT, msgspec.json.encode(receipt), scratch, readers)
