"""Which files go where, and which of them are still ours to replace.

Each file's first line holds a digest of the rest, so edits are detected with no other record.
"""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from trtd.base import disk

# As written in the shipped files, so that they are valid as they stand.
USUAL_PROGRAM = "/opt/trtd/bin/trtd"

SYSUSERS = "etc/sysusers.d/trtd.conf"
TMPFILES = "etc/tmpfiles.d/trtd.conf"
COMMAND = "usr/local/bin/trtd"
_PLACES = {
    "trtd.service": "etc/systemd/system/trtd.service",
    "trtd-pool-worker.service": "etc/systemd/system/trtd-pool-worker.service",
    "trtd.sysusers": SYSUSERS,
    "trtd.tmpfiles": TMPFILES,
    "config.toml": "etc/trtd/config.toml",
    "wait-for-engines.conf": "etc/trtd/wait-for-engines.conf",
}

_SEAL = "# `trtd install` updates this file until you edit it. Seal: {}\n"

Verb = Literal["create", "update", "unchanged", "keep"]


@dataclass(frozen=True)
class Change:
    verb: Verb
    path: Path
    content: bytes | Path | None = None  # A path makes a link.
    why: str = ""

    def apply(self) -> None:
        if self.content is None:
            return
        disk.make_folder(self.path.parent)
        if isinstance(self.content, Path):
            self.path.symlink_to(self.content)
        else:
            disk.replace_file(self.path, self.content, self.path.parent)


def plan(root: Path, program: Path) -> list[Change]:
    changes = []
    for name, place in _PLACES.items():
        text = (_shipped() / name).read_text().replace(USUAL_PROGRAM, str(program))
        changes += _for_file(root / place, text.encode())
    return [*changes, _for_command(root / COMMAND, program)]


def _shipped() -> Path:
    """In a wheel they are beside this module. An editable install has the checkout's."""
    here = Path(__file__).parent
    return here / "systemd" if (here / "systemd").is_dir() else here.parents[3] / "systemd"


def _for_file(path: Path, body: bytes) -> list[Change]:
    wanted = _seal(body) + body
    if path.is_symlink():  # Such as a masked unit, or a file that another tool looks after.
        return [Change("keep", path, why="it is a link")]
    if not path.exists():
        return [Change("create", path, wanted)]
    found = path.read_bytes()
    if found == wanted:
        return [Change("unchanged", path)]
    if _is_sealed(found):
        return [Change("update", path, wanted)]
    kept = Change("keep", path, why="it was edited")
    has_news = _seal(body) not in found  # Else it was edited from this very version.
    if has_news and path.suffix != ".new":
        return [kept, *_for_file(path.with_name(f"{path.name}.new"), body)]
    return [kept]


def _for_command(link: Path, program: Path) -> Change:
    if not os.path.lexists(link):
        return Change("create", link, program)
    if os.path.realpath(link) == os.path.realpath(program):
        return Change("unchanged", link)
    return Change("keep", link, why=f"it is not {program}; remove it to have it replaced")


def _seal(body: bytes) -> bytes:
    return _SEAL.format(hashlib.sha256(body).hexdigest()[:16]).encode()


def _is_sealed(content: bytes) -> bool:
    first, _, body = content.partition(b"\n")
    return first + b"\n" == _seal(body)
