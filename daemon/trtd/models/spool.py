"""Copies a new file in the pass that hashes it, so that its build need not read it again.

A copy has no name until a build takes it, so neither a crash nor a cache hit leaves a file behind.
"""

import contextlib
import math
import os
import shutil
import threading
import time
from collections.abc import Collection, Container
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from trtd.base import disk

# Of all the copies. Further files are copied when their builds begin.
MOST_BYTES, MOST_FILES = 4 << 30, 64
_SPARE_ROOM = 4  # Times the size of all the copies, that the disk must have free.


@dataclass(eq=False)
class _Copy:
    file: BinaryIO
    size: int
    sha256: str | None = None  # Once it is whole.
    made_at: float = math.inf


class Spool:
    """`folder` is on the file system of the builds' folders. Safe in threads."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._copies: list[_Copy] = []
        self._lock = threading.Lock()

    @property
    def is_empty(self) -> bool:
        return not self._copies

    def digest(self, file: BinaryIO, size: int) -> str:
        # If the disk is to blame, the build's own copy meets that again and reports it.
        with contextlib.suppress(OSError):
            if copy := self._new_copy(size):
                try:
                    copy.sha256 = disk.copy_and_digest(file, copy.file)
                    copy.made_at = time.monotonic()
                    return copy.sha256
                except BaseException:
                    self._discard([copy])
                    raise
        return disk.digest(file)

    def take(self, sha256: str, destination: Path) -> bool:
        """Whether it had that file, which is then at `destination`."""
        with self._lock:
            if not (copy := next((c for c in self._copies if c.sha256 == sha256), None)):
                return False
            self._copies = [each for each in self._copies if each is not copy]
        with contextlib.suppress(OSError), copy.file:
            destination.parent.mkdir(parents=True, exist_ok=True)
            # Only with a folder's descriptor does Python have the kernel follow the link.
            os.link(f"/proc/self/fd/{(fd := copy.file.fileno())}", destination, src_dir_fd=fd)
            return True
        return False

    def expire(self, before: float, awaited: Container[str] = ()) -> None:
        """`awaited` has the digests of the files that jobs will take."""
        self._discard([c for c in self._copies if c.made_at < before and c.sha256 not in awaited])

    def room(self) -> int:
        """How many bytes of copies may wait for their builds."""
        try:
            return min(MOST_BYTES, shutil.disk_usage(self._folder).free // _SPARE_ROOM)
        except OSError:
            return 0

    def _new_copy(self, size: int) -> _Copy | None:
        if size < disk.CHUNK:
            return None
        most = self.room()
        with self._lock:
            sizes = [size, *(each.size for each in self._copies)]
            if len(sizes) > MOST_FILES or sum(sizes) > most:
                return None
            fd = os.open(self._folder, os.O_TMPFILE | os.O_RDWR, 0o600)
            self._copies.append(copy := _Copy(open(fd, "r+b"), size))  # noqa: SIM115
        return copy

    def _discard(self, copies: Collection[_Copy]) -> None:
        with self._lock:
            own = [each for each in self._copies if each in copies]
            self._copies = [each for each in self._copies if each not in copies]
        for each in own:
            with contextlib.suppress(OSError):
                each.file.close()
