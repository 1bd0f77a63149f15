"""Every slot, as the daemon knows it, kept in step with the links and records on disk."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import structs

from trtd.base.audience import Audience
from trtd.base.logs import log
from trtd.builds.job_status import JobStatus
from trtd.builds.spec import BuildSpec
from trtd.builds.stopwatch import Stopwatch
from trtd.controller import staleness
from trtd.controller.decide import Action, NoOp
from trtd.controller.desired import DesiredState, Removed, Unread
from trtd.status.report import Row
from trtd.store import slots
from trtd.store.entries import Damaged, Entries, Entry
from trtd.store.layout import Layout, Slot
from trtd.store.records import Drift, Records, SlotRecord
from trtd.store.versions import Source


class ForcedRebuild(NamedTuple):
    """A rebuild that was asked for. It lapses when the recipe changes."""

    key: str
    past: frozenset[str]  # The entries that were stored at the time.
    retune: bool


@dataclass(eq=False)
class SlotState:
    slot: Slot
    record: SlotRecord
    published: Entry | Damaged | None = None
    desired: DesiredState = Unread("starting")  # noqa: RUF009  (frozen)
    action: Action = NoOp()  # noqa: RUF009
    row: Row | None = None
    cause: str | None = None  # Why it needs work.
    candidate: str | None = None  # The entry that satisfies its spec.
    drift: Drift | None = None  # Of the candidate, until it is published.
    forced: ForcedRebuild | None = None
    cancelled: str | None = None  # The key whose build was cancelled.
    analysis: JobStatus | None = None  # Of its shapes.
    stopwatch: Stopwatch | None = None  # From its first job to its publish.
    publishing: bool = False
    audience: Audience | None = None  # Who may read its exports, once that is known.
    pieces: tuple["SlotState", ...] = ()  # The hidden slots that its partitioned entry needs.
    # The same slot, wanting the version that it must go on serving. See `served.py`.
    served: "SlotState | None" = None
    # These are set only in such a state.
    is_served: bool = False
    source: Source | None = None  # That its spec is made from.
    pin: str | None = None  # An entry that is taken as it is, since it cannot be built or checked.

    @property
    def lanes(self) -> tuple["SlotState", ...]:
        return (self, self.served) if self.served else (self,)

    def want(self, desired: DesiredState) -> None:
        self.desired = desired
        if isinstance(desired, BuildSpec):
            if self.forced and self.forced.key != desired.key:
                self.forced = None
            if self.cancelled != desired.key:
                self.cancelled = None

    @property
    def spec(self) -> BuildSpec | None:
        return self.desired if isinstance(self.desired, BuildSpec) else None

    @property
    def entry(self) -> Entry | None:
        return self.published if isinstance(self.published, Entry) else None

    @property
    def is_occupied(self) -> bool:
        """It has something to retire."""
        return bool(self.published or self.record.pin or self.record.only_exported)

    @property
    def is_retiring(self) -> bool:
        return isinstance(self.desired, Removed) and not self.record.pin

    @property
    def interface_changes(self) -> tuple[str, ...]:
        """How the published entry differs from the one that it replaced."""
        id, changes = self.record.interface_changes or (None, ())
        return changes if self.published and self.published.id == id else ()

    @property
    def published_drift(self) -> Drift | None:
        """Of the published entry, from the one that it replaced."""
        id, drift = self.record.drift or (None, None)
        return drift if self.published and self.published.id == id else None

    @property
    def key(self) -> str | None:
        """The wanted key, or failing that the published one."""
        if self.spec:
            return self.spec.key
        return self.entry.manifest.key if self.entry else None


OnDisk = dict[Slot, Entry | Damaged | None]


class SlotTable:
    def __init__(
        self, layout: Layout, entries: Entries, records: Records, on_change: Callable[[str], None]
    ) -> None:
        self._on_change = on_change
        self._layout = layout
        self._entries = entries
        self._records = records
        self._by_model: defaultdict[str, dict[Slot, SlotState]] = defaultdict(dict)
        readable = records.slots()
        for slot, record in readable.items():
            self.state(slot).record = record
        for slot, id in records.damaged_slots(readable).items():
            self.pin_as_lost(self.state(slot), id)

    def __iter__(self) -> Iterator[SlotState]:
        """The slots that users see. Those of pieces are hidden."""
        return iter([state for state in self.everything() if not state.slot.is_piece])

    def everything(self) -> list[SlotState]:
        return [state for states in self._by_model.values() for state in states.values()]

    def models(self) -> list[str]:
        return list(self._by_model)

    def of_model(self, name: str) -> dict[Slot, SlotState]:
        return {slot: s for slot, s in self._by_model.get(name, {}).items() if not slot.is_piece}

    def pieces_of(self, name: str) -> dict[Slot, SlotState]:
        return {slot: s for slot, s in self._by_model.get(name, {}).items() if slot.is_piece}

    def state(self, slot: Slot) -> SlotState:
        states = self._by_model[slot.owner]
        if slot not in states:
            states[slot] = SlotState(slot, SlotRecord(slot))
        return states[slot]

    def drop(self, state: SlotState) -> None:
        self.try_to_record(state, **structs.asdict(SlotRecord(state.slot)))
        del self._by_model[state.slot.owner][state.slot]
        if not self._by_model[state.slot.owner]:
            del self._by_model[state.slot.owner]

    def keep_for_export(self, slot: Slot) -> None:
        """Bring back a slot of which only an export is left, so that it retires like any other."""
        self.try_to_record(self.state(slot), only_exported=True)
        self._on_change(slot.model)

    def set_desired(self, state: SlotState, desired: DesiredState) -> None:
        state.want(desired)
        if isinstance(desired, BuildSpec):
            entry, driver = state.entry, desired.target.driver
            # A first driver is no change, but record it so that the next one is.
            if entry and driver and not staleness.driver_of(entry, state.record):
                self.try_to_record(state, driver=(entry.id, driver))
        if not isinstance(desired, Removed | Unread):
            self.try_to_record(state, removed_at=None, only_exported=False)

    def mark_damaged(self, damaged: Damaged) -> None:
        for state in self.everything():
            if state.entry and state.entry.id == damaged.id:
                log.warning("stale", slot=str(state.slot), reason=damaged.reason)
                state.published = damaged
                self._on_change(state.slot.model)

    def pin_as_lost(self, state: SlotState, entry: str) -> None:
        """Its lost record may have held a pin, and following the model would undo a rollback."""
        state.record = structs.replace(state.record, pin=entry, was_lost=True)

    def record(self, state: SlotState, **changes: object) -> None:
        if (record := structs.replace(state.record, **changes)) != state.record:
            self._records.save_slot(record)
            state.record = record

    def try_to_record(self, state: SlotState, **changes: object) -> None:
        """For facts that are worked out again if they are lost."""
        try:
            self.record(state, **changes)
        except OSError as error:
            state.record = structs.replace(state.record, **changes)
            log.warning("cannot save a slot's record", slot=str(state.slot), error=str(error))

    def save_all_records(self) -> None:
        for state in self.everything():
            if state.record != SlotRecord(state.slot):
                self._records.save_slot(state.record)

    def read_disk(self, before: OnDisk) -> OnDisk:
        """What every link leads to. Safe in a thread; a slot that cannot be read is left out.

        What is as it was `before` is given as that object, or each entry would be held twice.
        """
        found: OnDisk = {}
        opened: dict[str, Entry | Damaged] = {}
        for slot, id in slots.published(self._layout).items():
            try:
                entry, earlier = opened.get(id) or self._entries.open(id), before.get(slot)
                found[slot] = opened[id] = earlier if earlier and earlier == entry else entry
            except OSError as error:
                found[slot] = None
                log.warning("cannot read an entry", slot=str(slot), error=str(error))
        return found

    def merge(self, found: OnDisk, before: OnDisk) -> None:
        """`before` is what each slot held when the reading began; later publishes win."""
        for slot in found.keys() | before.keys():
            state = self._by_model.get(slot.owner, {}).get(slot)
            if slot in before and not state:
                continue
            state = state or self.state(slot)
            unreadable = slot in found and found[slot] is None
            if not unreadable and not state.publishing and state.published is before.get(slot):
                state.published = found.get(slot)
