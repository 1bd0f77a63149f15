"""Commands that tell the running daemon to do one thing."""

import sys
import time

import click

from trtd.base.text import escape_controls, plural
from trtd.cli import display
from trtd.cli.connection import ask_daemon
from trtd.cli.options import config_option, required_selectors, target_option
from trtd.config.schema import Config
from trtd.config.units import format_size
from trtd.control import messages
from trtd.control.client import NotListening
from trtd.control.messages import Accept, Selection
from trtd.status.location import locate, located
from trtd.status.reader import fetch
from trtd.status.report import Report, Row

POLL = 0.1
READING_TIMEOUT = 10.0


def _tell(config_file: str | None, request: messages.Request) -> Report:
    return ask_daemon(locate(config_file), request, Report)


def _say(text: str) -> None:
    click.echo(escape_controls(text), err=True)


@click.command()
@click.option("--deep", is_flag=True, help="Also check digests, and load each engine if possible.")
@config_option
def audit(deep: bool, config_file: str | None) -> None:
    """Check every engine against this host now. Exits 1 if any is stale.

    Stale engines are rebuilt in the background, and stay published meanwhile.

    \b
    Example:
      trtd audit --deep
    """
    report = _tell(config_file, messages.Audit(deep))
    published = [row for row in report.wanted if row.path]
    stale = [row for row in published if row.is_stale]
    problems = [target.problem for target in report.targets if target.problem]
    display.show_rows(stale, problems)
    _say(f"Audited {plural(len(published), 'slot')}: {len(stale)} stale.")
    sys.exit(1 if stale or problems else 0)


@click.command()
@required_selectors
@target_option
@config_option
def cancel(selectors: tuple[str, ...], target: str | None, config_file: str | None) -> None:
    """Stop queued and running builds.

    They stay cancelled until the model changes or you rebuild it.

    \b
    Example:
      trtd cancel 'llm/*'
    """
    report = _tell(config_file, messages.Cancel(Selection(selectors, target)))
    count = len(report.engines)
    _say(f"Cancelled the work on {plural(count, 'slot')}." if count else "Nothing is being built.")


@click.command()
@config_option
def pause(config_file: str | None) -> None:
    """Start no more builds, even after a restart. Running ones finish.

    \b
    Example:
      trtd pause
    """
    _tell(config_file, messages.Pause(paused=True))
    _say("Paused. `trtd resume` lets builds start again.")


@click.command()
@config_option
def resume(config_file: str | None) -> None:
    """Let builds start again after a pause.

    \b
    Example:
      trtd resume
    """
    _tell(config_file, messages.Pause(paused=False))
    _say("Resumed.")


@click.command()
@config_option
def reload(config_file: str | None) -> None:
    """Apply the configuration file again. A bad one is refused.

    \b
    Example:
      trtd reload
    """
    # The daemon will say what is wrong with the file.
    ask_daemon(locate(config_file, warn=False), messages.Reload(), Report)
    _say("Reloaded.")


@click.command()
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@click.option("--retire", is_flag=True, help="Retire the slots of removed models now.")
@config_option
def gc(dry_run: bool, retire: bool, config_file: str | None) -> None:
    """Free disk space now.

    It retires the slots that are due, and evicts down to store.max_size, or further if
    the disk has too little room for a build. It needs no daemon.

    \b
    Example:
      trtd gc --retire --dry-run
    """
    config, request = locate(config_file), messages.Collect(dry_run, retire)
    try:
        done = ask_daemon(config, request, messages.Collected)
    except NotListening:
        from trtd.cli import once

        done = once.collect(located(config_file), config, request)
    for slot in done.retired:
        click.echo(escape_controls(f"{'would retire' if dry_run else 'retired'} {slot}"))
    click.echo(
        f"{'would evict' if dry_run else 'evicted'} {plural(done.evicted, 'engine')} "
        f"({format_size(done.freed)}), leaving {format_size(done.size)} "
        f"of {format_size(done.max_size)}"
    )


@click.command()
@required_selectors
@target_option
@config_option
def accept(selectors: tuple[str, ...], target: str | None, config_file: str | None) -> None:
    """Publish a held version.

    A version is held if it changes inputs or outputs, narrows a chosen range, drifts too far or
    fails before_publish. This accepts only what `status` shows as held. It needs no daemon.

    \b
    Example:
      trtd accept vision/resnet50
    """
    config, selection = locate(config_file), Selection(selectors, target)
    shown = _once_read(config, selection)
    if not (versions := {row.model: row.detail.held for row in shown if row.detail.held}):
        pending = [row for row in shown if not row.is_good]
        display.show_rows(pending)
        hint = " A version is held only once it has been built." if pending else ""
        _say(f"Nothing is held.{hint}")
        sys.exit(1 if pending else 0)
    kinds: dict[str, list[str]] = {
        model: sorted({kind for row in shown if row.model == model for kind in row.held_for})
        for model in versions
    }
    request = Accept(selection, versions, kinds)
    try:
        report = ask_daemon(config, request, Report)
    except NotListening:
        from trtd.cli import once

        report = once.accept(located(config_file), config, request)
    if refused := [row for row in report.wanted if row.held or row.state == "failed"]:
        display.show_rows(refused)
        sys.exit(1)
    held = [row for row in shown if row.held]
    for change in dict.fromkeys(f"{r.model}: {each}" for r in held for each in r.interface_changes):
        _say(change)
    _say(f"Accepted {plural(len(held), 'slot')}.")


def _once_read(config: Config, selection: Selection) -> list[Row]:
    """A daemon that has just started shows no hold until it has read the model again."""
    deadline = time.monotonic() + READING_TIMEOUT
    while True:
        report = fetch(config, selection)
        is_reading = any(row.state == "waiting" and not row.is_at_rest for row in report.wanted)
        if not (is_reading and report.daemon.running) or time.monotonic() >= deadline:
            return report.wanted
        time.sleep(POLL)
