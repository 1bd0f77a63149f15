"""Takes a worker's file into the store: moved where that is as safe as a copy, else copied."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from trtd.base import disk
from trtd.models.opening import has_writer
from trtd.store.manifest import StoredFile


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
