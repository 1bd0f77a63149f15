"""A read-only view of the slots and their events, for hooks and exporters."""

import os
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from trtd.base.audience import PRIVATE, Audience
from trtd.builds.runner import Runner
from trtd.controller.decide import Fail, NoOp
from trtd.controller.desired import DesiredState, Outgoing, Unread
from trtd.controller.recorder import EventRecorder, Listener
from trtd.controller.slot_table import SlotState, SlotTable
from trtd.store.entries import Entry
from trtd.store.events import Event
from trtd.store.layout import Slot


class Publication(NamedTuple):
    slot: Slot
    entry: Entry
    # Tells this publish from an earlier one of the same entry, by its link's time. The link's
    # inode is left out: it is soon reused, and a restored backup would change it.
    mark: str
    audience: Audience = PRIVATE  # Of what is written for it. Each export works out its own.


@dataclass(frozen=True)
class SlotView:
    slot: Slot
    entry: Entry | None
    publication: Publication | None  # None without an intact entry, and during a publish.
    pin: str | None
    failure: str | None
    is_up_to_date: bool
    is_retiring: bool  # Or about to, so that its successor may have its name.
    is_unread: bool
    desired: DesiredState
    audience: Audience | None


class PublishedSlots:
    def __init__(self, table: SlotTable, recorder: EventRecorder, runner: Runner) -> None:
        self.runner = runner  # For a question about a published engine's model.
        self._table = table
        self._recorder = recorder
        self._layout = runner.layout
        self._known = WeakKeyDictionary[SlotState, Publication]()

    def all(self) -> list[SlotView]:
        return [self._view(state) for state in self._table]

    def get(self, slot: Slot) -> SlotView | None:
        state = self._table.of_model(slot.model).get(slot)
        return self._view(state) if state else None

    def subscribe(self, listener: Listener) -> None:
        self._recorder.listeners.append(listener)

    def last_event(self, slot: Slot) -> Event | None:
        return next(iter(self._recorder.history.events(slot)), None)

    def keep_until_retired(self, slot: Slot) -> None:
        """For an exported slot that is gone. If it was only lost, it has yet to pass the guards."""
        event = self.last_event(slot)
        if not event or event.kind != "retired":
            self._table.keep_for_export(slot)

    def _view(self, state: SlotState) -> SlotView:
        actions = [lane.action for lane in state.lanes]
        return SlotView(
            state.slot,
            state.entry,
            self._publication(state),
            state.record.pin,
            failure=next((each.message for each in actions if isinstance(each, Fail)), None),
            is_up_to_date=all(isinstance(each, NoOp) for each in actions),
            is_retiring=state.is_retiring or isinstance(state.desired, Outgoing),
            is_unread=isinstance(state.desired, Unread),
            desired=state.served.desired if state.served and state.served.source else state.desired,
            audience=state.audience,
        )

    def _publication(self, state: SlotState) -> Publication | None:
        slot, entry = state.slot, state.entry
        if not entry or state.publishing:
            return None
        # Each publish stores a new Entry object, so an unchanged slot costs no system call.
        if (known := self._known.get(state)) and known.entry is entry:
            return known
        try:
            linked_at = os.lstat(self._layout.link(slot)).st_mtime_ns
        except OSError:
            return None
        self._known[state] = Publication(slot, entry, f"{entry.id}@{linked_at}")
        return self._known[state]
