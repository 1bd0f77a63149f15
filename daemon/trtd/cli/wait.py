"""`wait` and `rebuild`: commands that follow slots until they are ready."""

import sys
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import click

from trtd.base.console import warn
from trtd.base.errors import TrtdError
from trtd.base.text import plural
from trtd.cli import display
from trtd.cli.connection import (
    START_GRACE,
    ask_daemon,
    deadline_after,
    locate_starting,
    poll_daemon,
)
from trtd.cli.options import (
    config_option,
    engines_option,
    optional_selectors,
    target_option,
    timeout_option,
)
from trtd.control.client import NoAnswer
from trtd.control.messages import Rebuild, Selection, Status
from trtd.models.discovery import not_fetched
from trtd.status.location import folder_alone, locate
from trtd.status.reader import fetch
from trtd.status.report import Report, Row, lost_file
from trtd.status.selection import NoMatch, may_be_under
from trtd.store.layout import Slot

FOLDER_POLL = 0.15
# However short the time-out, a daemon that is at work gets this long to scan and probe.
FIRST_LOOK = 5.0
POLL = 0.05


@dataclass(frozen=True)
class Goal:
    usable: bool = False
    exported: bool = False
    is_named: bool = True  # Otherwise it is for whatever models there are.

    def rows_of(self, report: Report) -> list[Row]:
        """A server cannot yet depend on a slot, or an unnamed model, whose first engine is held."""
        if not self.usable:
            return report.wanted
        rows = report.offered
        return [row for row in rows if self.is_named or row.path or not row.held] or rows

    def is_met(self, row: Row, report: Report) -> bool:
        return self.has_engine(row) and not self._lacks_export(row, report)

    def is_hopeless(self, row: Row) -> bool:
        if self.has_engine(row):
            return row.detail.export.is_refused
        if row.detail.busy:
            return False
        # An engine that is only not known to load may become ready when a failed probe recovers.
        cannot_load = row.state in ("pinned", "ready") and row.loadable is False
        is_behind = (row.kept_back or bool(row.error)) and row.is_at_rest
        is_behind = is_behind and not (self.usable and row.loadable is None)
        return row.state == "failed" or row.held or cannot_load or is_behind

    def export_problems(self, rows: Collection[Row]) -> list[str]:
        problems = (_export_problem(row) for row in rows if self.exported)
        return list(dict.fromkeys(filter(None, problems)))

    def has_engine(self, row: Row) -> bool:
        return bool(row.loadable) or row.detail.idle if self.usable else row.is_good

    def _lacks_export(self, row: Row, report: Report) -> bool:
        if not (self.exported and report.detail.has_exports) or row.detail.idle:
            return False
        return not row.detail.export.is_done or bool(lost_file(row.detail.export))


def _export_problem(row: Row) -> str | None:
    if lost := lost_file(row.detail.export):
        return f"{lost} is gone or damaged. A running trtd writes it again."
    return row.detail.export.problem


@click.command()
@optional_selectors
@timeout_option
@click.option("--usable", is_flag=True, help="Accept stale engines, if this host can load them.")
@click.option("--exported", is_flag=True, help="Also wait until every export has them.")
@target_option
@engines_option
@config_option
def wait(
    selectors: tuple[str, ...],
    timeout: float | None,
    usable: bool,
    exported: bool,
    target: str | None,
    engines: str | None,
    config_file: str | None,
) -> None:
    """Wait until the engines are current. Exits 1 if one fails or is held.

    It looks at the models and the host first, and waits for a daemon that is starting.
    With only --engines it watches that folder, and also waits for a model that is not there yet.

    \b
    Example:
      cp bert.onnx /srv/models/ && trtd wait bert --timeout 30m
      trtd wait bert --engines /engines
    """
    deadline, selection = deadline_after(timeout), Selection(selectors, target)
    goal = Goal(usable, exported, is_named=bool(selectors))
    if folder := folder_alone(config_file, engines):
        _wait_in_folder(partial(fetch, folder, selection), selectors, goal, deadline)
        return
    config = locate_starting(config_file, engines, deadline)
    report = ask_daemon(config, Status(selection, refresh=True), Report, deadline, FIRST_LOOK)
    if not report.wanted:
        raise TrtdError(_why_nothing(report))
    poll = partial(poll_daemon, config, Status(selection), deadline, START_GRACE)
    follow(report, poll, goal, deadline)


