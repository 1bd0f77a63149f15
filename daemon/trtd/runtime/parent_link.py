"""Ties a worker to the daemon: reports progress, and exits if it overruns or its input closes."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import gc
import json
import os
import resource
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from trtd.runtime import protocol

_TICK = 0.1
_FILES_POLL = 0.002
_BYTES_A_SECOND = (1 << 30) / 15  # Of a run's time limit.
_LONGEST = 1e9  # Seconds. A timer cannot hold much more.
_LAST_WORDS = b"Standard input closed. Unless the job was stopped, a container runner needs -i.\n"
_latest: list[protocol.ProgressReport] = []
_limits: dict[str, Any] = {}  # As in `launcher/time_limits.py`.
# Each empties a cache that a worker keeps between the tasks of one model.
forgetting: list[Callable[[], object]] = []


class PastMemoryLimit(Exception):
    pass


def attach() -> None:
    # The kernel then ends us with SIGIO even while native code holds the interpreter lock.
    # A container's first process ignores that signal, so a thread watches as well.
    with contextlib.suppress(OSError):
        fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(0, fcntl.F_SETFL, fcntl.fcntl(0, fcntl.F_GETFL) | os.O_ASYNC)
    threading.Thread(target=_watch, daemon=True).start()


@contextlib.contextmanager
def task(limits: dict[str, Any]) -> Iterator[None]:
    """The kernel's timers end the process even in native code, and nothing can catch that."""
    _limits.update(limits)
    for number in (signal.SIGVTALRM, signal.SIGPROF):
        signal.signal(number, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_VIRTUAL, min(limits["step"], _LONGEST))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        _latest.clear()


@contextlib.contextmanager
def limited_run(input_bytes: int, has_loop: bool = False) -> Iterator[None]:
    """For one run of a graph or an engine, which a Loop can make endless."""
    if not _limits.get("run"):
        yield
        return
    rest = 0 if _limits["step_counts_runs"] else signal.setitimer(signal.ITIMER_VIRTUAL, 0)[0]
    seconds = min(_limits["run"] * (1 + input_bytes / 1e6), _LONGEST)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        # A Loop that keeps each round's result would fill the host before its time is up.
        memory = limited_memory(int(seconds * _BYTES_A_SECOND))
        with memory if has_loop else contextlib.nullcontext():
            yield
    except PastMemoryLimit:
        os._exit(errno.ENOMEM)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        if rest:
            signal.setitimer(signal.ITIMER_VIRTUAL, rest)


@contextlib.contextmanager
def limited_memory(most: int) -> Iterator[None]:
    """Raises PastMemoryLimit if the block needs more than this, beyond what is in use."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    most += int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    if 0 <= soft <= most:  # Any shortage is then not of this limit's making.
        yield
        return
    resource.setrlimit(resource.RLIMIT_DATA, (most, hard))
    try:
        yield
    except MemoryError:
        raise PastMemoryLimit from None
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def report(phase: str, fraction: float | None = None) -> None:
    _latest[:] = [{"phase": phase, "fraction": fraction}]


def forget_models() -> None:
    for forget in forgetting:
        forget()
    gc.collect()  # A graph is full of cycles.


def await_files() -> None:
    while os.path.exists(protocol.COPYING):
        time.sleep(_FILES_POLL)


def write_json(name: str, value: object) -> None:
    Path(f"{name}.new").write_text(json.dumps(value), encoding="utf-8")
    os.replace(f"{name}.new", name)


def _watch() -> None:
    written: list[protocol.ProgressReport] = []
    while not select.select([0], [], [], _TICK)[0]:
        if _latest != written:
            written = _latest[:]
            with contextlib.suppress(OSError, IndexError):
                write_json(protocol.PROGRESS, written[0])
    os.write(2, _LAST_WORDS)
    os._exit(1)
