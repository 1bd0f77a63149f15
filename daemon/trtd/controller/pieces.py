"""Plans the hidden slots of a partitioned model, and reports how far their engines have got.

A piece has a spec like any other model, so it is built, checked, audited and kept like one.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import msgspec

from trtd.base.concurrency import in_thread
from trtd.base.disk import Stamp
from trtd.base.names import piece_name
from trtd.builds.partitions import PieceInfos
from trtd.builds.spec import BuildSpec, Unbuildable, make_piece_spec
from trtd.config.build import BuildConfig
from trtd.controller.decide import Fail, NoOp, Wait
from trtd.controller.desired import DesiredState, Removed, Unread
from trtd.controller.observer import Observer
from trtd.controller.slot_table import SlotState, SlotTable
from trtd.host.prober import HostProber
from trtd.models.access import AllowedPaths
from trtd.models.info import ModelInfo
from trtd.models.results import SourceFile, SourceModel
from trtd.recipes.recipe import fingerprint
from trtd.shapes.axes import Resolved
from trtd.shapes.misses import Learned
from trtd.status.report import WARNING
from trtd.store.entries import Damaged, Entries, Entry
from trtd.store.layout import Slot
from trtd.store.manifest import Piece
from trtd.store.records import LearnedProfiles
from trtd.store.slots import name_fault

KEPT = Unread("its model's published entry still uses it", stuck=True)
UNUSED = Removed("no partitioned entry uses it", at_once=True)


@dataclass
class PiecePlanner:
    table: SlotTable
    prober: HostProber
    learned: LearnedProfiles
    entries: Entries
    observer: Observer

    def plan(self, name: str) -> tuple[dict[Slot, DesiredState], dict[SlotState, list[Slot]]]:
        """The pieces' desired states, and which of them each of the model's own slots needs."""
        own, existing = self.table.of_model(name).values(), self.table.pieces_of(name)
        # Two versions may want one piece with different settings. The later in this list has it.
        parents = [p for s in own for p in (s.lanes if s.record.pin else reversed(s.lanes))]
        try:
            by_parent = {parent: self._required_by(parent) for parent in parents}
        except OSError:  # Keep them all. The model's own row reports the error.
            return dict.fromkeys(existing, KEPT), {}
        desired = {slot: state for each in by_parent.values() for slot, state in each.items()}
        unsure = {parent.slot.target for parent in parents if _pieces_are_unknown(parent)}
        # Sessions go on using the published entry while its successor is built, or if that fails.
        in_use = {(p.slot.target, n) for p in parents if p.entry for n in _by_name(p.entry, name)}
        # A piece's former ranges serve until it has an engine for those that were traced last.
        in_use -= {
            slot[:2]
            for slot, state in existing.items()
            if state.published and slot in desired and not slot.is_learned
        }
        for slot, state in existing.items():
            if slot.target in unsure or (state.published and slot[:2] in in_use):
                desired.setdefault(slot, KEPT)
            elif state.published:
                desired.setdefault(slot, UNUSED)
        return desired, {parent: list(each) for parent, each in by_parent.items()}

    async def verify_graphs(self, name: str) -> None:
        """A piece's graph did not match its digest, so find the damaged partitioned entry."""
        for parent in (p for state in self.table.of_model(name).values() for p in state.lanes):
            with contextlib.suppress(OSError):
                found = self.entries.open(parent.candidate) if parent.candidate else None
                if isinstance(found, Entry):
                    found = await in_thread(self.entries.verify_digests, found)
                if isinstance(found, Damaged):
                    self.table.mark_damaged(found)

    def _required_by(self, parent: SlotState) -> dict[Slot, DesiredState]:
        if not (spec := parent.spec) or not (spec.recipe.partition or parent.pin):
            return {}
        observed = self.observer.look(parent, settles_at=0.0, is_building=False).observed
        if not isinstance(entry := observed.pin or observed.candidate, Entry):
            return {}
        try:
            return dict(self._specs(parent.slot.model, spec, entry, spec.build))
        except (msgspec.DecodeError, ValueError, LookupError):
            reason = "damaged: its pieces cannot be read"
            self.table.mark_damaged(self.entries.mark_damaged(entry.id, reason))
            return {}

    def _specs(
        self, owner: str, parent: BuildSpec, entry: Entry, build: BuildConfig
    ) -> Iterator[tuple[Slot, DesiredState]]:
        target, cut, tools = parent.target, entry.manifest.recipe, self.prober.tools
        most = build.most_learned if build.learns_pieces else 0
        learned = list(islice(self.learned.of(target.name, owner).items(), most))
        for name, piece in _by_name(entry, owner).items():
            model, label = _model(entry, piece), f"{piece.files[0]} of {parent.label}"
            traced = Learned(piece.shapes, piece.values)
            profiles = {f"traced-{fingerprint(traced)[:12]}": traced} | {
                profile: ranges
                for profile, ranges in learned
                if ranges.piece == model.info.outputs[0].name and ranges.fits(model.info.inputs)
            }
            for profile, ranges in profiles.items():
                slot = Slot(target.name, name, profile)
                resolved = Resolved(ranges.shapes, ranges.values)
                if fault := name_fault(slot):
                    yield slot, Unbuildable(f"{label}: {fault}")
                else:
                    yield slot, make_piece_spec(label, model, resolved, cut, build, target, tools)


