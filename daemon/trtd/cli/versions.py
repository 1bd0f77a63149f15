"""`history`, `rollback` and `unpin`: a model's versions, and which of them its slots serve."""

import sys
import time
from collections.abc import Iterator, Sequence
from datetime import datetime

import click

from trtd.base.errors import NoDaemon, TrtdError, quoted
from trtd.base.text import escape_controls, plural
from trtd.cli import display
from trtd.cli.connection import START_GRACE, ask_daemon, poll_daemon
from trtd.cli.json_output import json_option, print_json
from trtd.cli.options import config_option, required_selectors, target_option
from trtd.config.schema import Config
from trtd.config.units import format_size
from trtd.control import messages
from trtd.control.client import NotAllowed
from trtd.control.messages import Move, Moves, Selection
from trtd.status.location import locate
from trtd.status.reader import fetch
from trtd.status.report import Report, Row
from trtd.status.versions import VersionSummary, summarise
from trtd.status.wording import short_accuracy
from trtd.store.layout import Layout, Slot
from trtd.store.versions import VersionRecords

POLL = 0.1
_COLUMNS = (
    "VERSION",
    "LABEL",
    "CAME",
    "STATE",
    "PRECISION",
    "SIZE",
    "MEMORY",
    "LATENCY",
    "ACCURACY",
)


@click.command()
@click.argument("model")
@json_option
@target_option
@config_option
def history(model: str, as_json: bool, target: str | None, config_file: str | None) -> None:
    """List a model's versions, newest first. It needs no daemon.

    \b
    Example:
      trtd history vision/resnet50
    """
    config = locate(config_file)
    rows = fetch(config, Selection((model,), target)).engines
    if len(names := sorted({row.model for row in rows})) > 1:
        raise click.UsageError(f'"{model}" could be {quoted(names)}. Name one of those.')
    versions = _versions_of(config, names[0], target)
    if as_json:
        print_json({"model": names[0], "versions": versions})
    else:
        click.echo(escape_controls("\n".join(_lines(versions))))


def _versions_of(config: Config, name: str, target: str | None) -> list[VersionSummary]:
    try:
        return ask_daemon(config, messages.History(name, target), list[VersionSummary])
    except (NoDaemon, NotAllowed):
        pass
    try:
        stored = VersionRecords(Layout.of(config)).of(name)
    except OSError as error:
        raise TrtdError(
            f"Cannot read the history of {name}: {error.strerror}. It is as private as its "
            "models, so run this as trtd's user, or as one who may control the daemon."
        ) from None
    return summarise(stored, target) if stored else []


def _lines(versions: Sequence[VersionSummary]) -> Iterator[str]:
    if not versions:
        yield "No version of it is recorded yet. Start trtd, or run `trtd run --once`."
        return
    table = [_COLUMNS, *map(_cells, versions)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells, version in zip(table, [None, *versions], strict=True):
        yield "  ".join(map(str.ljust, cells, widths)).rstrip()
        if version and version.reason:
            yield f"  {version.reason.splitlines()[0]}"


def _cells(version: VersionSummary) -> tuple[str, ...]:
    memory = [size for size in (version.memory.weights, version.memory.activations) if size]
    return (
        version.version,
        " ".join((version.label or "-").split())[:24],
        f"{datetime.fromisoformat(version.came_at).astimezone():%Y-%m-%d %H:%M}",
        version.state,
        version.precision or "-",
        "-" if version.size is None else format_size(version.size),
        format_size(sum(memory)) if memory else "-",
        str(version.latency or "-"),
        short_accuracy(version.accuracy) if version.accuracy else "-",
    )


@click.command()
@required_selectors
@click.option("--to", metavar="VERSION", help="One that `trtd history` lists, or its label.")
@click.option("--dry-run", is_flag=True, help="Only say what it would do.")
@click.option("--force", is_flag=True, help="Even if it can be neither loaded nor built again.")
@target_option
@config_option
def rollback(
    selectors: tuple[str, ...],
    to: str | None,
    dry_run: bool,
    force: bool,
    target: str | None,
    config_file: str | None,
) -> None:
    """Serve the version before, and pin it. Again goes further back.

    The version that it leaves is rejected: no later rollback takes it, unless --to names it.
    An engine that is gone, or that is for another library, is built again.

    \b
    Example:
      trtd rollback vision/resnet50
      trtd rollback vision/resnet50 --to 2fdc504e80bf --dry-run
    """
    if to is not None and not (to := to.strip()):
        raise click.UsageError("--to is empty. Give it a version that `trtd history` lists.")
    config, selection = locate(config_file), Selection(selectors, target)
    moves = ask_daemon(config, messages.Rollback(selection, force, to, dry_run), Moves).moves
    for move in moves:
        click.echo(escape_controls(_described(move, dry_run)))
    if dry_run:
        return
    rows = _once_in_place(config, selection, {Slot(*m.slot) for m in moves if not m.is_forgotten})
    if unpinned := [row for row in rows if row.state != "pinned"]:
        display.show_rows(unpinned)
        sys.exit(1)
    display.show_rows([row for row in rows if row.error])
    _say(f"Rolled back and pinned {plural(len(rows), 'slot')}. `trtd unpin` lets go.")


def _described(move: Move, dry_run: bool) -> str:
    def verb(word: str) -> str:
        return f"would {word}" if dry_run else f"{word}s"

    def named(version: str, label: str | None) -> str:
        return f"{version} ({label})" if label else version

    slot, taken = Slot(*move.slot), named(*move.takes)
    if move.is_forgotten:
        return f"{slot} {verb('retire')}, since it was learned after {taken}"
    if move.leaves == move.takes:
        return f"{slot} {verb('stay')} at {taken}"
    rebuild = f", built again since {move.rebuild}" if move.rebuild else ""
    left = named(*move.leaves) if move.leaves else "its engine"
    return f"{slot} {verb('leave')} {left} and {verb('take')} {taken}{rebuild}"


def _once_in_place(config: Config, selection: Selection, slots: set[Slot]) -> list[Row]:
    """The daemon carries on if this is interrupted, and after a restart."""
    with display.following() as update:
        while True:
            report = poll_daemon(config, messages.Status(selection), float("inf"), START_GRACE)
            rows = [row for row in report.engines if row.slot in slots]
            pending = [row for row in rows if row.state != "pinned" and not row.is_at_rest]
            if not pending or _cannot_start(report, pending):
                return rows
            update(rows)
            time.sleep(POLL)


def _cannot_start(report: Report, pending: Sequence[Row]) -> bool:
    if is_paused := report.daemon.paused and all(row.state == "queued" for row in pending):
        _say("It is pinned, but builds are paused. Run `trtd resume` to have it built.")
    return is_paused


@click.command()
@required_selectors
@target_option
@config_option
def unpin(selectors: tuple[str, ...], target: str | None, config_file: str | None) -> None:
    """Let pinned slots follow their models again.

    That may be to the version that a rollback left.

    \b
    Example:
      trtd unpin vision/resnet50
    """
    request = messages.Unpin(Selection(selectors, target))
    done = ask_daemon(locate(config_file), request, messages.Unpinned)
    for model, version in done.rejected.items():
        _say(f"{model} follows its files again, and they still hold the rejected {version}.")
    for model in done.held:
        _say(
            f"{model} keeps its engine, since the next version is held. See `trtd status {model}`."
        )
    _say(f"Unpinned {plural(done.slots, 'slot')}.")


def _say(text: str) -> None:
    click.echo(escape_controls(text), err=True)
