"""Runs one hook, and makes sure that nothing of it outlives its time or the daemon."""

import asyncio
import contextlib
import fcntl
import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from trtd.config.units import format_duration
from trtd.environment import inherited_environment
from trtd.errors import TrtdError

STOP_GRACE = 1.0
LAST_WORDS = 400
_PIPE_SIZE = 1 << 16


class HookFailed(TrtdError):
    pass


async def run_hook(
    command: Sequence[str], facts: Mapping[str, str], folder: Path | None, timeout: float
) -> None:
    with _pipe() as (tether, _), _pipe() as (heard, spoken), _Tail(heard) as tail:
        try:
            process = await asyncio.create_subprocess_exec(
                *command,
                stdin=subprocess.DEVNULL,
                stdout=spoken,
                stderr=spoken,
                pass_fds=[tether],
                cwd=folder,
                env={**inherited_environment(), **facts},
                start_new_session=True,
            )
        except (OSError, UnicodeEncodeError) as error:
            raise HookFailed(f"it cannot start ({error}). Correct it in [hooks].") from None
        try:
            _kill_on_close(tether, process.pid)
            ended = await _ends_within(process, timeout)
        finally:
            await _stop(process)
        if not ended:
            raise HookFailed(
                f"it was stopped after {format_duration(timeout)}. "
                "Make it quicker, or raise hooks.timeout."
            )
        if code := process.returncode:
            how = f"exit code {code}" if code > 0 else f"signal {-code}"
            raise HookFailed(f"it ended with {how}{tail.last_words()}")


def _kill_on_close(tether: int, group: int) -> None:
    """The kernel kills the group when our end of the pipe closes, even if we are killed."""
    with contextlib.suppress(ProcessLookupError):
        fcntl.fcntl(tether, fcntl.F_SETOWN, -group)
        fcntl.fcntl(tether, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(tether, fcntl.F_SETFL, os.O_ASYNC)


async def _stop(process: asyncio.subprocess.Process) -> None:
    try:
        _signal_group(process, signal.SIGTERM)
        await _ends_within(process, STOP_GRACE)
    finally:
        _signal_group(process, signal.SIGKILL)
        await _ends_within(process, STOP_GRACE / 2)


def _signal_group(process: asyncio.subprocess.Process, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


async def _ends_within(process: asyncio.subprocess.Process, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await process.wait()
    return process.returncode is not None


@contextlib.contextmanager
def _pipe() -> Iterator[tuple[int, int]]:
    reading, writing = os.pipe()
    try:
        yield reading, writing
    finally:
        os.close(reading)
        os.close(writing)


class _Tail:
    """Drains a pipe, and keeps only the end of what came through it."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._kept = b""

    def __enter__(self) -> "_Tail":
        os.set_blocking(self._fd, False)
        asyncio.get_running_loop().add_reader(self._fd, self._read)
        return self

    def __exit__(self, *_: object) -> None:
        asyncio.get_running_loop().remove_reader(self._fd)

    def last_words(self) -> str:
        self._read()
        line = self._kept.decode(errors="replace").strip().rpartition("\n")[2]
        return f": {line}" if line else "."

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._kept = (self._kept + os.read(self._fd, _PIPE_SIZE))[-LAST_WORDS:]
