"""Finds the version that each slot goes back to, and pins it there."""

import copy
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trtd.base.concurrency import in_thread
from trtd.base.errors import TrtdError, quoted
from trtd.builds.rebuilds import kept_model
from trtd.control.messages import Move, Unpinned
from trtd.controller import deliveries, staleness
from trtd.controller.decide import Hold
from trtd.controller.desired import Outgoing, Removed
from trtd.controller.ledger import Ledger
from trtd.controller.load_tests import LoadTests
from trtd.controller.slot_table import SlotState, SlotTable
from trtd.host.prober import HostProber
from trtd.recipes.recipe import Recipe
from trtd.store.entries import Entries, Entry
from trtd.store.history import History
from trtd.store.layout import Slot
from trtd.store.records import LearnedProfiles
from trtd.store.sources import Sources
from trtd.store.versions import Engine, Version, place_of, slot_at

SHORTEST_PREFIX = 4
_PUT_BACK = "Put the earlier model back"


class _Unreachable(TrtdError):
    """An older version may still be had."""


class Destination(NamedTuple):
    """Where one slot goes."""

    state: SlotState
    leaves: Version | None
    takes: Version
    key: str | None = None  # None for a profile that was learned since, and so goes altogether.
    engine: Engine | None = None
    rebuild: str | None = None  # Why its engine must be built again.

    def as_move(self) -> Move:
        left, taken = self.leaves, self.takes
        leaves = (left.id, left.label) if left else None
        takes = taken.id, taken.label
        return Move(tuple(self.state.slot), leaves, takes, self.rebuild, is_forgotten=not self.key)


