"""Follows slots until they are done, cannot be, or time is up."""

import sys
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from trtd.base.console import warn
from trtd.base.errors import TrtdError
from trtd.cli import display
from trtd.control.client import NoAnswer
from trtd.status.report import Report, Row, lost_file
from trtd.store.layout import Slot

POLL = 0.05


@dataclass(frozen=True)
class Goal:
    usable: bool = False
    exported: bool = False

    def is_met(self, row: Row, report: Report) -> bool:
        return self._has_engine(row) and not self._lacks_export(row, report)

    def is_hopeless(self, row: Row) -> bool:
        if self._has_engine(row):
            return row.detail.export.is_refused
        # An engine that is only not known to load may become ready when a failed probe recovers.
        cannot_load = row.state in ("pinned", "ready") and row.loadable is False
        return row.state == "failed" or row.held or cannot_load

    def export_problems(self, rows: Collection[Row]) -> list[str]:
        problems = (_export_problem(row) for row in rows if self.exported)
        return list(dict.fromkeys(filter(None, problems)))

    def only_lacking_exports(self, rows: Collection[Row]) -> list[Row]:
        return list(filter(self._has_engine, rows))

    def _has_engine(self, row: Row) -> bool:
        return bool(row.loadable) or row.detail.idle if self.usable else row.is_good

    def _lacks_export(self, row: Row, report: Report) -> bool:
        if not (self.exported and report.detail.has_exports) or row.detail.idle:
            return False
        return not row.detail.export.is_done or bool(lost_file(row.detail.export))


def _export_problem(row: Row) -> str | None:
    if lost := lost_file(row.detail.export):
        return f"{lost} is gone or damaged. A running trtd writes it again."
    return row.detail.export.problem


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
            rows = [row for row in report.wanted if among is None or row.slot in among]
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
        built = goal.only_lacking_exports(shown)
        problems = goal.export_problems(built)
        problems = problems or [f"{row.slot.label} is not exported yet." for row in built[:20]]
        unbuilt = [row for row in shown if row not in built]
        display.show_rows(unbuilt, problems if hopeless else [ending, *problems])
        sys.exit(1)
