"""Gathers what `decide` needs to know of a slot, from memory and from the store."""

import datetime
from collections.abc import Mapping
from dataclasses import dataclass

from trtd.config.schema import Config
from trtd.recipes.orders import Order
from trtd.service import staleness
from trtd.service.board import SlotState
from trtd.service.decide import Failure, View
from trtd.service.load_tests import LoadTests
from trtd.store.entries import Damaged, Entries, Entry
from trtd.store.records import SlotRecord

ASKED_FOR = "a rebuild was asked for"


@dataclass(frozen=True)
class Sight:
    view: View
    stale: str | None = None  # Why the published entry is not the wanted one.
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Viewer:
    config: Config
    entries: Entries
    load_tests: LoadTests
    failures: Mapping[str, Failure]
    heeds_window: bool

    def look(self, state: SlotState, settles_at: float, is_building: bool) -> Sight:
        pin = None
        if id := state.record.pin:
            shown = state.published
            pin = shown if shown and shown.id == id else self.entries.open(id)
        order = state.order
        if not order:
            view = View(
                state.slot, state.published, pin, settles_at=settles_at, failures=self.failures
            )
            return Sight(view)

        new_driver = staleness.driver_change(state.published, state.record, order.target)
        rebuilds_for_driver = self.config.audit.on_driver_change == "rebuild"
        outdated_driver = new_driver if rebuilds_for_driver else None
        stale = staleness.why_stale(state.published, order, outdated_driver)
        # What an earlier driver built has been replaced once already, or would fail as this did.
        needs_this_driver = bool(outdated_driver) or isinstance(state.published, Damaged)
        candidate = self._candidate(state, order, stale, needs_this_driver)
        doubt = self._doubt(state, order, candidate, new_driver)
        untested = self.load_tests.why_untested(candidate, order) if candidate and doubt else None
        gate = order.gate
        view = View(
            state.slot,
            state.published,
            pin,
            candidate,
            verdict=self.entries.verdict(candidate.id, gate.id) if candidate and gate else None,
            load_test_due=bool(doubt and not untested),
            settles_at=settles_at,
            cancelled=state.cancelled == order.key,
            window=None if is_building else self._closed_window(state, order),
            failures=self.failures,
        )
        notes = (f"{doubt}: no load test was possible, so the engine is kept ({untested})",)
        return Sight(view, stale, notes if untested else ())

    def _candidate(
        self, state: SlotState, order: Order, stale: str | None, needs_this_driver: bool
    ) -> Entry | None:
        passed_over = state.forced.past if state.forced else frozenset()
        if state.entry and not stale and state.entry.id not in passed_over:
            return state.entry
        for entry in self.entries.good(order.key):
            has_driver = entry.manifest.built_with.driver == order.target.driver
            if entry.id not in passed_over and (has_driver or not needs_this_driver):
                return entry
        return None

    def _doubt(
        self, state: SlotState, order: Order, candidate: Entry | None, new_driver: str | None
    ) -> str | None:
        """What has changed under an entry that no load test has vouched for since."""
        if not candidate or candidate.manifest.recipe.partition:
            return None
        if candidate is not state.entry:
            new_driver = staleness.driver_change(candidate, SlotRecord(state.slot), order.target)
        built, here = candidate.manifest.recipe.library, order.recipe.library
        doubt = f"library {built} -> {here}" if built != here else new_driver
        return doubt if doubt and not self.load_tests.has_passed(candidate, order) else None

    def _closed_window(self, state: SlotState, order: Order) -> str | None:
        window, entry = self.config.workers.window, state.entry
        if not window or not self.heeds_window or state.forced or not entry:
            return None
        is_same_model = entry.manifest.recipe.has_model_of(order.recipe)
        can_wait = is_same_model and staleness.is_loadable(entry, order.target)
        is_open = window.is_open(datetime.datetime.now().time())
        return str(window) if can_wait and not is_open else None
