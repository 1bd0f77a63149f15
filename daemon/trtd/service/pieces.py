"""What the hidden slots of a partitioned model should hold, and what they mean for the model.

A piece is ordered like any other model, so it is built, checked, audited and kept like one.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from trtd.builds.partitioning import Outlines
from trtd.config.build import Build
from trtd.disk import Stamp
from trtd.models.limits import Limits
from trtd.models.opening import Bounds
from trtd.models.outline import Outline
from trtd.models.reading import Model, SourceFile
from trtd.recipes.learning import Learned
from trtd.recipes.orders import Tools, Unbuildable, make_piece_order
from trtd.recipes.recipe import fingerprint
from trtd.recipes.shapes import Resolved
from trtd.service.board import SlotState
from trtd.service.decide import Fail, Leave, Wait
from trtd.service.wants import Removed, Unread, Want
from trtd.store.entries import Entry
from trtd.store.layout import Slot
from trtd.store.manifest import Piece
from trtd.store.names import piece_name
from trtd.store.slots import name_fault

KEPT = Unread("its model's published entry still uses it", stuck=True)
UNUSED = Removed("no partitioned entry uses it", at_once=True)


@dataclass(frozen=True)
class Progress:
    """How far the pieces of one partitioned entry have got."""

    wait: Wait | None = None
    notes: tuple[str, ...] = ()


def names_in(entry: Entry, model: str) -> dict[str, Piece]:
    """The pieces that are worth an engine, by the name of their slots."""
    files = entry.manifest.files
    return {
        piece_name(model, (files[name].sha256 for name in piece.files if name in files)): piece
        for piece in entry.manifest.pieces
        if piece.runs_on == "engine"
    }


def wants_for(
    parent: SlotState, entry: Entry, build: Build, learned: Mapping[str, Learned], tools: Tools
) -> Iterator[tuple[Slot, Want]]:
    assert parent.order
    for name, piece in names_in(entry, parent.slot.model).items():
        model, label = _model(entry, piece), f"{piece.files[0]} of {parent.order.label}"
        traced = Learned(piece.shapes, piece.values)
        profiles = {f"traced-{fingerprint(traced)[:12]}": traced} | {
            profile: lesson
            for profile, lesson in learned.items()
            if lesson.piece == model.outline.outputs[0].name and lesson.fits(model.outline.inputs)
        }
        for profile, ranges in profiles.items():
            slot = Slot(parent.slot.target, name, profile)
            resolved, target = Resolved(ranges.shapes, ranges.values), parent.order.target
            if fault := name_fault(slot):
                yield slot, Unbuildable(f"{label}: {fault}")
            else:
                cut = entry.manifest.recipe
                yield slot, make_piece_order(label, model, resolved, cut, build, target, tools)


def progress(states: Sequence[SlotState], is_published: bool) -> Progress:
    """Only traced pieces hold back a publish: misses could go on for ever."""
    notes = tuple(
        f"left on {'its earlier engine' if state.entry else 'ONNX Runtime'}: {state.action.message}"
        for state in states
        if isinstance(state.action, Fail)
    )
    awaited = [s for s in states if is_published or not s.slot.is_learned]
    left = [s for s in awaited if s.publishing or not isinstance(s.action, Leave | Fail)]
    waits = [state.action for state in left if isinstance(state.action, Wait)]
    if not left:
        return Progress(None, notes)
    reason = f"building its pieces: {len(awaited) - len(left)} of {len(awaited)} engines done"
    stuck = len(waits) == len(left) and all(wait.stuck for wait in waits)
    return Progress(Wait(f"{reason}; {waits[0].reason}" if waits else reason, stuck=stuck), notes)


def _model(entry: Entry, piece: Piece) -> Model:
    def source(name: str) -> SourceFile:
        stored = entry.manifest.files[name]
        return SourceFile(str(entry.folder / name), Stamp(0, stored.size, 0, 0), stored.sha256)

    graph, *external = piece.files
    outline, data = _outlines(entry.main)[graph], {name: source(name) for name in external}
    return Model(source(graph), outline, data, {}, Limits(), Bounds((entry.folder,)))


@functools.lru_cache(maxsize=256)
def _outlines(path: Path) -> dict[str, Outline]:
    """An entry never changes, and its folder's name is never used again."""
    return msgspec.json.decode(path.read_bytes(), type=Outlines).by_graph
