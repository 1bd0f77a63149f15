"""Copies a new file in the pass that hashes it, so that its build need not read it again.

A copy has no name until a build takes it, so neither a crash nor a cache hit leaves a file behind.
"""

import contextlib
import os
import shutil
import threading
from pathlib import Path
from typing import BinaryIO

from trtd.base import disk

MOST_BYTES = 512 << 20  # Of all the copies. Further files are copied when their builds begin.
_SPARE_ROOM = 4  # Times its size, that the disk must have free.


class Spool:
    """For one model. `folder` is on the file system of the builds' folders."""

    _held = 0  # By all spools.
    _lock = threading.Lock()

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._copies: dict[str, BinaryIO] = {}  # By digest.
        self._files: list[BinaryIO] = []  # Also those that were taken, or not finished.
        self._reserved = 0

    def digest(self, file: BinaryIO, size: int) -> str:
        # If the disk is to blame, the build's own copy meets that again and reports it.
        with contextlib.suppress(OSError):
            if self._reserve(size):
                fd = os.open(self._folder, os.O_TMPFILE | os.O_RDWR, 0o600)
                self._files.append(copy := open(fd, "r+b"))  # noqa: SIM115
                sha256 = disk.copy_and_digest(file, copy)
                self._copies[sha256] = copy
                return sha256
        return disk.digest(file)

    def take(self, sha256: str, destination: Path) -> bool:
        """Whether it had that file, which is then at `destination`."""
        with self._lock, contextlib.suppress(OSError):
            if copy := self._copies.pop(sha256, None):
                destination.parent.mkdir(parents=True, exist_ok=True)
                # Only with a folder's descriptor does Python have the kernel follow the link.
                os.link(f"/proc/self/fd/{copy.fileno()}", destination, src_dir_fd=copy.fileno())
                return True
        return False

    def close(self) -> None:
        with self._lock:
            Spool._held -= self._reserved
            self._reserved, self._copies = 0, {}
        while self._files:
            with contextlib.suppress(OSError):
                self._files.pop().close()

    def _reserve(self, size: int) -> bool:
        if size < disk.CHUNK or shutil.disk_usage(self._folder).free < _SPARE_ROOM * size:
            return False
        with self._lock:
            if has_room := Spool._held + size <= MOST_BYTES:
                Spool._held += size
                self._reserved += size
        return has_room
