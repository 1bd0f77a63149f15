"""Says in one row what a slot is serving, what trtd is doing about it, and why."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from trtd.base.disk import Stamp
from trtd.base.names import piece_name
from trtd.base.precisions import Precision
from trtd.base.text import listed, printable
from trtd.builds.interface_notes import interface_notes
from trtd.builds.spec import Unbuildable
from trtd.controller import staleness
from trtd.controller.decide import Fail, Hold, NoOp, Publish, Wait
from trtd.controller.desired import Idle, Unread
from trtd.controller.observer import Assessment
from trtd.controller.review import is_rebuild
from trtd.controller.slot_table import SlotState, SlotTable
from trtd.host.prober import HostProber
from trtd.models.results import ReadResult
from trtd.recipes import diff
from trtd.recipes.gates import lowest_precision
from trtd.status.report import WARNING, Row, RowDetail, Serving, State
from trtd.status.wording import short_ranges
from trtd.store.entries import Damaged, Entries, Entry
from trtd.store.layout import Layout

SMALL_SHARE = 0.5


class Placement(NamedTuple):
    """How much of a partitioned model runs in engines."""

    share: float
    warning: str | None


def placement_of(state: SlotState, table: SlotTable) -> Placement | None:
    """Goes by the engines that are published, since a piece that failed stays on the CPU."""
    if not state.entry or not (manifest := state.entry.manifest).pieces:
        return None
    built = {slot[:2] for slot, piece in table.pieces_of(state.slot.model).items() if piece.entry}
    # With no weights at all, each piece counts the same.
    has_weights = any(piece.weight_bytes for piece in manifest.pieces)
    weights: dict[bool, list[int]] = {True: [], False: []}  # By whether it has an engine.
    for piece in manifest.pieces:
        digests = (manifest.files[name].sha256 for name in piece.files if name in manifest.files)
        name = piece_name(state.slot.model, digests)
        in_engine = piece.runs_on == "engine" and (state.slot.target, name) in built
        weights[in_engine].append(piece.weight_bytes if has_weights else 1)
    share = round(sum(weights[True]) / sum(weights[True] + weights[False]), 4)
    if share >= SMALL_SHARE:
        return Placement(share, None)
    if not weights[True]:
        fact = "it has no engine, so all of it runs"
    elif has_weights:
        fact = f"only {share:.1%} of its weights are in engines, and the rest runs"
    else:
        fact = f"{len(weights[False])} of its {len(manifest.pieces)} pieces run"
    cure = f"`trtd explain {state.slot.label}` says why"
    return Placement(share, f"{WARNING}{fact} on the CPU, in ONNX Runtime. {cure}")


@dataclass
class RowBuilder:
    layout: Layout
    prober: HostProber

    def build(
        self,
        state: SlotState,
        assessment: Assessment,
        reading: ReadResult | None,
        placement: Placement | None,
    ) -> Row:
        slot, spec, entry, action = state.slot, state.spec, state.entry, state.action
        target = self.prober.targets.get(slot.target)
        is_idle = isinstance(state.desired, Idle)
        verdict = assessment.observed.verdict if assessment.observed.candidate == entry else None
        accuracy = verdict.accuracy if verdict else None
        if entry and assessment.observed.candidate != entry:
            accuracy = Entries(self.layout).accuracy(entry.id)
        loadable = None if is_idle else staleness.is_loadable(state.published, target)
        if assessment.fails_here:
            loadable = False
        serving, stale = _serving(state, assessment, loadable)
        cause = stale or (state.cause if state.forced and not isinstance(action, NoOp) else None)
        waits_for = action.reason if isinstance(action, Wait) else None
        notes = (*_notes(state), *(verdict.notes if verdict else ()), *assessment.notes)
        held = action.held if isinstance(action, Hold) else None
        if drift := state.drift if held else state.published_drift:
            other = "the serving version" if held else "the version before"
            is_said = held and "drift" in held.kinds
            notes += () if is_said else (f"its drift from {other} {drift}",)
        changes = []
        if entry and spec and stale:
            changes = diff.differences(entry.manifest.recipe, spec.recipe)
        return Row(
            slot.target,
            slot.model,
            slot.profile or None,
            _state(state),
            serving,
            loadable,
            path=self._path(state),
            key=state.key,
            reason=_joined(None if held else cause, waits_for),
            error=action.message if isinstance(action, Fail) else None,
            notes=tuple(dict.fromkeys((*_warnings(state, placement), *notes))),
            retiring=state.is_retiring,
            held=bool(held),
            held_for=held.kinds if held else (),
            drift=drift.value if drift else None,
            interface_changes=held.changes if held else state.interface_changes,
            engine_weight_share=placement.share if placement else None,
            precision=_precision(state),
            accuracy=accuracy,
            detail=RowDetail(
                state.published.id if state.published else None,
                entry.manifest.files[entry.manifest.main].size if entry else None,
                tuple(changes),
                isinstance(action, Wait) and action.stuck,
                is_idle,
                isinstance(state.desired, Unbuildable),
                _sources(state, reading),
                held.version if held else None,
                origin=reading.found.source if reading else None,
                is_unfit=assessment.fails_here or isinstance(state.published, Damaged),
                picked_by=_picked_by(state, reading),
                ranges=_ranges(state),
            ),
        )

    def failed(self, state: SlotState, message: str) -> Row:
        """For a model that met a bug. It uses little, so as not to meet the bug again."""
        (target, model, profile), path = state.slot, self._path(state)
        serving: Serving = "stale" if path else "none"
        return Row(
            target, model, profile or None, "failed", serving, None, path=path, error=message
        )

    def _path(self, state: SlotState) -> str | None:
        main = state.spec.backend.main if state.spec else "model.engine"
        main = state.entry.manifest.main if state.entry else main
        return f"{self.layout.engines_dir}/{state.slot}/{main}" if state.published else None


def _precision(state: SlotState) -> Precision | None:
    """Of what it serves, or else of what it is to serve."""
    spec, recipe = state.spec, state.entry.manifest.recipe if state.entry else None
    if spec and (not recipe or recipe.has_model_of(spec.recipe)):
        rest_in_fp32 = bool(state.entry and state.entry.manifest.rest_in_fp32)
        return lowest_precision(recipe or spec.recipe, spec.model.info, rest_in_fp32)
    return recipe.settings.precision if recipe else None


def _ranges(state: SlotState) -> str:
    inputs = state.entry.manifest.inputs_for(state.slot.profile) if state.entry else ()
    return sys.intern(short_ranges(inputs))  # Many slots have the same.


def _joined(*reasons: str | None) -> str | None:
    return "; ".join(filter(None, reasons)) or None


def _warnings(state: SlotState, placement: Placement | None) -> Iterator[str]:
    if changes := state.interface_changes:
        yield f"{WARNING}its interface changed when this engine was published: {listed(changes)}"
    if placement and placement.warning:
        yield placement.warning


def _notes(state: SlotState) -> tuple[str, ...]:
    spec, entry = state.spec, state.entry
    if not spec:
        return entry.manifest.notes if entry else ()
    if not entry:
        return spec.slot_notes + spec.engine_notes
    if state.record.pin and not is_rebuild(entry.manifest.recipe, spec.recipe):
        return entry.manifest.notes  # The spec's are of a version that it does not serve.
    return spec.slot_notes + entry.manifest.notes + interface_notes(spec, entry.manifest)


def _state(state: SlotState) -> State:
    match state.action:
        case NoOp():
            return "pinned" if state.record.pin else "ready"
        case Fail():
            return "failed"
        case Wait():
            return "waiting"
        case Publish():
            return "building"
        case _:
            return "queued"


def _serving(
    state: SlotState, assessment: Assessment, loadable: bool | None
) -> tuple[Serving, str | None]:
    """And why it is stale, where the row's error or wait does not say so already."""
    published, before, verdict = state.published, state.row, assessment.observed.verdict
    if published is None:
        return "none", None
    if not isinstance(published, Entry):
        return "stale", published.reason
    if isinstance(state.desired, Unread):
        same = before and before.detail.entry == published.id and before.serving == "current"
        return ("current" if same and loadable is not False else "stale"), None
    if not state.spec or assessment.stale:
        return "stale", assessment.stale
    if state.spec.incompatibility or assessment.fails_here:
        return "stale", None
    if verdict and verdict.error and assessment.observed.candidate == published:
        return "stale", "it fails the accuracy gate"
    return "current", None


def _picked_by(state: SlotState, reading: ReadResult | None) -> tuple[str, ...]:
    if not reading or not reading.layers:
        return state.row.detail.picked_by if state.row else ()
    fixed = [profile.fixed for profile in reading.layers.profiles.values()]
    names = sorted({name for each in fixed for name in each})
    return tuple(name for name in names if len({each.get(name) for each in fixed}) > 1)


def _sources(
    state: SlotState, reading: ReadResult | None
) -> dict[str, tuple[Stamp | None, str | None]]:
    if isinstance(state.desired, Unread) or not reading:
        return state.row.detail.sources if state.row else {}
    digests = reading.digests
    # JSON cannot hold a name that is not UTF-8, and such a model is refused whatever it holds.
    named = (path for path in reading.seen if printable(path) == path)
    return {path: (reading.seen[path], digests.get(path)) for path in named}
