"""Workers and hooks, each the leader of a process group: their environment, end and output."""

import asyncio
import contextlib
import os
import re
import signal
from asyncio.subprocess import Process

_REAP_TIMEOUT = 1.0
_SYSTEMD_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_PID", "WATCHDOG_USEC", "JOURNAL_STREAM")
# Every variable from which the client of a remote, a pool or a source may take a credential.
_CREDENTIALS = re.compile(
    r"(?!AWS_(DEFAULT_REGION|REGION|PROFILE)$)(AWS|AZURE|GOOGLE|TEMPORAL|MSI)_.*"
    r"|IDENTITY_(ENDPOINT|HEADER)|SERVICE_ACCOUNT|CREDENTIALS_DIRECTORY"
    r"|(HF|HUGGING_?FACE)_(\w+_)?(TOKEN|KEY|SECRET|PASSWORD|OIDC)(_\w+)?"
)
KEPT_BYTES = 4096
_LOOKED_AT = 8  # Lines, counted from the end.
_LONGEST_LINE, _LONGEST = 400, 1000

# Docker and Podman end with these, after the cause.
_ADVICE = re.compile(r"(run|see|try) ['`\"].*--help|usage:|\[info\]", re.I)
_COMPLAINT = re.compile(
    r"error|fail|fatal|cannot|could not|unable|denied|invalid|unknown|no such|not found", re.I
)
# The last frame of a Python traceback, with its indented lines of source.
_UP_TO_LAST_FRAME = re.compile(r'(?s:.*)^ +File ".*", line \d+.*\n(?: .*\n)*', re.M)


async def ends_within(process: Process, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await process.wait()
    return process.returncode is not None


async def stop(process: Process, grace: float) -> None:
    """Close its input pipe, or send SIGTERM if it has none. Kill its group after `grace`."""
    try:
        if process.stdin:
            process.stdin.close()
        else:
            _signal_group(process, signal.SIGTERM)
        await ends_within(process, grace)
    finally:
        # Even if it has ended: a wrapper script may have left a child behind.
        _signal_group(process, signal.SIGKILL)
        await ends_within(process, _REAP_TIMEOUT)


def _signal_group(process: Process, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


def inherited_environment() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name not in _SYSTEMD_VARIABLES and not _CREDENTIALS.fullmatch(name)
    }


def cause_in(output: bytes) -> str:
    """The last lines from the first complaint among them on, or else the very last."""
    # What follows a fatal error is a stack dump, which belongs in the log alone.
    said = output.decode(errors="replace").partition("Fatal Python error")[0]
    if frames := _UP_TO_LAST_FRAME.match(said):
        said = said[frames.end() :]
    lines = [line.strip()[:_LONGEST_LINE] for line in said.splitlines() if line.strip()]
    lines = [line for line in lines if not _ADVICE.match(line)][-_LOOKED_AT:]
    kept = lines[next((n for n, line in enumerate(lines) if _COMPLAINT.search(line)), -1) :]
    while len(" ".join(kept)) > _LONGEST:
        del kept[1]  # Either end may be the cause.
    return " ".join(kept)


def end_on_sigterm() -> None:
    """As on Ctrl-C, so that a command stops its workers and removes its files."""

    def interrupt(*_: object) -> None:
        signal.raise_signal(signal.SIGINT)
        if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # As for a script's background job.
            raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
