"""What an export's folder should hold, given the slots. A combined plan is exported only once."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trtd.builds.spec import BuildSpec
from trtd.config.exports import Export
from trtd.controller.published import Publication, SlotView
from trtd.exports.exporter import Claim, Exporter
from trtd.store.layout import Slot


@dataclass(frozen=True)
class ExportPlan:
    """A name that is neither to be placed nor withdrawn is left as it is."""

    place: dict[str, Publication] = field(default_factory=dict)
    withdraw: tuple[str, ...] = ()
    refusals: dict[Slot, str] = field(default_factory=dict)
    marks: dict[Slot, str] = field(default_factory=dict)  # Of the publications that it judged.
    # For each later profile of a combined plan, the slot from which that plan is exported.
    carriers: dict[Slot, Slot] = field(default_factory=dict)


def plan_export(exporter: Exporter[Any], target: str, slots: Iterable[SlotView]) -> ExportPlan:
    views = {view.slot: view for view in slots}
    taken = [
        view
        for slot, view in views.items()
        if slot.target == target
        and slot.profile
        and exporter.export.takes(slot.model, slot.profile)
    ]
    claims = claims_of(taken, exporter.export, set(exporter.exported().values()))
    assigned, refusals = exporter.assign(claims)
    place = {}
    for name, slot in assigned.items():
        if slot and (publication := views[slot].publication):
            if why := exporter.why_refused(name, publication.entry.manifest):
                refusals[slot] = why
            else:
                place[name] = publication
    # Until a slot has its engine again, the name that it will have is not certain.
    empty = {view.slot for view in taken if not view.entry}
    held = exporter.exported().items()
    unclaimed = {name: slot for name, slot in held if name not in assigned and slot not in empty}
    marks = {view.slot: view.publication.mark for view in taken if view.publication}
    carriers = {
        claim.slot: claim.slot._replace(profile=claim.combined[0])
        for claim in claims
        if claim.combined and claim.slot.profile != claim.combined[0]
    }
    for slot, first in carriers.items():
        if not exporter.export.takes(first.model, first.profile):
            refusals[slot] = f"its combined plan is exported from {first.label}. Include that too."
    return ExportPlan(place, _surely_gone(unclaimed, target, views), refusals, marks, carriers)


def _surely_gone(
    unclaimed: Mapping[str, Slot], target: str, views: Mapping[Slot, SlotView]
) -> tuple[str, ...]:
    # A model that has not been read may have more slots than are known, and so may a target
    # that the export has only just been pointed at.
    unread = {slot.model for slot, view in views.items() if not slot.profile or view.is_unread}
    return tuple(
        name
        for name, slot in unclaimed.items()
        if slot.model not in unread and (slot.target == target or slot not in views)
    )


def claims_of(views: Sequence[SlotView], export: Export, holders: Container[Slot]) -> list[Claim]:
    """A plan goes with its first profile's slot, unless that has gone or holds another plan.

    Then its next slot takes over, so that a plan which a slot serves is never withdrawn.
    """
    by_slot = {view.slot: view for view in views}
    claims = {view.slot: _claim(view) for view in views}

    def rank(claim: Claim) -> tuple[bool, bool, bool, bool, Slot]:
        is_later = claim.slot.profile != claim.combined[0]
        is_pinned, is_holder = by_slot[claim.slot].pin, claim.slot in holders
        return claim.retiring, is_later, not is_pinned, not is_holder, claim.slot

    exporting: dict[str, list[Claim]] = defaultdict(list)
    for claim in sorted((each for each in claims.values() if each.combined), key=rank):
        slot, first = claim.slot, claim.slot._replace(profile=claim.combined[0])
        if not export.takes(first.model, first.profile):
            continue
        carriers = (c.slot.profile for c in exporting[slot.model] if slot.profile in c.combined)
        carrier = next(carriers, None)
        may_wait = not carrier and first != slot and slot not in holders
        if may_wait and _is_next_for(by_slot.get(first), by_slot[slot]):
            continue
        if not carrier:
            exporting[slot.model].append(claim)
        profile = carrier or slot.profile
        claims[slot] = claim._replace(combined=tuple(dict.fromkeys((profile, *claim.combined))))
    return list(claims.values())


def _claim(view: SlotView) -> Claim:
    planned = view.desired.recipe if isinstance(view.desired, BuildSpec) else None
    recipe = view.entry.manifest.recipe if view.entry else planned
    combined = tuple(profile.name for profile in recipe.profiles) if recipe else ()
    return Claim(view.slot, view.is_retiring, combined, is_empty=not recipe)


def _is_next_for(first: SlotView | None, later: SlotView) -> bool:
    """Whether `first` is about to publish the plan that `later` has, or is to have."""
    if not first or first.pin or first.failure or not isinstance(first.desired, BuildSpec):
        return False
    if first.entry and first.entry.manifest.key == first.desired.key:
        return False
    return not later.entry or later.entry.manifest.key == first.desired.key
