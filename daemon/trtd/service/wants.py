"""What each slot of one model should hold, given all that is known of the model and the host."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice

from trtd.config.layering import Layers
from trtd.errors import unforeseen
from trtd.host.readings import Target
from trtd.models.catalogue import Catalogue
from trtd.models.reading import Incomplete, InFlux, Invalid, Model, Reading
from trtd.recipes import naming, shapes
from trtd.recipes.orders import Order, Tools, Unbuildable, Unknown, make_order
from trtd.store.layout import Slot
from trtd.store.learned import LearnedProfiles
from trtd.store.slots import name_fault


@dataclass(frozen=True)
class Unread:
    """Nothing new is known of the model, so whatever was said of its slots stands."""

    reason: str
    stuck: bool = False


@dataclass(frozen=True)
class Removed:
    reason: str
    at_once: bool = False  # The slot is trtd's own, so no consumer needs time to move off it.


@dataclass(frozen=True)
class Idle:
    """There is nothing to build until a client asks."""

    reason: str


Want = Order | Unbuildable | Unknown | InFlux | Incomplete | Unread | Removed | Idle


def wants_of(
    name: str,
    catalogue: Catalogue,
    published: Collection[Slot],
    targets: Mapping[str, Target],
    tools: Tools,
    learned: LearnedProfiles,
) -> dict[Slot, Want]:
    tracked, unseen = catalogue.models.get(name), catalogue.why_unseen(name)
    reading = tracked.reading if tracked else None
    unread = Unread(unseen, stuck=True) if unseen else Unread("reading the model")
    if not tracked:
        return dict.fromkeys(published, unread if unseen else Removed("the model was removed"))
    pending = unread if unseen or tracked.changed else None
    if reading and reading.layers:
        wants = {
            slot: pending or idle or _want(slot, reading, layers, targets[target], tools)
            for target in reading.layers.builds
            if target in targets
            for slot, layers, idle in _slots(reading, target, learned, published)
        }
    else:
        slots = [slot for slot in published if slot.target in targets]
        slots = slots or [Slot(target, name, "") for target in targets]
        wants = dict.fromkeys(slots, _setback(reading) if reading and not pending else unread)
    profiles = reading.layers.profiles if reading and reading.layers else {}
    return wants | {s: _removal(s, wants, profiles) for s in published if s not in wants}


def _removal(slot: Slot, wanted: Collection[Slot], profiles: Collection[str]) -> Removed:
    if all(other.target != slot.target for other in wanted):
        return Removed("its target was removed")
    if slot.is_learned:
        return Removed("its learned profile is no longer kept", at_once=True)
    if slot.profile in profiles:
        return Removed("its profile no longer covers every axis of the model")
    return Removed("its profile was removed")


def _slots(
    reading: Reading, target: str, learned: LearnedProfiles, published: Collection[Slot]
) -> Iterator[tuple[Slot, Layers, Idle | None]]:
    assert reading.layers
    layers, name = reading.layers, reading.found.name
    build = layers.builds[target]
    model = reading.outcome if isinstance(reading.outcome, Model) else None
    gaps = _gaps(layers, model) if build.on_demand and model else {}
    for profile in layers.profiles:
        if profile not in gaps:
            yield Slot(target, name, profile), layers, None
    if gaps:
        idle = Idle(f"it waits for requests: {'; '.join(gaps.values())}")
        yield Slot(target, name, ""), layers, idle
    lessons = islice(learned.of(target, name).items(), build.most_learned if build.on_demand else 0)
    for profile, lesson in lessons:
        slot = Slot(target, name, profile)
        fits = lesson.fits(model.outline.inputs) if model else slot in published
        if fits and not lesson.piece:
            its_layers = replace(layers, profiles={profile: lesson.profile}, profiles_from="miss")
            yield slot, its_layers, None


def _gaps(layers: Layers, model: Model) -> dict[str, str]:
    """The profiles whose only fault is an axis without a range."""
    gaps, inputs = {}, model.outline.inputs
    for name, profile in layers.profiles.items():
        try:
            if layers.profiles_from != "sidecar" or not naming.unmatched(profile, inputs):
                shapes.resolve(profile, inputs)
        except shapes.Uncovered as error:
            gaps[name] = f'the profile "{name}" has no range for {error.place}'
        except Exception:
            continue  # Its slot meets the same fault, and says so.
    return gaps


def _want(slot: Slot, reading: Reading, layers: Layers, target: Target, tools: Tools) -> Want:
    if fault := name_fault(slot):
        return Unbuildable(f"{reading.found.file}: {fault}")
    if not isinstance(reading.outcome, Model):
        return _setback(reading)
    try:
        return make_order(reading.found, reading.outcome, layers, slot.profile, target, tools)
    except Exception as error:  # One odd model must not stop the others.
        return Unbuildable(f"{reading.found.file}: {unforeseen(error)}")


def _setback(reading: Reading) -> Want:
    outcome = reading.outcome
    assert not isinstance(outcome, Model)
    return Unbuildable(outcome.message) if isinstance(outcome, Invalid) else outcome
