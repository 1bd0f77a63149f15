"""The saved timing cache of one kind of GPU and one library version."""

import asyncio
import contextlib
import fcntl
import os
import re
import struct
from collections.abc import AsyncIterator
from pathlib import Path

from trtd.backends.readings import Target
from trtd.base import disk
from trtd.base.concurrency import in_thread
from trtd.base.logs import log
from trtd.launcher.child import Child
from trtd.launcher.errors import Rejected, TryLater
from trtd.runtime import protocol

LOCK_TIMEOUT = 60.0


class TimingCache:
    def __init__(self, folder: Path, target: Target, hardware_compatibility: str = "none") -> None:
        gpu, library = target.gpu, target.library
        assert gpu
        assert library
        self._request = protocol.MergeRequest(
            library=library.version, hardware_compatibility=hardware_compatibility
        )
        parts = (gpu, gpu.multiprocessors, library.version, library.cuda, hardware_compatibility)
        name = "-".join(str(part) for part in parts if part)
        self.path = folder / (re.sub(r"[^\w.]+", "-", name).removesuffix("-none") + ".cache")

    async def read(self) -> bytes:
        async with self._locked():
            return self._content()

    async def set_aside(self, damaged: bytes) -> None:
        async with self._locked():
            if damaged and self._content() == damaged:
                self._set_aside()

    async def merge(
        self, child: Child, timings: bytes, *, grown_from: bytes | None = None, prefer: bool = False
    ) -> None:
        """Merge `timings` in. Of two timings of a kernel, the saved one wins unless `prefer`."""
        async with self._locked():
            saved = self._content()
            if saved != grown_from:
                timings = await self._merged(child, saved, timings, prefer)
            await in_thread(disk.replace_file, self.path, timings, self.path.parent)

    async def _merged(self, child: Child, saved: bytes, timings: bytes, prefer: bool) -> bytes:
        names = [protocol.TIMINGS_IN, protocol.TIMINGS_MORE]
        old, new = reversed(names) if prefer else names
        (child.folder / old).write_bytes(saved)
        (child.folder / new).write_bytes(timings)
        refused = (await child.run("merge_timings", self._request, protocol.MergeResult))["refused"]
        if new in refused:
            raise Rejected("the timing cache is damaged, or from another GPU or TensorRT version")
        if old in refused:
            self._set_aside()
        return (child.folder / protocol.TIMINGS_OUT).read_bytes()

    def _content(self) -> bytes:
        return self.path.read_bytes() if self.path.exists() else b""

    def _set_aside(self) -> None:
        aside = self.path.replace(self.path.with_suffix(".damaged"))
        log.warning("set a damaged timing cache aside", path=str(aside))

    @contextlib.asynccontextmanager
    async def _locked(self) -> AsyncIterator[None]:
        """Excludes the `lockf` of trtexec and Polygraphy and, unlike `lockf`, our other jobs."""
        fd = os.open(f"{self.path}.lock", os.O_RDWR | os.O_CREAT, 0o660)
        try:
            try:
                async with asyncio.timeout(LOCK_TIMEOUT):
                    while not _try_lock(fd):  # noqa: ASYNC110  (another process gives no event)
                        await asyncio.sleep(0.05)
            except TimeoutError:
                raise TryLater(f"another process keeps {self.path}.lock locked") from None
            yield
        finally:
            os.close(fd)


def _try_lock(fd: int) -> bool:
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0))
    except (BlockingIOError, PermissionError):
        return False
    return True
