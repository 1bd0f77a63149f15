"""Errors and warnings on standard error, with their priority if the journal reads it."""

import os

import click

from trtd.base.text import escape_controls

_PRIORITIES = {"critical": 2, "error": 3, "warning": 4, "info": 6, "debug": 7}


def print_error(message: str) -> None:
    _print("error", message)


def warn(message: str) -> None:
    _print("warning", f"warning: {message}")


def _print(level: str, message: str) -> None:
    text = escape_controls(message)
    click.echo(with_priority(level, text) if reads_stderr() else text, err=True)


def reads_stderr() -> bool:
    # The variable is inherited by processes whose output was since redirected.
    stream = os.fstat(2)
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


def with_priority(level: str, text: str) -> str:
    """The journal takes each line's priority from this prefix, and strips it."""
    return "\n".join(f"<{_PRIORITIES[level]}>{line}" for line in text.split("\n"))
