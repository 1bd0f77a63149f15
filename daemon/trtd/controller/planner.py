"""Works out the desired state of one model's slots, from the model and the host."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice

from trtd.base.errors import ModelError
from trtd.builds.modes import ProfilePlanner
from trtd.builds.spec import Unbuildable
from trtd.config.layers import Layers
from trtd.controller import holds
from trtd.controller.desired import DesiredState, Held, Idle, Removed, Unread
from trtd.controller.failures import Failures
from trtd.controller.slot_table import SlotTable
from trtd.host.prober import HostProber
from trtd.models.results import Invalid, ReadResult, SourceModel
from trtd.recipes.recipe import Recipe
from trtd.shapes.axes import Uncovered, resolve
from trtd.shapes.profiles import unmatched
from trtd.shapes.queries import Lookup, in_view_of
from trtd.store.layout import Slot
from trtd.store.records import LearnedProfiles
from trtd.store.slots import name_fault
from trtd.watch.catalogue import Catalogue


@dataclass
class Planner:
    catalogue: Catalogue
    table: SlotTable
    prober: HostProber
    learned: LearnedProfiles
    failures: Failures

    def plan(self, name: str, ask: Lookup) -> dict[Slot, DesiredState]:
        return self.plan_slots(name, lambda _: ask)

    def plan_slots(self, name: str, ask_for: Callable[[Slot], Lookup]) -> dict[Slot, DesiredState]:
        states = self.table.of_model(name).items()
        occupied = [slot for slot, state in states if state.is_occupied]
        tracked, unseen = self.catalogue.models.get(name), self.catalogue.why_unseen(name)
        unread = Unread(unseen, stuck=True) if unseen else Unread("reading the model")
        if not tracked:
            return dict.fromkeys(occupied, unread if unseen else Removed("the model was removed"))
        reading, pending = tracked.reading, unread if unseen or tracked.changed else None
        if reading and reading.layers:
            desired = {
                own: state
                for target in reading.layers.builds
                if target in self.prober.targets
                for slot, layers, idle in self._slots(reading, target, occupied)
                for own, state in self._desired(
                    slot, reading, layers, pending or idle, ask_for
                ).items()
            }
        else:
            state = _not_a_model(reading) if reading and not pending else unread
            desired = dict.fromkeys(self.known_slots(name, occupied), state)
        profiles = reading.layers.profiles if reading and reading.layers else {}
        return desired | {
            slot: self._held(slot, reading, pending, desired)
            or holds.unless_replaced(
                self.table.state(slot),
                _removal(slot, desired, profiles),
                desired,
                self.table,
                reading,
            )
            for slot in occupied
            if slot not in desired
        }

    def known_slots(self, name: str, existing: Collection[Slot]) -> list[Slot]:
        """For a model whose profiles are unknown: the slots it has, or else one for each target."""
        slots = [slot for slot in existing if slot.target in self.prober.targets]
        return slots or [Slot(target, name, "") for target in self.prober.targets]

    def _held(
        self,
        slot: Slot,
        reading: ReadResult | None,
        pending: Unread | None,
        desired: Mapping[Slot, DesiredState],
    ) -> Held | Unread | None:
        """Keeps a profile that a new version does not fit, until that is accepted."""
        if not reading or not reading.layers or not isinstance(reading.outcome, SourceModel):
            return None
        build = reading.layers.builds.get(slot.target)
        if not build or not build.on_demand or not build.holds_interface:
            return None
        profiles = (*self.learned.of(slot.target, slot.model), *reading.layers.profiles)
        has_no_heir = all(not other.profile for other in desired if other.target == slot.target)
        if slot.whole.profile not in profiles and (slot.is_learned or not has_no_heir):
            return None
        held = holds.hold_on_misfit(self.table.state(slot), reading.outcome, self.table)
        return held and (pending or held)

    def _slots(
        self, reading: ReadResult, target: str, occupied: Collection[Slot]
    ) -> Iterator[tuple[Slot, Layers, Idle | None]]:
        assert reading.layers
        layers, name = reading.layers, reading.found.name
        build = layers.builds[target]
        model = reading.outcome if isinstance(reading.outcome, SourceModel) else None
        gaps = gaps_of(layers, model) if build.on_demand and model and not build.auto_shapes else {}
        whole = {
            profile: ranges for profile, ranges in layers.profiles.items() if profile not in gaps
        }
        for profile in whole:
            yield Slot(target, name, profile), replace(layers, profiles=whole), None
        if gaps:
            idle = Idle(f"it waits for requests: {'; '.join(gaps.values())}")
            yield Slot(target, name, ""), layers, idle
        most = build.most_learned if build.on_demand else 0
        for profile, learned in islice(self.learned.of(target, name).items(), most):
            slot = Slot(target, name, profile)
            fits = learned.fits(model.info.inputs) if model else slot in {s.whole for s in occupied}
            if fits and not learned.piece:
                profiles = {profile: learned.profile}
                yield slot, replace(layers, profiles=profiles, profiles_from="miss"), None

    def _desired(
        self,
        slot: Slot,
        reading: ReadResult,
        layers: Layers,
        given: DesiredState | None,
        ask_for: Callable[[Slot], Lookup],
    ) -> Mapping[Slot, DesiredState]:
        """For a profile's own slot, or for those of its modes."""
        states = {s: each for s, each in self.table.of_model(slot.model).items() if s.whole == slot}
        if given or not isinstance(model := reading.outcome, SourceModel):
            slots = [slot] if slot in states or not states else states
            return dict.fromkeys(slots, given or _misnamed(slot, reading) or _not_a_model(reading))
        if fault := _misnamed(slot, reading):
            return {slot: fault}

        def in_service(profile: str) -> Recipe | None:
            state = states.get(slot._replace(profile=profile))
            return (
                state.entry.manifest.recipe.for_profile(profile) if state and state.entry else None
            )

        planner = ProfilePlanner(
            reading.found,
            model,
            layers,
            slot.profile,
            self.prober.targets[slot.target],
            self.prober.tools,
            lambda name: in_view_of(in_service(name), ask_for(slot._replace(profile=name))),
        )
        served = [each.profile for each, state in states.items() if state.is_occupied]
        planned = planner.plan(served, lambda spec: self.failures.is_final(spec.key))
        named = {slot._replace(profile=name): state for name, state in planned.items()}
        return {each: _misnamed(each, reading) or state for each, state in named.items()}


