"""Prints reports: fitted to a terminal and kept up to date there, and plain when piped."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TextIO

import click

from trtd.cli.json_output import json_line
from trtd.cli.tables import View, paragraph, status_lines, summary, table
from trtd.status.report import Report, Row

# Beyond this many slots a terminal gets a selection, and a count of the rest.
MOST_ROWS = 20
# Some terminals, such as a container's, say that they have no size.
USUAL_TERMINAL = os.terminal_size((80, 24))
# Its lines are not broken, and of a long log, too, people read the end.
PIPE = os.terminal_size((10_000, USUAL_TERMINAL.lines))


def show(report: Report, everything: bool = False, is_verbose: bool = False) -> None:
    most = MOST_ROWS if sys.stdout.isatty() and not (everything or is_verbose) else None
    size = _size(sys.stdout)
    _print(status_lines(report, View(size.columns, most, is_verbose), size.lines), sys.stdout)


def show_rows(rows: Sequence[Row], problems: Iterable[str] = ()) -> None:
    """On standard error, for a command that did not get what it waited for."""
    width = _size(sys.stderr).columns
    lines = [line for problem in problems for line in paragraph(problem, width, "red", indent=0)]
    _print(lines + table(rows, View(width, MOST_ROWS)), sys.stderr)


@contextlib.contextmanager
def watching(as_json: bool, is_verbose: bool) -> Iterator[Callable[[Report], None]]:
    if can_redraw(sys.stdout) and not as_json:
        with _live(sys.stdout, transient=False) as redraw:
            yield lambda report: redraw(partial(_fitted, report, is_verbose))
        return
    last = None

    def print_if_changed(report: Report) -> None:
        nonlocal last
        if report == last:
            return
        last = report
        if as_json:
            click.echo(json_line(report.public()))
        else:
            show(report, is_verbose=is_verbose)

    yield print_if_changed


@contextlib.contextmanager
def following() -> Iterator[Callable[[Sequence[Row]], None]]:
    """Shows progress while a command waits, if standard error is a terminal."""
    if not can_redraw(sys.stderr):
        yield lambda rows: None
        return
    with _live(sys.stderr, transient=True) as redraw:
        yield lambda rows: redraw(partial(_work_in_hand, rows))


def can_redraw(stream: TextIO) -> bool:
    """The light install has no `rich`."""
    return stream.isatty() and importlib.util.find_spec("rich") is not None


Drawing = Callable[[os.terminal_size], list[str]]


@contextlib.contextmanager
def _live(terminal: TextIO, transient: bool) -> Iterator[Callable[[Drawing], None]]:
    # Imported only here, since it would be a third of the time that `status` takes.
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console(file=terminal)
    with Live(
        console=console, auto_refresh=False, transient=transient, redirect_stdout=False
    ) as live:
        yield lambda draw: live.update(
            Text.from_ansi("\n".join(draw(_size(terminal)))), refresh=True
        )


def _fitted(report: Report, is_verbose: bool, size: os.terminal_size) -> list[str]:
    for most in range(size.lines, 0, -1):
        view = View(size.columns, most, is_verbose)
        if len(lines := status_lines(report, view, size.lines)) < size.lines:
            break
    return lines


def _work_in_hand(rows: Sequence[Row], size: os.terminal_size) -> list[str]:
    busy = [row for row in rows if not row.is_at_rest]
    return [*table(busy, View(size.columns, max(1, size.lines // 5))), *summary(rows)]


def _size(stream: TextIO) -> os.terminal_size:
    if not stream.isatty():
        return PIPE
    size = os.get_terminal_size(stream.fileno())
    return size if all(size) else USUAL_TERMINAL


def is_coloured(stream: TextIO) -> bool:
    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return stream.isatty() and not is_plain


def _print(lines: list[str], stream: TextIO) -> None:
    if lines:
        click.echo("\n".join(lines), stream, color=is_coloured(stream))
