"""Finds what slots published before, and pins them to it."""

from collections.abc import Iterator
from dataclasses import dataclass

from trtd.base.concurrency import in_thread
from trtd.base.errors import TrtdError
from trtd.controller import staleness
from trtd.controller.desired import Idle
from trtd.controller.load_tests import LoadTests
from trtd.controller.slot_table import SlotState, SlotTable
from trtd.host.prober import HostProber
from trtd.store.entries import Entries, Entry
from trtd.store.history import History
from trtd.store.records import LearnedProfiles


@dataclass
class Rollback:
    table: SlotTable
    entries: Entries
    history: History
    prober: HostProber
    learned: LearnedProfiles
    load_tests: LoadTests

    def pin_earlier(self, chosen: list[SlotState], force: bool) -> list[SlotState]:
        """All or none, since half a rollback leaves a model's profiles on different weights."""
        chosen = [state for state in chosen if not isinstance(state.desired, Idle)] or chosen
        # What was learned since the update has nothing to go back to, so it goes altogether.
        recent = [s for s in chosen if s.slot.is_learned and not self._older(s)]
        chosen = [state for state in chosen if state not in recent] or chosen
        earlier = {state: self._earlier_entry(state, force) for state in chosen}
        for state in recent:
            self.learned.forget(*state.slot)
        for state, entry in earlier.items():
            self.set_pin(state, entry.id)
            state.forced = None
        return chosen

    def set_pin(self, state: SlotState, entry: str | None) -> None:
        self.table.record(state, pin=entry, was_lost=False)
        self.history.note_pin(state.slot, entry)

    async def restore_lost_pins(self) -> None:
        """A record that was deleted leaves no trace in `engines_dir`, but the history knows."""
        pins = await in_thread(self.history.pins)
        for state in self.table:
            pin, noted = state.record.pin, pins.get(str(state.slot))
            if not pin and state.published and state.published.id == noted:
                self.table.pin_as_lost(state, state.published.id)
            elif pin != noted:
                self.history.note_pin(state.slot, pin)

    def problems(self) -> Iterator[str]:
        for slot in sorted(state.slot for state in self.table if state.record.was_lost):
            yield (
                f"The record of {slot} was damaged or lost, so it is pinned to the engine that it "
                f"holds, in case it was rolled back. Once its model is a good one, run "
                f"`trtd unpin {slot.label}`."
            )

    def _older(self, state: SlotState) -> list[str]:
        """The entries published before the present one, latest first. Rollbacks do not count."""
        events = (e for e in self.history.events(state.slot) if e.kind in ("published", "reused"))
        ids = list(dict.fromkeys(event.entry for event in events if event.entry))
        shown = state.record.pin or (state.published.id if state.published else None)
        return ids[ids.index(shown) + 1 :] if shown in ids else ids

    def _earlier_entry(self, state: SlotState, force: bool) -> Entry:
        older = self._older(state)
        entry = next((e for e in map(self.entries.open, older) if isinstance(e, Entry)), None)
        if not entry and (trouble := self.history.why_unreadable):
            raise TrtdError(
                f"{state.slot}: the history of its engines cannot be opened ({trouble}). "
                "That happens when there is no space in state_dir. Make room, and try again."
            )
        if not entry:
            cause = "is no longer in the store" if older else "is not known"
            raise TrtdError(f"{state.slot}: an earlier engine {cause}. Put the earlier model back.")
        target = self.prober.targets.get(state.slot.target)
        if target and (fault := self.load_tests.fault(entry, target)):
            raise TrtdError(
                f"{state.slot}: the earlier engine fails on this host: {fault.rstrip('.')}. "
                "Put the earlier model back, and run `trtd rebuild`."
            )
        if staleness.is_loadable(entry, target) is False and not force:
            recipe, gpu = entry.manifest.recipe, entry.manifest.built_with.gpu
            raise TrtdError(
                f"{state.slot}: this host cannot load the earlier engine, built with "
                f"{recipe.backend} {recipe.library} for {gpu or 'any GPU'}. "
                "Put the earlier model back, or pass --force."
            )
        return entry
