"""Keeps a new version out of its slots until it has passed its review, or has been accepted."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from trtd.builds.spec import BuildSpec, ChoosingShapes
from trtd.controller import interface
from trtd.controller.decide import Action, Build, Check, Hold, LoadTest, Publish, Trial, Wait, hold
from trtd.controller.desired import Cause, DesiredState, Held, Idle, Outgoing, Removed
from trtd.controller.ledger import Ledger
from trtd.controller.review import Review, interface_cause, is_rebuild
from trtd.controller.slot_table import SlotState, SlotTable
from trtd.controller.trials import Trials
from trtd.models.results import ReadResult, SourceModel
from trtd.store.entries import Entry
from trtd.store.layout import Slot
from trtd.store.records import Drift
from trtd.store.versions import Source

AWAITS_OTHERS = Wait("waiting until the model's other profiles have passed their tests")


class Standing(NamedTuple):
    obstacle: Held | Trial | None = None
    drift: Drift | None = None


@dataclass
class Holds:
    table: SlotTable
    trials: Trials
    ledger: Ledger

    def standing(self, state: SlotState, candidate: Entry | None) -> Standing:
        spec, slot = state.spec, state.slot
        if not spec or not candidate or candidate == state.entry or slot.is_piece:
            return Standing()
        others = _on_target(slot, self.table)
        served = {other.slot.profile: entry for other in others if (entry := self._last_of(other))}
        outgoing = [other.slot.profile for other in others if isinstance(other.desired, Outgoing)]
        past = self.ledger.by_model.get(slot.model)
        review = Review(slot, spec, candidate, served, outgoing, past)
        found = self.trials.findings(review)
        if found.due:
            return Standing(Trial(f"try {slot} {candidate.id} {found.due}", review))
        held = Held(review.version, found.causes, review.interface_changes)
        if not served and (source := self._recorded([state, *others])):
            causes, changes = _beside_record(source, spec)
            held = Held(review.version, (*found.causes, *causes), changes)
        return Standing(self.unless_accepted(held, state), found.drift)

    def together(self, actions: Mapping[SlotState, Action]) -> dict[SlotState, Action]:
        """A model's profiles take a new version together, or its clients would get two answers."""
        return {state: self._beside(state, action, actions) for state, action in actions.items()}

    def _beside(
        self, state: SlotState, action: Action, actions: Mapping[SlotState, Action]
    ) -> Action:
        if not isinstance(action, Publish) or state.record.pin or not (spec := state.spec):
            return action
        peers = _on_target(state.slot, self.table)
        # A target that serves nothing of the model goes by the others.
        if is_first := not any(other.entry for other in peers):
            peers = list(self.table.of_model(state.slot.model).values())
        served = [other.entry for other in peers if other.entry]
        if not served or any(each.manifest.recipe.has_model_of(spec.recipe) for each in served):
            return action
        others = [
            (other, theirs)
            for other, theirs in actions.items()
            if other in peers and not other.record.pin
        ]
        for other, theirs in others:
            if isinstance(theirs, Hold) and (held := self.unless_accepted(theirs.held, state)):
                where = f'in the profile "{other.slot.profile}", '
                if other.slot.target != state.slot.target:
                    where = f'on the target "{other.slot.target}", '
                causes = tuple(each._replace(text=where + each.text) for each in held.causes)
                return hold(replace(held, causes=causes, changes=()), state.slot)
        is_tested = self.trials.config().hooks.before_publish or spec.admission.has_drift_limit
        may_wait = (is_tested or is_first) and state.record.accepted != spec.model.digest
        return AWAITS_OTHERS if may_wait and any(_is_coming(*each) for each in others) else action

    def _last_of(self, state: SlotState) -> Entry | None:
        """Consumers still expect the interface of an engine that is damaged, or was unlinked."""
        if state.entry:
            return state.entry
        engine = self.ledger.engine(state.slot, self.ledger.owed_key(state))
        id = state.published.id if state.published else engine and engine.entry
        with contextlib.suppress(OSError):
            return self.ledger.entries.described(id) if id else None
        return None

    def _recorded(self, states: Iterable[SlotState]) -> Source | None:
        engines = (self.ledger.engine(each.slot, self.ledger.owed_key(each)) for each in states)
        return next((each.source for each in engines if each and each.source), None)

    def unless_accepted(self, held: Held, state: SlotState) -> Held | None:
        """An acceptance covers only the kinds of cause that were shown. A new slot shares any."""
        states = [state] if state.entry else _on_target(state.slot, self.table)
        records = (each.record for each in states if each.record.accepted == held.version)
        accepted = {kind for record in records for kind in record.accepted_for}
        causes = tuple(cause for cause in held.causes if cause.kind not in accepted)
        return replace(held, causes=causes) if causes else None


