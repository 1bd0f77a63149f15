"""Makes the report, and keeps a copy in `engines_dir` for readers who cannot ask the daemon."""

import asyncio
import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import msgspec
from msgspec import structs

from trtd.backends.readings import Target
from trtd.base import disk
from trtd.base.concurrency import in_thread
from trtd.base.logs import log
from trtd.builds.job_status import JobStatus
from trtd.builds.queue import Queue
from trtd.config.layers import applies
from trtd.config.schema import CurrentConfig
from trtd.config.units import format_duration
from trtd.controller.audit import Auditor
from trtd.controller.garbage_collector import GarbageCollector
from trtd.controller.jobs import Jobs
from trtd.controller.recorder import EventRecorder
from trtd.controller.slot_table import SlotState, SlotTable
from trtd.host.prober import HostProber
from trtd.models.discovery import no_models
from trtd.status.report import (
    DaemonStatus,
    ExportState,
    Report,
    ReportDetail,
    Row,
    SourceStatus,
    TargetStatus,
)
from trtd.status.stored import read_report, settings_digest
from trtd.store.layout import Layout, Slot
from trtd.store.locks import Locks
from trtd.watch.catalogue import Catalogue


@dataclass
class Reporter:
    config: CurrentConfig
    layout: Layout
    table: SlotTable
    catalogue: Catalogue
    prober: HostProber
    queue: Queue
    jobs: Jobs
    recorder: EventRecorder
    auditor: Auditor
    collector: GarbageCollector
    locks: Locks

    def __post_init__(self) -> None:
        self.problem_sources: list[Callable[[], Iterable[str]]] = []
        self.note_sources: list[Callable[[], Iterable[str]]] = []
        self.sources: Callable[[], Iterable[SourceStatus]] = tuple
        self.export_state: Callable[[Slot, str | None], ExportState] = lambda *_: ExportState()
        self._saved: tuple[bytes, disk.Stamp | None] | None = None
        self._has_failed = False
        self._saving = asyncio.Lock()

    def restore_rows(self) -> None:
        """Until a model has been read again, its rows go by what the last daemon said."""
        report = read_report(self.layout)
        if report.detail.settings == settings_digest(self.config()):
            rows = {row.slot: row for row in report.engines}
            for state in self.table:
                state.row = rows.get(state.slot)

    def report(self, states: Iterable[SlotState] | None = None) -> Report:
        chosen = sorted(
            self.table if states is None else states, key=lambda s: (s.slot[1:], s.slot)
        )
        ends = self.jobs.forecast()
        return Report(
            daemon=DaemonStatus(
                True,
                os.getpid(),
                self.queue.paused,
                self.recorder.builds_started,
                self.recorder.cache_hits,
                self.auditor.last_at,
            ),
            targets=tuple(map(_target_status, self.prober.targets.values())),
            engines=tuple(self._row(state, state.row, ends) for state in chosen if state.row),
            problems=tuple(self._problems()),
            notes=tuple(self._notes()),
            sources=tuple(self.sources()),
            detail=ReportDetail(
                settings_digest(self.config()),
                self.prober.files_by_target(),
                bool(self.config().exports),
                self.prober.digests,
                tuple(self._unfit()) if states is None else (),
            ),
        )

    async def save(self) -> None:
        layout = self.layout
        async with self._saving:
            content = msgspec.json.encode(self.report())
            digest = hashlib.sha256(content).digest()
            is_saved = (digest, disk.stamp(layout.report)) == self._saved
            if is_saved or not self.locks.are_intact:
                return
            try:
                await in_thread(
                    disk.replace_file, layout.report, content, layout.scratch, durable=False
                )
                self._saved, self._has_failed = (digest, disk.stamp(layout.report)), False
            except OSError as error:
                if not self._has_failed:
                    log.warning("cannot save the status report", error=str(error))
                self._has_failed = True

    def _row(self, state: SlotState, row: Row, ends: Mapping[JobStatus, float]) -> Row:
        export = self.export_state(row.slot, row.detail.entry)
        if export != row.detail.export:
            row = structs.replace(row, detail=structs.replace(row.detail, export=export))
        if not row.retiring:
            has_work = row.state in ("queued", "waiting") and not row.detail.stuck
            # What it must go on serving comes first.
            for lane in reversed(state.lanes) if has_work or row.detail.busy else ():
                if lane.stopwatch and (job := self.jobs.status_of(lane)):
                    return lane.stopwatch.shown_in(row, job, ends.get(job))
            return row
        if why := self.collector.absences.why_kept(state):
            fate = f"{why}, so it is kept until `trtd gc --retire`"
        else:
            fate = f"it retires after {format_duration(self.config().watch.retire_after)}"
        return structs.replace(row, reason=f"{row.reason}; {fate}")

    def _unfit(self) -> Iterable[tuple[str, str]]:
        for row in filter(None, (state.row for state in self.table.everything())):
            if row.detail.is_unfit and row.detail.entry:
                yield row.target, row.detail.entry

    def _problems(self) -> Iterable[str]:
        listing = self.catalogue.listing
        if "" in listing.unseen:
            yield listing.unseen[""]
        elif not listing.models and not self.config().sources:
            yield no_models(self.config(), listing)
        for source in self.problem_sources:
            yield from source()

    def _notes(self) -> Iterable[str]:
        # A folder such as lost+found is no fault. Any slot that it does affect says so itself.
        unseen = self.catalogue.listing.unseen
        yield from dict.fromkeys(why for folder, why in unseen.items() if folder)
        models = self.catalogue.listing.models.values()
        for override in self.config().overrides:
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
