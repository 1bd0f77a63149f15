"""What a repository should hold, given the board."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from trtd.backends.tensorrt import TensorRt
from trtd.config.exports import Export
from trtd.exports.publishes import Publish, Publishes
from trtd.exports.triton.control import why_unroutable
from trtd.exports.triton.names import Claim, assign
from trtd.service.board import SlotState
from trtd.service.wants import Removed, Unread
from trtd.store.layout import Slot
from trtd.store.manifest import Manifest


@dataclass(frozen=True)
class Wishes:
    place: dict[str, Publish] = field(default_factory=dict)
    withdraw: tuple[str, ...] = ()
    refusals: dict[Slot, str] = field(default_factory=dict)


def wishes_of(
    export: Export,
    target: str,
    board: Iterable[SlotState],
    publishes: Publishes,
    holders: Mapping[str, Slot],
) -> Wishes:
    """A Triton model that is neither to be placed nor withdrawn is left as it is."""
    states = {state.slot: state for state in board}
    claims = [
        Claim(slot, isinstance(state.want, Removed) and not state.record.pin)
        for slot, state in states.items()
        if slot.target == target and slot.profile
    ]
    slots, refusals = assign(claims, export.names, holders)
    place = {}
    for name, slot in slots.items():
        if slot and (publish := publishes.of(states[slot])):
            if why := _why_refused(export, name, publish.entry.manifest):
                refusals[slot] = why
            else:
                place[name] = publish
    unclaimed = {name: holder for name, holder in holders.items() if name not in slots}
    return Wishes(place, _surely_gone(unclaimed, target, states), refusals)


def _surely_gone(
    unclaimed: Mapping[str, Slot], target: str, states: Mapping[Slot, SlotState]
) -> tuple[str, ...]:
    # A model that has not been read may have more slots than the board shows, and so may a
    # target that the export has only just been pointed at.
    unread = {s.model for s in states if not s.profile or isinstance(states[s].want, Unread)}
    return tuple(
        name
        for name, holder in unclaimed.items()
        if holder.model not in unread and (holder.target == target or holder not in states)
    )


def _why_refused(export: Export, name: str, manifest: Manifest) -> str | None:
    if why := why_unservable(manifest.kind, manifest.recipe.backend, export.allow_rtx):
        return why
    return why_unroutable(name) if export.url else None


def why_unservable(kind: str, backend: str, allow_rtx: bool) -> str | None:
    cure = f'Export a target with backend = "{TensorRt.name}"'
    if kind != "plan":
        return f'{backend} made an engine of kind "{kind}", and only plans are exported. {cure}.'
    if backend != TensorRt.name and not allow_rtx:
        return (
            f"Triton loads classic TensorRT plans, and {backend} built this one. "
            f"{cure}, or set allow_rtx = true if your Triton can load it."
        )
    return None