@dataclass
class Rollback:
    table: SlotTable
    entries: Entries
    history: History
    prober: HostProber
    learned: LearnedProfiles
    load_tests: LoadTests
    ledger: Ledger
    sources: Sources

    def plan(self, chosen: list[SlotState], to: str | None, force: bool) -> list[Destination]:
        """All or none, since half a rollback leaves a model's profiles on different weights."""
        serving = [state for state in chosen if state.record.pin or self.ledger.owed_key(state)]
        if idle := {s.slot.model for s in chosen} - {s.slot.model for s in serving}:
            raise TrtdError(f"{min(idle)} has served nothing, so an earlier version is not known.")
        by_family = [
            [state for state in serving if state.slot.model in family]
            for family in deliveries.families({state.slot.model for state in serving})
        ]
        found = (self._named(f, to, force) if to else self._earlier(f, force) for f in by_family)
        return sorted((each for family in found for each in family), key=lambda d: d.state.slot)

    def carry_out(self, destinations: Sequence[Destination]) -> None:
        for state, leaves, takes, key, engine, _ in destinations:
            if not key or not engine:
                self.learned.forget(*state.slot.whole)
                continue
            versions, place = self.ledger.by_model[state.slot.model], place_of(state.slot)
            left, later = self.ledger.owed_key(state), versions.arrivals.index(takes) + 1
            self.set_pin(state, engine.entry, key)
            state.forced = None
            if left and left != key and leaves in versions.arrivals[later:]:
                versions.reject(place, left, takes.digest)
            takes.keys[place] = key
            if not versions.engine(place, key).graph:
                versions.engines[place][key] = copy.copy(engine)
            versions.engine(place, key).is_rejected = False
            for version in versions.arrivals[later:]:
                found = self._place_in({state.slot.model: version}, state.slot)
                if found and found[1] != key:
                    version.undone.add(place_of(found[0]))
            if left != key and self._all_serve(state.slot.model, takes.digest):
                versions.rejected.discard(takes.digest)

    def note_accepted(self, model: str, digest: str) -> None:
        """Its weights stay rejected while any slot has yet to accept them."""
        if not (versions := self.ledger.by_model.get(model)):
            return
        states = self.table.of_model(model).values()
        accepting = [state for state in states if state.record.accepted == digest]
        for engine in filter(None, map(self.ledger.wanted, accepting)):
            engine.is_rejected = False
        if self._all_serve(model, digest, but=accepting):
            versions.rejected.discard(digest)

    def _all_serve(self, model: str, digest: str, but: Sequence[SlotState] = ()) -> bool:
        states = (s for s in self.table.of_model(model).values() if s not in but)
        owed = (self.ledger.owed_version(state) for state in states if not _is_leaving(state))
        return all(version.digest == digest for version in owed if version)

    def set_pin(self, state: SlotState, entry: str | None, key: str | None = None) -> None:
        self.table.record(state, pin=entry, pinned_key=key, was_lost=False)
        self.history.note_pin(state.slot, entry)

    def unpin(self, state: SlotState) -> None:
        """It may return to the very version that it left, which stays rejected all the same."""
        self.set_pin(state, None)
        if (versions := self.ledger.by_model.get(state.slot.model)) and not _is_leaving(state):
            latest = versions.arrivals[-1]
            latest.is_allowed |= place_of(state.slot) in latest.served

    def after_unpin(self, unpinned: Sequence[SlotState]) -> Unpinned:
        """Once their models have been looked at again."""
        rejected, held = {}, set()
        for model, target in {(state.slot.model, state.slot.target) for state in unpinned}:
            versions = self.ledger.by_model.get(model)
            for slot, state in self.table.of_model(model).items():
                if not versions or not state.spec or state.record.pin or slot.target != target:
                    continue
                place, digest = place_of(slot), state.spec.model.digest
                key = state.spec.version_key
                if isinstance(state.action, Hold) or versions.bars(place, digest, key):
                    held.add(model)
                elif state in unpinned and versions.is_rejected(place, digest, key):
                    rejected[model] = versions.arrivals[-1].id
        rejected = {model: id for model, id in rejected.items() if model not in held}
        return Unpinned(len(unpinned), rejected, sorted(held))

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

    def _deliveries(self, family: list[SlotState]) -> list[dict[str, Version]]:
        known = self.ledger.by_model
        models = sorted({state.slot.model for state in family})
        return deliveries.states_of({m: known[m].arrivals for m in models if m in known})

    def _earlier(self, family: list[SlotState], force: bool) -> list[Destination]:
        """The latest delivery before the present one, of which no part is rejected or undone."""
        past, obstacles = self._deliveries(family), list[_Unreachable]()
        present = [(state.slot.model, self.ledger.owed_version(state)) for state in family]
        firsts = (
            next((n for n, each in enumerate(past) if each.get(model) is version), len(past))
            for model, version in present
        )
        for delivery in reversed(past[: max(firsts)]):
            try:
                if self._is_worth_taking(family, delivery):
                    return self._destinations(family, delivery, force)
            except _Unreachable as obstacle:
                obstacles.append(obstacle)
        if obstacles:
            raise obstacles[0]
        model = family[0].slot.model
        if trouble := model in self.ledger.incomplete and self.history.why_unreadable:
            raise TrtdError(
                f"{model}: the history of its engines cannot be opened ({trouble}). "
                "That happens when there is no space in state_dir. Make room, and try again."
            )
        raise TrtdError(
            f"{family[0].slot}: an earlier engine is not known, unless of a rejected version. "
            f"See `trtd history {model}`, and name one with --to. Or put the earlier model back."
        )

    def _is_worth_taking(self, family: list[SlotState], delivery: Mapping[str, Version]) -> bool:
        is_another = False
        for state in family:
            if not (version := delivery.get(state.slot.model)):
                continue
            versions = self.ledger.by_model[state.slot.model]
            slot, key = self._place_in(delivery, state.slot) or (state.slot, None)
            if not key:  # It is refused, with a reason, unless an older one has the profile.
                has_served = bool(version.served - version.undone)
                is_good = has_served and version.digest not in versions.rejected
                is_another |= is_good and not slot.is_learned and not state.is_retiring
            elif key != self.ledger.owed_key(state):
                engine, place = self.ledger.engine(slot, key), place_of(slot)
                has_served = place in version.served or place not in version.keys
                if not (engine and engine.graph and has_served) or place in version.undone:
                    return False
                if versions.is_rejected(place, version.digest, key):
                    return False
                is_another = True
        return is_another

    def _named(self, family: list[SlotState], name: str, force: bool) -> list[Destination]:
        """The other parts take what they had when that version was last in use."""
        past = self._deliveries(family)
        for is_named in (
            lambda version: version.id == name,
            lambda version: name in (version.label, version.revision),
            lambda version: len(name) >= SHORTEST_PREFIX and _begins(version, name.lower()),
        ):
            found = [(each, m, v) for each in past for m, v in each.items() if is_named(v)]
            if found:
                break
        else:
            model = family[0].slot.model
            raise TrtdError(f'{model} has no version "{name}". `trtd history {model}` lists them.')
        found = [each for each in found if each[2].served] or found
        if len(ids := {v.id for _, model, v in found if model == found[0][1]}) > 1:
            raise TrtdError(f'"{name}" could be {quoted(sorted(ids))}. Name one of those.')
        # The delivery that last brought it, and not a later one that left it as it was.
        latest = [version for _, model, version in found if model == found[-1][1]][-1]
        delivery = next(each for each, _, version in found if version is latest)
        return self._destinations(family, delivery, force)

    def _key_in(self, delivery: Mapping[str, Version], state: SlotState) -> str | None:
        found = self._place_in(delivery, state.slot)
        return found and found[1]

    def _place_in(self, delivery: Mapping[str, Version], slot: Slot) -> tuple[Slot, str] | None:
        """The slot whose engine stands for this one's, and its key.

        A slot that came later may have joined another version of the same files. A target that
        came later takes what another target had, and a renamed profile what it had by its old name.
        """
        if not (version := delivery.get(slot.model)):
            return None
        if place_of(slot) not in version.served and (old := self._before_rename(version, slot)):
            return old, version.keys[place_of(old)]
        arrivals = self.ledger.by_model[slot.model].arrivals
        for each in (version, *reversed(arrivals)):
            if each.digest == version.digest and (key := each.keys.get(place_of(slot))):
                return slot, key
        others = ((slot_at(slot.model, at), version.keys[at]) for at in sorted(version.served))
        return next((each for each in others if each[0].profile == slot.profile), None)

    def _before_rename(self, version: Version, slot: Slot) -> Slot | None:
        """A profile of `version` that the model has lost, and whose place this one has taken."""
        states = self.table.of_model(slot.model)
        now = [s for s in states if s.target == slot.target and not _is_leaving(states[s])]
        now = [each for each in now if not each.is_learned]
        had = [slot_at(slot.model, place) for place in sorted(version.served)]
        had = [each for each in had if each.target == slot.target and not each.is_learned]
        if slot not in now or not (new := self._recipe(slot, self.ledger.owed_key(states[slot]))):
            return None
        is_sole = len({each.whole for each in now}) == len({each.whole for each in had}) == 1
        for each in had:
            old = self._recipe(each, version.keys[place_of(each)])
            if each not in now and old and _can_stand_in(old, new, is_sole):
                return each
        return None

    def _recipe(self, slot: Slot, key: str | None) -> Recipe | None:
        engine = self.ledger.engine(slot, key)
        if engine and engine.source:
            return engine.source.recipe.for_profile(slot.profile)
        entry = self.entries.open(engine.entry) if engine and engine.entry else None
        return entry.manifest.recipe.for_profile(slot.profile) if isinstance(entry, Entry) else None

    def _destinations(
        self, family: list[SlotState], delivery: Mapping[str, Version], force: bool
    ) -> list[Destination]:
        """A slot that is about to retire holds no rollback up."""
        taking = [s for s in family if not s.is_retiring or self._key_in(delivery, s)] or family
        return [self._destination(state, delivery, force) for state in taking]

    def _destination(
        self, state: SlotState, delivery: Mapping[str, Version], force: bool
    ) -> Destination:
        slot, leaves = state.slot, self.ledger.owed_version(state)
        if not (takes := delivery.get(slot.model)):
            raise _Unreachable(f"{slot.model} came with the latest delivery. Leave it out.")
        other, key = self._place_in(delivery, slot) or (slot, None)
        engine = self.ledger.engine(other, key)
        if slot.is_learned and not (engine and engine.graph):
            return Destination(state, leaves, takes)
        if not engine:
            had = (slot_at(slot.model, place) for place in takes.served)
            labels = sorted({s.label for s in had if s in self.table.of_model(slot.model)})
            cure = f"Roll back the others with `trtd rollback {shlex.join(labels)}`"
            raise _Unreachable(
                f"{slot}: version {takes.id} did not have this profile. "
                f"{cure if labels else _PUT_BACK}."
            )
        if not engine.graph or not engine.entry:
            raise _Unreachable(
                f"{slot}: version {takes.id} has never served. Deliver it, and if it is held or "
                "kept back, run `trtd accept` or `trtd unpin`."
            )
        entry, target = self.entries.open(engine.entry), self.prober.targets.get(slot.target)
        can_build = bool(engine.source and kept_model(engine.source, self.sources))
        rebuild = None
        if not isinstance(entry, Entry):
            if not can_build:
                gone = f"{slot}: version {takes.id} is no longer in the store. {_PUT_BACK}."
                raise _Unreachable(gone)
            rebuild = "its engine is gone"
        elif target and (fault := self.load_tests.fault(entry, target)):
            raise TrtdError(
                f"{slot}: the earlier engine fails on this host: {fault.rstrip('.')}. "
                f"{_PUT_BACK}, and run `trtd rebuild`."
            )
        elif staleness.is_loadable(entry, target) is False:
            recipe, gpu = entry.manifest.recipe, entry.manifest.built_with.gpu
            made = f"built with {recipe.backend} {recipe.library} for {gpu or 'any GPU'}"
            if not can_build and not force:
                raise TrtdError(
                    f"{slot}: this host cannot load the earlier engine, {made}, and no copy of "
                    f"its model is kept. {_PUT_BACK}, or pass --force."
                )
            rebuild = f"its engine was {made}" if can_build else None
        return Destination(state, leaves, takes, key, engine, rebuild)


def _is_leaving(state: SlotState) -> bool:
    return isinstance(state.desired, Outgoing | Removed)


def _can_stand_in(old: Recipe, new: Recipe, is_sole: bool) -> bool:
    """A model's sole profile has all its clients. One of several is known by its ranges."""
    if old.profiles or old.fixed_inputs != new.fixed_inputs:  # A combined plan goes by names.
        return False
    before, after = ([*each.shapes.values(), *each.values.values()] for each in (old, new))
    return is_sole or before == after


def _begins(version: Version, prefix: str) -> bool:
    """A model's whole digest names the version that is called after it."""
    id = version.digest if version.digest.startswith(version.id) else version.id
    return id.startswith(prefix) or (version.revision or "").startswith(prefix)
