"""Gathers what `decide` needs to know of a slot, from memory and from the store."""

import datetime
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import filterfalse

from trtd.backends.readings import Target
from trtd.builds.spec import BuildSpec, runs_on
from trtd.config.schema import CurrentConfig
from trtd.config.units import Window
from trtd.controller import staleness
from trtd.controller.decide import Observation
from trtd.controller.failures import Failures
from trtd.controller.load_tests import LoadTests
from trtd.controller.slot_table import SlotState
from trtd.host.prober import HostProber
from trtd.store.entries import Damaged, Entries, Entry, Verdict
from trtd.store.records import SlotRecord

ASKED_FOR = "a rebuild was asked for"


@dataclass(frozen=True)
class Assessment:
    observed: Observation
    stale: str | None = None  # Why the published entry is not the wanted one.
    notes: tuple[str, ...] = ()
    fails_here: bool = False  # The published entry does not run, or is wrong, on this host.


@dataclass(frozen=True)
class Observer:
    config: CurrentConfig
    entries: Entries
    prober: HostProber
    load_tests: LoadTests
    failures: Failures
    heeds_window: bool

    @property
    def window(self) -> Window | None:
        return self.config().workers.window if self.heeds_window else None

    def look(self, state: SlotState, settles_at: float, is_building: bool) -> Assessment:
        pin = None
        if id := state.pin:
            shown = state.published
            pin = shown if shown and shown.id == id else self.entries.open(id)
        spec, target = state.spec, self.prober.targets.get(state.slot.target)
        fails_here, pin_fault = bool(self._fault(state.entry, target)), self._fault(pin, target)
        if not spec:
            observed = Observation(
                state.slot,
                state.published,
                pin,
                pin_fault=pin_fault,
                settles_at=settles_at,
                failures=self.failures.by_step,
            )
            return Assessment(observed, fails_here=fails_here)

        new_driver = staleness.driver_change(state.published, state.record, spec.target)
        rebuilds_for_driver = self.config().audit.on_driver_change == "rebuild"
        outdated_driver = new_driver if rebuilds_for_driver else None
        stale = staleness.why_stale(state.published, spec, outdated_driver)
        # What an earlier driver built has been replaced once already, or would fail as this did.
        needs_this_driver = bool(outdated_driver) or isinstance(state.published, Damaged)
        candidate = self._candidate(state, spec, stale, needs_this_driver)
        tested = (pin if isinstance(pin, Entry) else None) if pin else candidate
        change = self._untested_change(state, spec, tested, new_driver) if tested else None
        untested = self._why_let_through(state, spec, tested) if tested and change else None
        observed = Observation(
            state.slot,
            state.published,
            pin,
            candidate,
            verdict=self._verdict(state, spec, candidate) if candidate else None,
            load_test_due=bool(change and not untested),
            pin_fault=pin_fault,
            settles_at=settles_at,
            cancelled=state.cancelled == spec.key,
            window=None if is_building else self._closed_window(state, spec),
            failures=self.failures.by_step,
        )
        notes = (f"{change}: no load test was possible, so the engine is kept ({untested})",)
        return Assessment(observed, stale, notes if untested else (), fails_here)

    def _why_let_through(self, state: SlotState, spec: BuildSpec, entry: Entry) -> str | None:
        """What serves stays, and a rollback is urgent. Any other waits until it can be tested."""
        is_new = entry != state.entry and not (state.is_served and state.record.pin)
        if is_new and runs_on(entry.manifest.recipe, spec.target):
            return None
        return self.load_tests.why_untested(entry, spec)

    def _fault(self, entry: Entry | Damaged | None, target: Target | None) -> str | None:
        if not isinstance(entry, Entry) or not target or not target.gpu:
            return None
        return self.load_tests.fault(entry, target)

    def _verdict(self, state: SlotState, spec: BuildSpec, entry: Entry) -> Verdict | None:
        if not (gate := spec.gate):
            return None
        if found := self.entries.verdict(entry.id, gate.id):
            fault = self._fault(entry, spec.target)  # It may have been found since.
            return Verdict(fault, fails_here=True) if fault and not found.error else found
        # Stored verdicts may name no GPU. One stands for an engine that serves where it was loaded.
        manifest = entry.manifest
        was_loaded_here = manifest.verified != "header" and manifest.built_with.gpu == gate.gpu
        if was_loaded_here and entry == state.entry:
            found = self.entries.verdict(entry.id, gate.without_gpu.id)
            return None if not found or found.without_gpu else found
        return None

    def _candidate(
        self, state: SlotState, spec: BuildSpec, stale: str | None, needs_this_driver: bool
    ) -> Entry | None:
        passed_over = state.forced.past if state.forced else frozenset()

        def candidates() -> Iterator[Entry]:
            if state.entry and not stale and state.entry.id not in passed_over:
                yield state.entry
            # A version-compatible engine has the key of an earlier library.
            pin = (
                self.entries.open(state.record.pin)
                if state.is_served and state.record.pin
                else None
            )
            is_other = isinstance(pin, Entry) and pin != state.entry and pin.id not in passed_over
            if isinstance(pin, Entry) and is_other and not staleness.why_stale(pin, spec, None):
                yield pin
            for entry in self.entries.good(spec.key):
                has_driver = entry.manifest.built_with.driver == spec.target.driver
                if entry.id not in passed_over and (has_driver or not needs_this_driver):
                    yield entry

        def was_rebuilt(entry: Entry) -> bool:
            """A check that finds a cure builds another entry with it."""
            verdict = self.entries.verdict(entry.id, spec.gate.id) if spec.gate else None
            return bool(verdict and verdict.cure)

        return next(filterfalse(was_rebuilt, candidates()), None) or next(candidates(), None)

    def _untested_change(
        self, state: SlotState, spec: BuildSpec, entry: Entry, new_driver: str | None
    ) -> str | None:
        """What has changed under an entry that has not been load-tested since."""
        manifest, target, is_pin = entry.manifest, spec.target, entry.id == state.pin
        if manifest.recipe.partition or (is_pin and not _can_be_tried(entry, spec)):
            return None
        if entry is not state.entry or is_pin:
            new_driver = staleness.driver_change(entry, SlotRecord(state.slot), target)
        built, here = manifest.recipe.library, spec.recipe.library
        change = f"library {built} -> {here}" if built != here else new_driver
        # The accuracy gate runs any other entry on each new GPU.
        if is_pin and (manifest.verified == "header" or manifest.built_with.gpu != target.gpu_name):
            change = change or f"it has not run on the {target.gpu_name}"
        return change if change and not self.load_tests.verdict(entry, target) else None

    def _closed_window(self, state: SlotState, spec: BuildSpec) -> str | None:
        window, entry = self.window, state.entry
        if not window or state.forced or not entry:
            return None
        is_same_model = entry.manifest.recipe.has_model_of(spec.recipe)
        can_wait = is_same_model and staleness.is_loadable(entry, spec.target)
        is_open = window.is_open(datetime.datetime.now().time())
        return str(window) if can_wait and not is_open else None


def _can_be_tried(entry: Entry, spec: BuildSpec) -> bool:
    """An old entry may need plugins that are no longer to be had."""
    recipe, target = entry.manifest.recipe, spec.target
    is_on_a_gpu = spec.backend.uses_gpu and runs_on(recipe, target)
    return is_on_a_gpu and recipe.plugins == spec.recipe.plugins
