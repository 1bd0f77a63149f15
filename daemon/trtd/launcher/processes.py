"""A worker's process: one for a single task, or one that stays for more."""

import asyncio
import contextlib
import json
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import BinaryIO

from trtd.base.processes import inherited_environment, stop
from trtd.launcher.folders import WORKER

# For a container runner to pass on the closed input, before it is killed and cannot.
STOP_GRACE = 2.0


class Resident:
    """It loads its libraries and a model only once. A task that crashes or is cancelled ends it."""

    def __init__(self, folder: Path) -> None:
        """`folder` is a job folder, which has the worker's code."""
        self._folder = folder
        self._process: asyncio.subprocess.Process | None = None

    @property
    def is_alive(self) -> bool:
        return self._process is not None and self._process.returncode is None

    @contextlib.asynccontextmanager
    async def serving(self, folder: Path, output: BinaryIO) -> AsyncIterator[asyncio.Future[int]]:
        """Starts the task in `folder`. The future gives 0 once that is done, or the exit code."""
        if not self.is_alive:
            await self.close()
            await self._start(output)
        self._writer.write(json.dumps([str(folder), output.name]).encode() + b"\n")
        done = asyncio.ensure_future(self._answer())
        try:
            yield done
        finally:
            if done.cancel():
                await self.close()

    async def close(self) -> None:
        if process := self._process:
            self._process = None
            self._writer.close()
            await stop(process, STOP_GRACE)

    async def _start(self, output: BinaryIO) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._reader, self._writer = await asyncio.open_unix_connection(sock=ours)
            arguments = [sys.executable, str(self._folder / WORKER), str(theirs.fileno())]
            try:
                self._process = await start(arguments, self._folder, output, None, theirs.fileno())
            except BaseException:
                self._writer.close()
                raise

    async def _answer(self) -> int:
        process = self._process
        assert process
        with contextlib.suppress(ConnectionError):
            if await self._reader.readline():
                return 0
        return await process.wait()


async def start(
    arguments: list[str], folder: Path, output: BinaryIO, gpu: str | None, *fds: int
) -> asyncio.subprocess.Process:
    # Weights and activations are large and short-lived, so page faults cost a third of a job.
    environment = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", **inherited_environment()}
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
