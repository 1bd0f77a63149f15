"""Reads what is in one model's folder, and which of it trtd wrote."""

import contextlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from trtd.base import disk
from trtd.base.errors import TrtdError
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


def plan_stamp(version: Path) -> tuple[int, int] | None:
    stamp = disk.stamp(version / PLAN)
    return (stamp.size, stamp.mtime_ns) if stamp else None


def _receipt(version: Path) -> Receipt | None:
    if version.is_symlink() or not os.path.isfile(version / RECEIPT):
        return None
    receipt = read_record(version / RECEIPT, Receipt)
    return receipt if receipt and receipt.plan == plan_stamp(version) else None