def _wait_in_folder(
    read: Callable[[], Report], selectors: Sequence[str], goal: Goal, deadline: float
) -> None:
    """An init container may start before the daemon, and before its model has arrived."""
    said = None

    def poll() -> Report:
        time.sleep(FOLDER_POLL)
        return read()

    while True:
        try:
            report = read()
            awaited = [name for name in report.unfetched if may_be_under(selectors, name)]
            if report.wanted and not awaited:
                break
            lack = " ".join((*map(not_fetched, awaited), *report.problems)) or _why_nothing(report)
        except NoMatch as error:
            lack = str(error)
        if time.monotonic() >= deadline:
            raise TrtdError(f"Timed out. {lack}")
        if lack != said:
            said = lack
            warn(f"still waiting. {lack}")
        time.sleep(FOLDER_POLL)
    if not report.daemon.running and not all(goal.is_met(row, report) for row in report.wanted):
        warn("no daemon is seen to be running on that folder. Start one with `trtd run`.")
    follow(report, poll, goal, deadline)


def _why_nothing(report: Report) -> str:
    lack = "The model was removed. Put it back." if report.engines else "There are no slots."
    return " ".join(report.problems) or lack


@click.command()
@optional_selectors
@click.option("--all", "every", is_flag=True, help="Every slot.")
@click.option("--stale", is_flag=True, help="Slots that serve a stale engine.")
@click.option("--failed", is_flag=True, help="Slots that failed.")
@click.option("--retune", is_flag=True, help="Time every kernel again, ignoring saved timings.")
@click.option("--wait", "waits", is_flag=True, help="Wait until the new engines are published.")
@timeout_option
@target_option
@config_option
def rebuild(
    selectors: tuple[str, ...],
    every: bool,
    stale: bool,
    failed: bool,
    retune: bool,
    waits: bool,
    timeout: float | None,
    target: str | None,
    config_file: str | None,
) -> None:
    """Build again, even what is stored, ahead of the queue.

    \b
    Example:
      trtd rebuild vision/resnet50@small --wait
    """
    flags = every + stale + failed
    if flags > 1 or (every and selectors) or not (selectors or flags):
        raise click.UsageError("Say what to rebuild: SEL, or one of --all, --stale and --failed.")
    if timeout is not None and not waits:
        raise click.UsageError("--timeout goes with --wait.")
    config, selection = locate(config_file), Selection(selectors, target)
    only: Literal["stale", "failed"] = "stale" if stale else "failed"
    request = Rebuild(selection, only if stale or failed else None, retune)
    deadline = deadline_after(timeout)
    report = ask_daemon(config, request, Report, deadline, FIRST_LOOK)
    if waits:
        slots = {row.slot for row in report.engines}
        # No grace for a restart, which forgets a rebuild that was asked for.
        poll = partial(poll_daemon, config, Status(selection), deadline, 0.0)
        follow(report, poll, Goal(), deadline, slots)
        click.echo(f"Rebuilt {plural(len(slots), 'slot')}.", err=True)
        return
    unbuildable = [row for row in report.engines if row.state == "failed"]
    click.echo(f"Rebuilding {plural(len(report.engines) - len(unbuildable), 'slot')}.", err=True)
    # Nothing can be built until these are fixed, which "Rebuilding" alone would hide.
    problems = [target.problem for target in report.targets if target.problem]
    display.show_rows(unbuildable, problems)
    if unbuildable:
        sys.exit(1)


def follow(
    report: Report,
    poll: Callable[[], Report],
    goal: Goal,
    deadline: float,
    among: Collection[Slot] | None = None,
) -> None:
    announced: set[Slot] = set()
    warned: set[str] = set()
    ending = "Timed out."
    with display.following() as update:
        while True:
            for problem in {t.problem for t in report.targets if t.problem} - warned:
                warned.add(problem)
                warn(problem)
            rows = goal.rows_of(report)
            rows = [
                row for row in rows if among is None or row.slot in among or row.slot.whole in among
            ]
            pending = [row for row in rows if not goal.is_met(row, report)]
            hopeless = list(filter(goal.is_hopeless, pending))
            if not pending or hopeless or time.monotonic() >= deadline:
                break
            update(rows)
            for problem in set(goal.export_problems(pending)) - warned:
                warned.add(problem)
                warn(problem)
            if stuck := [row for row in pending if row.detail.stuck and row.slot not in announced]:
                announced |= {row.slot for row in stuck}
                display.show_rows([] if display.can_redraw(sys.stderr) else stuck)
            time.sleep(POLL + len(rows) / 2000)
            try:
                report = poll()
            except NoAnswer as silence:
                ending = str(silence)
                break
    if not rows and among != set():
        raise TrtdError("The model was removed while trtd waited for it.")
    if shown := hopeless or pending:
        built = list(filter(goal.has_engine, shown))
        problems = goal.export_problems(built)
        problems = problems or [f"{row.slot.label} is not exported yet." for row in built[:20]]
        unbuilt = [row for row in shown if row not in built]
        display.show_rows(unbuilt, problems if hopeless else [ending, *problems])
        sys.exit(1)