def _beside_record(old: Source, spec: BuildSpec) -> tuple[list[Cause], tuple[str, ...]]:
    """Where not even a manifest is left of the served version. Also gives the changes."""
    causes, admission = [], spec.admission
    changes = interface.graph_changes(old.info, spec.model.info)
    if changes and admission.holds_interface:
        causes.append(interface_cause(changes))
    if admission.has_drift_limit and old.digest != spec.model.digest:
        causes.append(Cause("drift", "verify.max_drift is set, and the served engine is lost"))
    return causes, changes


def hold_on_misfit(state: SlotState, model: SourceModel, table: SlotTable) -> Held | None:
    """For a profile that the new version does not fit, and that would otherwise retire."""
    for other in _on_target(state.slot, table):
        serves_it = other.entry and other.entry.manifest.recipe.model == model.graph.sha256
        if serves_it or other.record.accepted == model.digest:
            return None
    found = state.entry and interface.declared_changes(state.entry.manifest, model.info.inputs)
    return Held(model.digest, (interface_cause(found),), found) if found else None


def unless_replaced(
    state: SlotState,
    removal: Removed,
    desired: Mapping[Slot, DesiredState],
    table: SlotTable,
    reading: ReadResult | None,
) -> Removed | Outgoing:
    """A slot whose profile is gone starts to retire only once another serves the new version."""
    wanted = {slot: each for slot, each in desired.items() if slot.target == state.slot.target}
    if removal.at_once or not state.entry or not wanted:
        return removal
    if reading and all(isinstance(each, Idle) for each in wanted.values()):
        # Nothing is built until a client asks, so a new version has not been reviewed.
        recipe, model = state.entry.manifest.recipe, reading.outcome
        is_accepted = isinstance(model, SourceModel) and state.record.accepted == model.digest
        if is_accepted or reading.is_version(recipe.model, recipe.external):
            return removal
    states = table.of_model(state.slot.model)
    specs = {slot: each for slot, each in wanted.items() if isinstance(each, BuildSpec)}
    for slot, spec in specs.items():
        entry = states[slot].entry if slot in states else None
        recipes = (entry.manifest.recipe, spec.recipe) if entry else None
        if recipes and (is_rebuild(*recipes) or spec.backend.satisfies(*recipes)):
            return removal
    if not specs and (state.is_retiring or state.record.removed_at):
        return removal  # The model is being read again, or has gone bad since.
    return Outgoing(f"{removal.reason}, but it stays until another serves the model's new version")


def _is_coming(state: SlotState, action: Action) -> bool:
    """Whether its engine is on its way to a review."""
    if isinstance(action, Wait) and not action.stuck:
        is_unproved = bool(state.spec and state.spec.awaits_proof)
        return is_unproved or isinstance(state.desired, ChoosingShapes)
    return isinstance(action, Build | Check | LoadTest | Trial)


def _on_target(slot: Slot, table: SlotTable) -> list[SlotState]:
    return [each for own, each in table.of_model(slot.model).items() if own.target == slot.target]
