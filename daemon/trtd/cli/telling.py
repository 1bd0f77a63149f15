"""Errors and warnings on standard error, with their priority if the journal reads it."""

import click

from trtd import journald
from trtd.text import harmless


def complain(message: str) -> None:
    _tell("error", message)


def warn(message: str) -> None:
    _tell("warning", f"warning: {message}")


def _tell(level: str, message: str) -> None:
    text = harmless(message)
    click.echo(journald.with_priority(level, text) if journald.reads_stderr() else text, err=True)
