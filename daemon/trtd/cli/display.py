"""Prints reports: fitted to a terminal and kept up to date there, and plain when piped."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import click
import msgspec
from rich.console import Console, Group
from rich.live import Live

from trtd.cli.tables import paragraph, status_lines, summary, table
from trtd.status.report import Report, Row

# Beyond this many slots a terminal gets a selection, and a count of the rest.
MOST_ROWS = 20
PIPE_WIDTH = 10_000


def show(report: Report, everything: bool = False) -> None:
    console = Console(highlight=False)
    most = MOST_ROWS if console.is_terminal and not everything else None
    for line in status_lines(report, _width(console), most):
        console.print(line, soft_wrap=True)


def show_rows(rows: Sequence[Row], problems: Iterable[str] = ()) -> None:
    """On standard error, for a command that did not get what it waited for."""
    console = Console(stderr=True, highlight=False)
    width = _width(console)
    lines = [line for problem in problems for line in paragraph(problem, width, "red", indent=0)]
    for line in lines + table(rows, width, MOST_ROWS):
        console.print(line, soft_wrap=True)


@contextlib.contextmanager
def watching(as_json: bool) -> Iterator[Callable[[Report], None]]:
    console = Console(highlight=False)
    if console.is_terminal and not as_json:
        with Live(console=console, auto_refresh=False, vertical_overflow="ellipsis") as live:
            yield lambda report: live.update(_fitted(report, console), refresh=True)
        return
    last = None

    def print_if_changed(report: Report) -> None:
        nonlocal last
        if report == last:
            return
        last = report
        if as_json:
            click.echo(msgspec.json.encode(report.public()))
        else:
            show(report)

    yield print_if_changed


@contextlib.contextmanager
def following() -> Iterator[Callable[[Sequence[Row]], None]]:
    """Shows the work in hand while a command waits, if standard error is a terminal."""
    console = Console(stderr=True, highlight=False)
    if not console.is_terminal:
        yield lambda rows: None
        return
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:

        def update(rows: Sequence[Row]) -> None:
            busy = [row for row in rows if not row.is_at_rest]
            lines = table(busy, console.width, max(1, console.height // 4))
            live.update(Group(*lines, summary(rows)), refresh=True)

        yield update


def _width(console: Console) -> int:
    return console.width if console.is_terminal else PIPE_WIDTH


def _fitted(report: Report, console: Console) -> Group:
    for most in range(console.height, 0, -1):
        if len(lines := status_lines(report, console.width, most)) < console.height:
            break
    return Group(*lines)
