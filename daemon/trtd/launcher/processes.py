"""A worker's process: one for a single task, or one that stays for more."""

import asyncio
import contextlib
import json
import mmap
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import BinaryIO

from trtd.base.processes import inherited_environment, stop
from trtd.launcher.folders import job_folder, put_worker

# For a container runner to pass on the closed input, before it is killed and cannot.
STOP_GRACE = 2.0
_HALTED = (b"T", b"Z")  # Stopped by a signal, or dead before the event loop has heard of it.
# Weights and activations are large and short-lived, so page faults cost up to half of a job.
_HUGE_PAGES = "glibc.malloc.hugetlb=1"
# What is freed stays in the heap, for the next tensor and the next task. With a larger
# `tcache_count`, the scraps of aligned blocks keep those apart, and no tensor's room is used again.
KEPT_HEAP = ":glibc.malloc.".join(
    (_HUGE_PAGES, "mmap_max=0", f"trim_threshold={1 << 30}", "mxfast=0")
)


class Resident:
    """It loads its libraries and a model only once. A task that crashes or is cancelled ends it."""

    def __init__(self, jobs_dir: Path, *, keeps_heap: bool) -> None:
        self.has_failed = False  # A task of its was refused.
        self._jobs_dir = jobs_dir
        self._allocator = KEPT_HEAP if keeps_heap else _HUGE_PAGES
        self._process: asyncio.subprocess.Process | None = None
        self._cleanup = contextlib.AsyncExitStack()

    @property
    def is_usable(self) -> bool:
        """It imports its code as it needs it, so that must still be there."""
        if self._process is None or self._process.returncode is not None:
            return False
        try:
            state = Path(f"/proc/{self._process.pid}/stat").read_bytes().rpartition(b")")[2]
        except OSError:
            return False
        return state.split()[0] not in _HALTED and self._code.exists()

    @property
    def memory(self) -> int:
        with contextlib.suppress(OSError):
            if self._process:
                pages = Path(f"/proc/{self._process.pid}/statm").read_text().split()[1]
                return int(pages) * mmap.PAGESIZE
        return 0

    @contextlib.asynccontextmanager
    async def serving(self, folder: Path, output: BinaryIO) -> AsyncIterator[asyncio.Future[int]]:
        """Starts the task in `folder`. The future gives 0 once that is done, or the exit code."""
        if not self.is_usable:
            await self.aclose()
            await self._start(output)
        self._order("do", str(folder), output.name)
        done = asyncio.ensure_future(self._answer())
        try:
            yield done
        finally:
            if done.cancel():
                await self.aclose()

    def forget(self) -> None:
        """Has it let go of the models that it has loaded, and of their files."""
        if self.is_usable:
            self._order("forget")

    async def load(self, backend: str, gpu: str | None, heap: int) -> None:
        """Starts it ahead of its first task, which will need about `heap` bytes."""
        with open(os.devnull, "wb") as output:  # noqa: ASYNC230
            await self._start(output, gpu)
        self._order("load", backend, heap)

    async def aclose(self) -> None:
        self._process, self.has_failed = None, False
        await self._cleanup.aclose()

    def _order(self, *words: str | int) -> None:
        self._writer.write(json.dumps(words).encode() + b"\n")

    async def _start(self, output: BinaryIO, gpu: str | None = None) -> None:
        async with contextlib.AsyncExitStack() as stack:
            folder = await stack.enter_async_context(job_folder(self._jobs_dir))
            self._code = put_worker(folder)
            ours, theirs = socket.socketpair()
            with theirs:
                self._reader, self._writer = await asyncio.open_unix_connection(sock=ours)
                stack.callback(self._writer.close)
                arguments = [sys.executable, str(self._code), str(fd := theirs.fileno())]
                self._process = await start(arguments, folder, output, gpu, self._allocator, fd)
            stack.push_async_callback(stop, self._process, STOP_GRACE)
            self._cleanup = stack.pop_all()

    async def _answer(self) -> int:
        process = self._process
        assert process
        with contextlib.suppress(ConnectionError):
            if await self._reader.readline():
                return 0
        return await process.wait()


async def start(
    arguments: list[str],
    folder: Path,
    output: BinaryIO,
    gpu: str | None,
    allocator: str = _HUGE_PAGES,
    *fds: int,
) -> asyncio.subprocess.Process:
    environment = {"GLIBC_TUNABLES": allocator, **inherited_environment()}
    if gpu is not None:
        environment["CUDA_VISIBLE_DEVICES"] = gpu
    return await asyncio.create_subprocess_exec(
        *arguments,
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        cwd=folder,
        env=environment,
        start_new_session=True,
        pass_fds=fds,
    )
