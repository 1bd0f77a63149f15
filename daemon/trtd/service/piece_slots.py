"""Works out one model's hidden slots from the partitioned entries that its own slots lead to."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass, field

import msgspec

from trtd.concurrency import in_thread
from trtd.service import pieces
from trtd.service.board import Board, SlotState
from trtd.service.decide import Fail
from trtd.service.parts import Parts
from trtd.service.views import Viewer
from trtd.service.wants import Unread, Want
from trtd.store.entries import Damaged, Entry
from trtd.store.layout import Slot


@dataclass
class PieceSlots:
    wants: dict[Slot, Want] = field(default_factory=dict)
    # For each of the model's slots, those that its next or pinned entry needs.
    needed_by: dict[SlotState, list[Slot]] = field(default_factory=dict)


def piece_slots(parts: Parts, name: str, viewer: Viewer) -> PieceSlots:
    parents, existing = parts.board.of_model(name).values(), parts.board.pieces_of(name)
    found = PieceSlots()
    try:
        for parent in parents:
            if wants := _ordered_by(parent, parts, viewer):
                found.wants |= wants
                found.needed_by[parent] = list(wants)
    except OSError:  # Not knowing is not staleness. The model's own row will say what is wrong.
        return PieceSlots(dict.fromkeys(existing, pieces.KEPT))
    unsure = {parent.slot.target for parent in parents if _pieces_are_unknown(parent)}
    # Sessions go on using the published entry while its successor is built, or if that fails.
    in_use = {
        (parent.slot.target, piece)
        for parent in parents
        if parent.entry
        for piece in pieces.names_in(parent.entry, name)
    }
    # A piece's former ranges serve until it has an engine for those that were traced last.
    in_use -= {
        slot[:2]
        for slot, state in existing.items()
        if state.published and slot in found.wants and not slot.is_learned
    }
    for slot, state in existing.items():
        if slot.target in unsure or (state.published and slot[:2] in in_use):
            found.wants.setdefault(slot, pieces.KEPT)
        elif state.published:
            found.wants.setdefault(slot, pieces.UNUSED)
    return found


def _pieces_are_unknown(parent: SlotState) -> bool:
    """A model whose entry was damaged or lost is cut again, most likely into the same pieces."""
    lacks_a_cut = parent.order and parent.order.recipe.partition and not parent.entry
    is_being_cut = bool(lacks_a_cut) and not isinstance(parent.action, Fail)
    return is_being_cut or isinstance(parent.want, Unread)


def _ordered_by(parent: SlotState, parts: Parts, viewer: Viewer) -> dict[Slot, Want]:
    order, (target, name, _) = parent.order, parent.slot
    if not order or not (order.recipe.partition or parent.record.pin):
        return {}
    view = viewer.look(parent, settles_at=0.0, is_building=False).view
    entry, tracked = view.pin or view.candidate, parts.catalogue.models.get(name)
    layers = tracked.reading.layers if tracked and tracked.reading else None
    if not isinstance(entry, Entry) or not layers or target not in layers.builds:
        return {}
    build = layers.builds[target]
    lessons = list(parts.learned.of(target, name).items())
    learned = dict(lessons[: build.most_learned]) if build.learns_pieces else {}
    try:
        return dict(pieces.wants_for(parent, entry, build, learned, parts.tools))
    except (msgspec.DecodeError, ValueError, LookupError):
        parts.mark_damaged(parts.entries.condemn(entry.id, "damaged: its pieces cannot be read"))
        return {}


def is_needed_by(scope: Collection[Slot], slot: Slot, board: Board) -> bool:
    parents = (state for own, state in board.of_model(slot.owner).items() if own in scope)
    return any(piece.slot == slot for parent in parents for piece in parent.pieces)


async def doubt_graphs(parts: Parts, name: str) -> None:
    """A piece's graph was not as its entry says, so that entry must be made again."""
    for parent in parts.board.of_model(name).values():
        with contextlib.suppress(OSError):
            found = parts.entries.open(parent.candidate) if parent.candidate else None
            if isinstance(found, Entry):
                found = await in_thread(parts.entries.verify_digests, found)
            if isinstance(found, Damaged):
                parts.mark_damaged(found)
    parts.mark(name)
