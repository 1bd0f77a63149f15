"""Puts an entry in a slot, after a last check of the entry and of the model."""

import asyncio
import contextlib
import time
from dataclasses import dataclass

from trtd.base.concurrency import in_thread
from trtd.base.errors import ModelError
from trtd.base.logs import report_bug
from trtd.builds.job_status import JobStatus
from trtd.controller import interface
from trtd.controller.audiences import Audiences
from trtd.controller.decide import Publish
from trtd.controller.failures import Failures
from trtd.controller.keeper import Keeper
from trtd.controller.outcomes import OnEnd, Outcome
from trtd.controller.recorder import EventRecorder
from trtd.controller.slot_table import SlotState, SlotTable
from trtd.host.prober import HostProber
from trtd.launcher.errors import Crashed, JobError, Superseded, TryLater
from trtd.models.results import ReadResult
from trtd.store import slots
from trtd.store.entries import Damaged, Entries, Entry
from trtd.store.layout import Layout, Slot
from trtd.store.locks import Locks


@dataclass
class Publisher:
    layout: Layout
    entries: Entries
    table: SlotTable
    prober: HostProber
    failures: Failures
    recorder: EventRecorder
    tasks: asyncio.TaskGroup
    on_end: OnEnd
    locks: Locks
    keeper: Keeper

    def start(
        self, state: SlotState, step: Publish, reading: ReadResult | None, audiences: Audiences
    ) -> None:
        """With no `reading`, it is what the slot must serve whatever the model's files hold."""
        state.publishing = True
        self.tasks.create_task(self._run(state, step, reading, audiences))

    async def _run(
        self, state: SlotState, step: Publish, reading: ReadResult | None, audiences: Audiences
    ) -> None:
        outcome: Outcome
        job = JobStatus(started_at=time.monotonic())
        if stopwatch := (state if reading else state.lanes[-1]).stopwatch:
            stopwatch.jobs.add(job)
        try:
            outcome = await self._attempt(state, step.entry, reading, audiences)
            if not outcome:
                self._note_published(state, step, reading)
                audiences.note_in(state)
        except asyncio.CancelledError:
            # The daemon is stopping, but the swap went ahead. A rollback will need its event.
            with contextlib.suppress(OSError):
                if slots.entry_at(self.layout, state.slot) == step.entry.id:
                    self._note_published(state, step, reading)
            raise
        except Exception as error:
            subject = str(state.slot)
            outcome = error if isinstance(error, JobError) else Crashed(report_bug(error, subject))
            self.failures.note(step.id, outcome, time.monotonic())
        finally:
            state.publishing = False
            job.end()
        self.on_end([state], outcome)

    def _note_published(self, state: SlotState, step: Publish, reading: ReadResult | None) -> None:
        left, state.publishing, state.published = state.entry, False, step.entry
        if reading:
            self.table.try_to_record(state, accepted=None, accepted_for=())
        self.failures.forget(step.id)
        self.prober.note_publish(state.slot.target)
        self.recorder.published(state, step.entry, left, is_owed=not reading)

    async def _attempt(
        self, state: SlotState, entry: Entry, reading: ReadResult | None, audiences: Audiences
    ) -> Damaged | None:
        target = self.prober.targets.get(state.slot.target)
        driver = target.driver if target else None
        try:
            if isinstance(found := await in_thread(self.entries.verify_digests, entry), Damaged):
                return found
            if reading:
                await self.keeper.before_publish(state)
            if reading and not await in_thread(reading.is_quiet):
                raise Superseded("the model changed again")
            if not self.locks.are_intact:  # Another daemon may have the folders by now.
                raise TryLater("trtd's folders have been moved or deleted")
            differs = driver and driver != entry.manifest.built_with.driver
            changes = interface.changes(state.entry.manifest, entry.manifest) if state.entry else ()
            self.table.record(
                state,
                driver=(entry.id, driver) if differs else None,
                interface_changes=(entry.id, changes) if changes else None,
                drift=(entry.id, state.drift) if state.drift and reading else None,
            )
            if state.record.pin:  # It may have been built again since.
                self.table.record(state, pin=entry.id)
                self.recorder.history.note_pin(state.slot, entry.id)
            await audiences.open_for(state if reading else state.lanes[-1], entry)
            await in_thread(self._swap, state.slot, entry)
        except ModelError as error:
            raise TryLater(str(error)) from None
        except OSError as error:
            raise TryLater(f"cannot publish it: {error.strerror}") from None
        return None

    def _swap(self, slot: Slot, entry: Entry) -> None:
        # The old entry's grace starts before it is replaced, so that a crash cannot cut it short.
        for id in filter(None, (slots.entry_at(self.layout, slot), entry.id)):
            self.entries.touch(id)
        self.keeper.restart_grace(slot)  # After its engine's, which is the first to be evicted.
        slots.publish(self.layout, slot, entry.id)
