"""Makes the report, and keeps a copy in `engines_dir` for readers who cannot ask the daemon."""

import asyncio
import os
from collections.abc import Callable, Iterable

import msgspec
from msgspec import structs

from trtd import disk
from trtd.concurrency import in_thread
from trtd.config.layering import applies
from trtd.config.units import format_duration
from trtd.host.readings import Target
from trtd.logs import log
from trtd.models.finding import no_models
from trtd.service.audit import Auditor
from trtd.service.board import SlotState
from trtd.service.housekeeping import Housekeeper
from trtd.service.parts import Parts
from trtd.service.reconciler import Reconciler
from trtd.service.rows import with_progress
from trtd.status.report import DaemonStatus, Report, ReportDetail, Row, TargetStatus
from trtd.status.stored import read_report, settings_digest


class Reporter:
    def __init__(
        self, parts: Parts, reconciler: Reconciler, auditor: Auditor, housekeeper: Housekeeper
    ) -> None:
        self.problem_sources: list[Callable[[], Iterable[str]]] = []
        self.note_sources: list[Callable[[], Iterable[str]]] = []
        self._parts = parts
        self._jobs = reconciler.jobs
        self._auditor = auditor
        self._housekeeper = housekeeper
        self._saved = b""
        self._saving = asyncio.Lock()

    def recall(self) -> None:
        """Until a model has been read again, its rows go by what the last daemon said."""
        report = read_report(self._parts.layout)
        if report.detail.settings == settings_digest(self._parts.config):
            rows = {row.slot: row for row in report.engines}
            for state in self._parts.board:
                state.row = rows.get(state.slot)

    def report(self, states: Iterable[SlotState] | None = None) -> Report:
        parts = self._parts
        chosen = sorted(
            parts.board if states is None else states, key=lambda s: (s.slot[1:], s.slot)
        )
        return Report(
            daemon=DaemonStatus(
                True,
                os.getpid(),
                parts.queue.paused,
                parts.journal.builds_started,
                parts.journal.cache_hits,
                self._auditor.last_at,
            ),
            targets=tuple(map(_target_status, parts.survey.targets.values())),
            engines=tuple(self._row(state, state.row) for state in chosen if state.row),
            problems=tuple(self._problems()),
            notes=tuple(self._notes()),
            detail=ReportDetail(settings_digest(parts.config), parts.survey.files_by_target()),
        )

    async def run(self) -> None:
        await self._parts.report_bell.answer_with(self.save)

    async def save(self) -> None:
        layout = self._parts.layout
        async with self._saving:
            content = msgspec.json.encode(self.report())
            if content == self._saved and layout.report.exists():
                return
            try:
                await in_thread(
                    disk.replace_file, layout.report, content, layout.scratch, durable=False
                )
                self._saved = content
            except OSError as error:
                log.warning("cannot save the status report", error=str(error))

    def _row(self, state: SlotState, row: Row) -> Row:
        if not row.retiring:
            return with_progress(row, self._jobs.ticket_of(state))
        if why := self._housekeeper.why_kept(state):
            fate = f"{why}, so it is kept until `trtd gc --retire`"
        else:
            fate = f"it retires after {format_duration(self._parts.config.watch.retire_after)}"
        return structs.replace(row, reason=f"{row.reason}; {fate}")

    def _problems(self) -> Iterable[str]:
        listing = self._parts.catalogue.listing
        if "" in listing.unseen:
            yield listing.unseen[""]
        elif not listing.models:
            yield no_models(self._parts.config)
        for source in self.problem_sources:
            yield from source()

    def _notes(self) -> Iterable[str]:
        # A folder such as lost+found is no fault. Any slot that it does affect says so itself.
        unseen = self._parts.catalogue.listing.unseen
        yield from dict.fromkeys(why for folder, why in unseen.items() if folder)
        models = self._parts.catalogue.listing.models.values()
        for override in self._parts.config.overrides:
            if not any(applies(override, found.stem) for found in models):
                yield f'The override for "{override.match}" matches no model.'
        for source in self.note_sources:
            yield from source()


def _target_status(target: Target) -> TargetStatus:
    configured = None if target.config.backend == "auto" else target.config.backend
    return TargetStatus(
        target.name,
        target.library.backend if target.library else configured,
        target.library.version if target.library else None,
        target.driver,
        target.gpu_name,
        target.problem,
        target.notes,
    )
