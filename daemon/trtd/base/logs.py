"""Structured logs: readable on a terminal, JSON lines anywhere else."""

import logging
import os
import select
import sys
import textwrap
import threading
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any

from trtd.base import console
from trtd.base.deferred_imports import import_structlog
from trtd.base.text import escape_controls

import_structlog()

import structlog  # noqa: E402
from structlog.typing import EventDict, FilteringBoundLogger  # noqa: E402

log: FilteringBoundLogger = structlog.get_logger()
STALL_TIMEOUT = 2.0


def configure(level: int = logging.INFO) -> None:
    processors: list[Any] = [structlog.processors.add_log_level]
    if sys.stderr.isatty():
        processors += [structlog.processors.TimeStamper("%H:%M:%S", utc=False), _for_terminal]
    else:
        processors += [
            structlog.processors.TimeStamper("iso", key="time"),
            structlog.processors.format_exc_info,
            _for_journal if console.reads_stderr() else structlog.processors.JSONRenderer(),
        ]

    def describe_loss(lines: int) -> str:
        event: Any = {"event": "the log could not be written", "lines_lost": lines}
        for process in processors:
            event = process(None, "warning", event)
        return str(event)

    stream = LogStream(describe_loss)
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: stream,
    )
    logging.getLogger().addHandler(_Relay(logging.WARNING))
    logging.captureWarnings(True)
    if console.reads_stderr():
        sys.excepthook = _log_crash


def _for_terminal(logger: object, method: str, event: EventDict) -> str:
    """An error goes under its line, where a sidecar in it can be read and pasted."""
    error = event.pop("error", None)
    fields = {
        k: escape_controls(v) if isinstance(v, str) else v
        for k, v in event.items()
        if v is not None
    }
    renderer = structlog.dev.ConsoleRenderer(
        colors=not os.environ.get("NO_COLOR"),
        sort_keys=False,
        pad_event_to=12,
        pad_level=False,
        exception_formatter=structlog.dev.plain_traceback,
    )
    line = renderer(logger, method, fields)
    return f"{line}\n{textwrap.indent(escape_controls(error), '    ')}" if error else line


def _for_journal(logger: object, method: str, event: EventDict) -> str:
    line = structlog.processors.JSONRenderer()(logger, method, event)
    return console.with_priority(event["level"], str(line))


def _log_crash(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
    """Python's own traceback would be filed as information, one record for each line."""
    log.critical("crashed", exc_info=error)


class _Relay(logging.Handler):
    """Brings the libraries' warnings into our format."""

    def emit(self, record: logging.LogRecord) -> None:
        write = log.error if record.levelno >= logging.ERROR else log.warning
        write(record.getMessage(), logger=record.name, exc_info=record.exc_info)


class LogStream:
    """Writes to standard error. Lines are dropped while it is full, closed or not read."""

    def __init__(self, describe_loss: Callable[[int], str]) -> None:
        """`describe_loss` makes the line that says how many were dropped."""
        self._describe_loss = describe_loss
        self._lock = threading.RLock()
        self._dropped = 0
        self._is_mid_line = False

    def write_line(self, line: str) -> None:
        with self._lock:
            try:
                if self._dropped:
                    self._write("\n" * self._is_mid_line + self._describe_loss(self._dropped))
                    self._dropped = 0
                self._write(line)
            except OSError:
                self._dropped += 1

    debug = info = warning = error = critical = write_line  # The names that structlog calls.

    def _write(self, line: str) -> None:
        encoding = sys.stderr.encoding
        if sys.stderr is not sys.__stderr__:  # A live display, which prints above itself.
            print(line, file=sys.stderr, flush=True)
            return
        # Not through Python's buffer, whose unwritten rest would fail the exit with code 120.
        data = f"{line}\n".encode(encoding, "backslashreplace")
        while data:
            # A pipe that is ready takes PIPE_BUF bytes without blocking. Only wait for it once.
            if not select.select([], [2], [], 0 if self._dropped else STALL_TIMEOUT)[1]:
                raise BlockingIOError
            data = data[os.write(2, data[: select.PIPE_BUF]) :]
            self._is_mid_line = bool(data)


def report_bug(error: Exception, subject: str, is_repeat: bool = False) -> str:
    """For a fault barrier: log the traceback, and return the message for `status`."""
    if not is_repeat:
        log.error("unexpected error", subject=subject, exc_info=error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"trtd failed on it with {ascii(error)[:200]}, at {os.path.basename(frame.filename)}:"
        f"{frame.lineno}. That is a fault in trtd: please report it."
    )
