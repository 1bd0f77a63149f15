"""Slots: the links that consumers read. Publishing is one link renamed into place."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import PurePosixPath

from trtd.base.errors import ModelError
from trtd.base.modes import whole_profile
from trtd.base.names import PIECES
from trtd.config.schema import NAME
from trtd.store.layout import Layout, Slot

_INTO_STORE = ".store/entries/"
_LONGEST_NAME = 255
_LONGEST_PATH = 3072  # Leaves room under the kernel's 4096 for engines_dir and a file's name.


def name_fault(slot: Slot) -> str | None:
    path = os.fsencode(str(slot))
    if len(path) > _LONGEST_PATH or max(map(len, path.split(b"/"))) > _LONGEST_NAME:
        return f'its name is too long for a slot once "@{slot.profile}" is added. Shorten it.'
    return None


def published(layout: Layout) -> dict[Slot, str]:
    """The entry that each slot leads to. Anything that trtd did not make is passed over."""
    found = {}
    for relative in _links(str(layout.engines_dir), ""):
        target, _, rest = relative.partition("/")
        model, _, profile = rest.rpartition("@")
        slot = Slot(target, model, profile)
        if model and NAME.fullmatch(whole_profile(profile)) and (id := entry_at(layout, slot)):
            found[slot] = id
    return found


def entry_at(layout: Layout, slot: Slot) -> str | None:
    try:
        up, store, id = os.readlink(f"{layout.engines_dir}/{slot}").partition(_INTO_STORE)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EINVAL):
            return None
        raise
    return id if store and up == _way_up(slot) and id.count("/") == 1 and ".." not in id else None


def publish(layout: Layout, slot: Slot, entry_id: str) -> None:
    # Made in the store, so that a crash leaves no stray name where consumers look.
    temporary = layout.scratch / f"link.{os.urandom(6).hex()}"
    try:
        with _folder_of(layout, slot) as folder:
            temporary.symlink_to(f"{_way_up(slot)}{_INTO_STORE}{entry_id}")
            os.rename(temporary, PurePosixPath(str(slot)).name, dst_dir_fd=folder)
            os.fsync(folder)
    except (NotADirectoryError, IsADirectoryError):
        raise ModelError(
            f"a file, link or folder is in the way of its slot, {layout.link(slot)}. "
            "Remove that, or rename the model."
        ) from None
    finally:
        temporary.unlink(missing_ok=True)


def withdraw(layout: Layout, slot: Slot) -> None:
    layout.link(slot).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Stops at the first folder that is not empty.
        for folder in PurePosixPath(str(slot)).parents[:-2]:
            (layout.engines_dir / folder).rmdir()


def _way_up(slot: Slot) -> str:
    return "../" * str(slot).count("/")


def _links(root: str, relative: str) -> Iterator[str]:
    try:
        with os.scandir(os.path.join(root, relative)) as listing:
            entries = [e for e in listing if not e.name.startswith(".") or e.name == PIECES]
    except (FileNotFoundError, PermissionError):  # Such as lost+found.
        return
    for entry in entries:
        if entry.is_symlink():
            yield os.path.join(relative, entry.name)
        elif entry.is_dir():
            yield from _links(root, os.path.join(relative, entry.name))


@contextlib.contextmanager
def _folder_of(layout: Layout, slot: Slot) -> Iterator[int]:
    """Opens each folder in turn, never through a link, which could lead into an entry."""
    with contextlib.ExitStack() as stack:
        fd = os.open(layout.engines_dir, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, fd)
        for name in PurePosixPath(str(slot)).parent.parts:
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, dir_fd=fd)
                os.chmod(name, 0o755, dir_fd=fd)
                os.fsync(fd)
            fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
            stack.callback(os.close, fd)
        yield fd
