"""A new target starts from what a model serves on the others, if that is not its present version.

Its slots are then owed that version like any other slot, and hold a new one against it.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from trtd.builds.rebuilds import kept_model
from trtd.builds.spec import Unbuildable
from trtd.controller.ledger import Ledger
from trtd.controller.slot_table import SlotState
from trtd.models.results import Incomplete
from trtd.store.sources import Sources
from trtd.store.versions import Engine, place_of


class Pin(NamedTuple):
    state: SlotState
    entry: str | None = None
    key: str | None = None


def inherit(
    states: Collection[SlotState], targets: Collection[str], ledger: Ledger, sources: Sources
) -> Iterator[Pin]:
    """For one model's slots. Notes what new ones are owed, and yields the pins to set or clear."""
    for state in states:
        if not state.record.pin and (state.published or ledger.owed_key(state)):
            continue
        twins = [s for s in states if s is not state and s.slot.profile == state.slot.profile]
        if state.slot.target not in targets:
            # A pin would keep its slot for ever, and another target has the same one.
            keys = (s.record.pinned_key for s in twins if s.slot.target in targets)
            if state.record.pinned_key and state.record.pinned_key in keys:
                yield Pin(state)
        elif not state.record.pin and not state.slot.is_learned:
            twins.sort(key=lambda each: (not each.record.pin, each.slot.target))
            donors = (each for each in twins if _is_behind(each, state, ledger))
            donor = next((each for each in donors if _take(state, each, ledger, sources)), None)
            if donor and donor.record.pin:
                yield Pin(state, donor.record.pin, ledger.owed_key(donor))


def _is_behind(state: SlotState, heir: SlotState, ledger: Ledger) -> bool:
    """Whether it must go on serving another version than its model's files hold."""
    if not (key := ledger.owed_key(state)):
        return False
    if state.record.pin or isinstance(state.desired, Unbuildable | Incomplete):
        return True
    if state.spec:
        return state.spec.version_key != key
    version = ledger.owed_version(state)
    return bool(version and heir.spec and version.digest != heir.spec.model.digest)


def _take(heir: SlotState, donor: SlotState, ledger: Ledger, sources: Sources) -> bool:
    key, version = ledger.owed_key(donor), ledger.owed_version(donor)
    engine, place = ledger.engine(donor.slot, key), place_of(heir.slot)
    if not key or not version or not engine or not (source := engine.source):
        return False
    tried = ledger.engine(heir.slot, version.keys.get(place))
    has_failed = tried and tried.stopped and tried.stopped[0] == "failed"
    if has_failed or not kept_model(source, sources):
        return False
    versions = ledger.by_model[heir.slot.model]
    own = versions.engines.setdefault(place, {})
    for other, theirs in versions.engines[place_of(donor.slot)].items():
        if theirs.is_rejected:
            versions.engine(place, other).is_rejected = True
    own[key] = Engine(source=source, graph=engine.graph)
    version.keys[place] = versions.serving[place] = key
    return True
