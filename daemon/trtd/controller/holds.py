"""Keeps a new version out of its slots until it has passed its review, or has been accepted."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from trtd.builds.spec import BuildSpec, ChoosingShapes
from trtd.controller import interface
from trtd.controller.decide import Action, Build, Check, Hold, LoadTest, Publish, Trial, Wait, hold
from trtd.controller.desired import DesiredState, Held, Idle, Outgoing, Removed
from trtd.controller.ledger import Ledger
from trtd.controller.review import Review, interface_cause, is_rebuild
from trtd.controller.slot_table import SlotState, SlotTable
from trtd.controller.trials import Trials
from trtd.models.results import SourceModel
from trtd.store.entries import Entry
from trtd.store.layout import Slot
from trtd.store.records import Drift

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
        served = {other.slot.profile: other.entry for other in others if other.entry}
        outgoing = [other.slot.profile for other in others if isinstance(other.desired, Outgoing)]
        past = self.ledger.by_model.get(slot.model)
        review = Review(slot, spec, candidate, served, outgoing, past)
        found = self.trials.findings(review)
        if found.due:
            return Standing(Trial(f"try {slot} {candidate.id} {found.due}", review))
        held = Held(review.version, found.causes, review.interface_changes)
        return Standing(self._unless_accepted(held, state), found.drift)

    def together(self, actions: Mapping[SlotState, Action]) -> dict[SlotState, Action]:
        """A model's profiles take a new version together, or its clients would get two answers."""
        return {state: self._beside(state, action, actions) for state, action in actions.items()}

    def _beside(
        self, state: SlotState, action: Action, actions: Mapping[SlotState, Action]
    ) -> Action:
        if not isinstance(action, Publish) or state.record.pin or not (spec := state.spec):
            return action
        served = [other.entry for other in _on_target(state.slot, self.table) if other.entry]
        if not served or any(each.manifest.recipe.has_model_of(spec.recipe) for each in served):
            return action
        others = [
            (other, theirs)
            for other, theirs in actions.items()
            if other.slot.target == state.slot.target and not other.record.pin
        ]
        for other, theirs in others:
            if isinstance(theirs, Hold) and (held := self._unless_accepted(theirs.held, state)):
                where = f'in the profile "{other.slot.profile}", '
                causes = tuple(each._replace(text=where + each.text) for each in held.causes)
                return hold(replace(held, causes=causes, changes=()), state.slot)
        is_tested = self.trials.config().hooks.before_publish or spec.admission.has_drift_limit
        may_wait = is_tested and state.record.accepted != spec.model.digest
        return AWAITS_OTHERS if may_wait and any(_is_coming(*each) for each in others) else action

    def _unless_accepted(self, held: Held, state: SlotState) -> Held | None:
        """An acceptance covers only the kinds of cause that were shown. A new slot shares any."""
        states = [state] if state.entry else _on_target(state.slot, self.table)
        records = (each.record for each in states if each.record.accepted == held.version)
        accepted = {kind for record in records for kind in record.accepted_for}
        causes = tuple(cause for cause in held.causes if cause.kind not in accepted)
        return replace(held, causes=causes) if causes else None


def hold_on_misfit(state: SlotState, model: SourceModel, table: SlotTable) -> Held | None:
    """For a profile that the new version does not fit, and that would otherwise retire."""
    for other in _on_target(state.slot, table):
        serves_it = other.entry and other.entry.manifest.recipe.model == model.graph.sha256
        if serves_it or other.record.accepted == model.digest:
            return None
    found = state.entry and interface.declared_changes(state.entry.manifest, model.info.inputs)
    return Held(model.digest, (interface_cause(found),), found) if found else None


def unless_replaced(
    state: SlotState, removal: Removed, desired: Mapping[Slot, DesiredState], table: SlotTable
) -> Removed | Outgoing:
    """A slot whose profile is gone starts to retire only once another serves the new version."""
    wanted = {slot: each for slot, each in desired.items() if slot.target == state.slot.target}
    if removal.at_once or not state.entry or all(isinstance(w, Idle) for w in wanted.values()):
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