def _misnamed(slot: Slot, reading: ReadResult) -> Unbuildable | None:
    return Unbuildable(f"{reading.found.file}: {fault}") if (fault := name_fault(slot)) else None


def _removal(slot: Slot, desired: Collection[Slot], profiles: Collection[str]) -> Removed:
    if all(other.target != slot.target for other in desired):
        return Removed("its target was removed")
    if slot != slot.whole and any(other.whole == slot.whole for other in desired):
        return Removed("the model no longer has that mode")
    if slot.is_learned:
        return Removed("its learned profile is no longer kept", at_once=True)
    if slot.whole.profile in profiles:
        return Removed("its profile no longer covers every axis of the model")
    return Removed("its profile was removed")


def gaps_of(layers: Layers, model: SourceModel) -> dict[str, str]:
    """The profiles whose only fault is an axis without a range."""
    gaps, inputs = {}, model.info.inputs
    for name, profile in layers.profiles.items():
        try:
            if layers.profiles_from != "sidecar" or not unmatched(profile, inputs):
                resolve(profile, inputs)
        except Uncovered as error:
            gaps[name] = f'the profile "{name}" has no range for {error.place}'
        except ModelError:
            continue  # Its slot reports the same error.
    return gaps


def _not_a_model(reading: ReadResult) -> DesiredState:
    outcome = reading.outcome
    assert not isinstance(outcome, SourceModel)
    return Unbuildable(outcome.message) if isinstance(outcome, Invalid) else outcome