def wait_for(states: Sequence[SlotState], is_published: bool) -> Wait | None:
    """Only traced pieces delay a publish, since clients could go on adding learned ones."""
    awaited = [s for s in states if is_published or not s.slot.is_learned]
    left = [s for s in awaited if s.publishing or not isinstance(s.action, NoOp | Fail)]
    if not left:
        return None
    waits = [state.action for state in left if isinstance(state.action, Wait)]
    reason = f"building its pieces: {len(awaited) - len(left)} of {len(awaited)} engines done"
    stuck = len(waits) == len(left) and all(wait.stuck for wait in waits)
    return Wait(f"{reason}; {waits[0].reason}" if waits else reason, stuck=stuck)


def lack_of_engines(parent: SlotState, entry: Entry | None) -> Fail | None:
    """For a partitioned entry whose pieces are all done. On the CPU alone it is no success."""
    if not entry or not entry.manifest.pieces or any(piece.entry for piece in parent.pieces):
        return None
    failed = [piece.action.message for piece in parent.pieces if isinstance(piece.action, Fail)]
    why = next(iter(failed), "; ".join(dict.fromkeys(p.why for p in entry.manifest.pieces)))
    label = parent.spec.label if parent.spec else parent.slot.label
    first, newline, rest = why.partition("\n")
    return Fail(
        f"{label}: no piece of it gets an engine: {first.rstrip('.')}. To run all of it on the "
        f'CPU, remove partition, and use a target with backend = "onnxruntime".{newline}{rest}'
    )


def failure_notes(states: Sequence[SlotState]) -> Iterator[str]:
    for state in states:
        if isinstance(state.action, Fail):
            has_engine = state.entry and not (state.row and state.row.detail.is_unfit)
            place = "its earlier engine" if has_engine else "ONNX Runtime"
            yield f"{WARNING}a piece is left on {place}: {state.action.message}"


def _pieces_are_unknown(parent: SlotState) -> bool:
    """A model whose entry was damaged or lost is cut again, most likely into the same pieces."""
    lacks_a_cut = parent.spec and parent.spec.recipe.partition and not parent.entry
    is_being_cut = bool(lacks_a_cut) and not isinstance(parent.action, Fail)
    return is_being_cut or isinstance(parent.desired, Unread)


def _by_name(entry: Entry, model: str) -> dict[str, Piece]:
    """The pieces that get an engine, by the name of their slots."""
    files = entry.manifest.files
    return {
        piece_name(model, (files[name].sha256 for name in piece.files if name in files)): piece
        for piece in entry.manifest.pieces
        if piece.runs_on == "engine"
    }


def _model(entry: Entry, piece: Piece) -> SourceModel:
    def source(name: str) -> SourceFile:
        stored = entry.manifest.files[name]
        return SourceFile(str(entry.folder / name), Stamp(0, stored.size, 0, 0), stored.sha256)

    graph, *external = piece.files
    info, data = _infos(entry.main)[graph], {name: source(name) for name in external}
    return SourceModel(source(graph), info, data, {}, AllowedPaths((entry.folder,)))


@functools.lru_cache(maxsize=256)
def _infos(path: Path) -> dict[str, ModelInfo]:
    """Safe to cache: an entry never changes, and its folder's name is never used again."""
    return msgspec.json.decode(path.read_bytes(), type=PieceInfos).by_graph
