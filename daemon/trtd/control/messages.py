"""One line of JSON each way. Private: programs use the commands."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from msgspec import Raw, Struct

LARGEST_REQUEST = 1 << 20
SOCKET = "control.sock"
VERSION = 4  # Raise it when a request or an answer changes.


class Selection(Struct, frozen=True):
    selectors: tuple[str, ...] = ()
    target: str | None = None


class Status(Struct, tag=True):
    selection: Selection = Selection()
    refresh: bool = False  # Scan and probe first.


class Rebuild(Struct, tag=True):
    selection: Selection
    only: Literal["stale", "failed"] | None = None
    retune: bool = False


class Audit(Struct, tag=True):
    deep: bool = False


class Cancel(Struct, tag=True):
    selection: Selection


class Pause(Struct, tag=True):
    paused: bool


class Reload(Struct, tag=True):
    pass


class Rollback(Struct, tag=True):
    selection: Selection
    force: bool = False
    to: str | None = None
    dry_run: bool = False


class History(Struct, tag=True):
    model: str
    target: str | None = None


class Unpin(Struct, tag=True):
    selection: Selection


class Accept(Struct, tag=True):
    selection: Selection
    versions: dict[str, str]  # By model: the digest that was shown as held.
    kinds: dict[str, list[str]]  # By model: what it was shown as held for.


class Collect(Struct, tag=True):
    dry_run: bool = False
    retire: bool = False


class ShapeRequest(Struct, tag=True):
    """Shapes that no published engine covers, of a model or of one of its pieces."""

    target: str
    model: str
    shapes: dict[str, tuple[int, ...]]
    values: dict[str, tuple[int, ...]] = {}  # Of any input that may be a shape tensor.


class Used(Struct, tag=True):
    target: str
    model: str
    profile: str


class Ping(Struct, tag=True):
    """Answered at once, even while the daemon starts or works on another command."""


Request = (
    Status
    | Rebuild
    | Audit
    | Cancel
    | Pause
    | Reload
    | Rollback
    | History
    | Unpin
    | Accept
    | Collect
    | ShapeRequest
    | Used
)


class Command(Struct, tag=True):
    """How a request is sent, but for `Status` and `Ping`.

    Those two go bare, so that a reader of any version can find its engines. Their answer is the
    report, whose format is a stored one.
    """

    version: int
    request: Raw


class ShapeReply(Struct, frozen=True):
    """The answer to a request for shapes that was not refused."""

    progress: str
    source: str | None = None  # The model's file, to run from meanwhile.
    version: str = ""  # Changes when that model does.
    io_precision: str | None = None  # Its engines have it, and that file does not.


class Move(Struct, frozen=True):
    """What a rollback does with one slot."""

    slot: tuple[str, ...]
    leaves: tuple[str, str | None] | None  # A version, and its label.
    takes: tuple[str, str | None]
    rebuild: str | None  # Why its engine is built again.
    is_forgotten: bool  # It was learned since.


class Moves(Struct, frozen=True):
    moves: list[Move]


class Unpinned(Struct, frozen=True):
    slots: int
    rejected: dict[str, str]  # By model: a rejected version that its slots now follow.
    held: list[str]  # The models whose files hold a version that may not be published.


class Collected(Struct, frozen=True):
    retired: list[str]
    evicted: int
    freed: int
    size: int
    max_size: int


class Reply(Struct):
    value: Raw = Raw(b"null")
    error: str | None = None
    exit_code: int = 0


@contextlib.contextmanager
def socket_address(state_dir: Path) -> Iterator[str]:
    """Through a descriptor, since a socket's address holds only 107 bytes of path."""
    fd = os.open(state_dir, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/{SOCKET}"
    finally:
        os.close(fd)
