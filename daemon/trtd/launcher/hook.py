"""Runs one hook, and makes sure that nothing of it outlives its time or the daemon."""

import asyncio
import contextlib
import fcntl
import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from trtd.base.errors import TrtdError
from trtd.base.processes import KEPT_BYTES, cause_in, ends_within, inherited_environment, stop
from trtd.base.secrets import hide, secrets_in
from trtd.config.units import format_duration

STOP_GRACE = 1.0
# Linux refuses to start a program if one variable is over 128 KiB.
LONGEST_FACT = 16_000
_PIPE_SIZE = 1 << 16


class HookFailed(TrtdError):
    pass


def as_variable(text: str) -> str:
    """Escapes only what an environment variable cannot hold."""
    return text.replace("\0", r"\x00").encode(errors="backslashreplace").decode()[:LONGEST_FACT]


def as_variables(**facts: object) -> dict[str, str]:
    return {f"TRTD_{name.upper()}": as_variable(str(fact)) for name, fact in facts.items()}


def engine_facts(path: Path, entry: Path, key: str, is_rollback: bool) -> dict[str, object]:
    return {"path": path, "entry": entry, "key": key, "rollback": int(is_rollback)}


async def run_hook(
    command: Sequence[str], facts: Mapping[str, str], folder: Path | None, timeout: float
) -> None:
    with _pipe() as (death_pipe, _), _pipe() as (reading, writing), _Tail(reading) as tail:
        try:
            process = await asyncio.create_subprocess_exec(
                *command,
                stdin=subprocess.DEVNULL,
                stdout=writing,
                stderr=writing,
                pass_fds=[death_pipe],
                cwd=folder,
                env={**inherited_environment(), **facts},
                start_new_session=True,
            )
        except (OSError, UnicodeEncodeError) as error:
            raise HookFailed(f"it cannot start ({error}). Correct it in [hooks].") from None
        try:
            _kill_on_close(death_pipe, process.pid)
            ended = await ends_within(process, timeout)
        finally:
            await stop(process, STOP_GRACE)
        if not ended:
            raise HookFailed(
                f"it was stopped after {format_duration(timeout)}. "
                "Make it quicker, or raise hooks.timeout."
            )
        if code := process.returncode:
            how = f"exit code {code}" if code > 0 else f"signal {-code}"
            raise HookFailed(f"it ended with {how}{hide(tail.cause(), secrets_in(command))}")


def _kill_on_close(death_pipe: int, group: int) -> None:
    """The kernel kills the group when our end of the pipe closes, even if we are killed."""
    with contextlib.suppress(ProcessLookupError):
        fcntl.fcntl(death_pipe, fcntl.F_SETOWN, -group)
        fcntl.fcntl(death_pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(death_pipe, fcntl.F_SETFL, os.O_ASYNC)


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

    def cause(self) -> str:
        self._read()
        cause = cause_in(self._kept)
        return f": {cause}" if cause else "."

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._kept = (self._kept + os.read(self._fd, _PIPE_SIZE))[-KEPT_BYTES:]
