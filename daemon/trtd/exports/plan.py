"""What an export's folder should hold, given the slots."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trtd.controller.published import Publication, SlotView
from trtd.exports.claims import claims_of
from trtd.exports.exporter import Exporter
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
