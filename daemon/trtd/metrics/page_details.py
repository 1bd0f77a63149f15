"""What a row of the status page opens to: what a held version changes, its inputs, its history."""

from collections.abc import Iterator
from typing import Any

from trtd.base.accuracy import Accuracy
from trtd.base.text import escape_controls, plural
from trtd.config.units import format_size
from trtd.controller.slot_table import SlotState
from trtd.status import wording
from trtd.status.report import Row
from trtd.status.versions import SlotSummary, VersionSummary, summarise
from trtd.store.manifest import Binding
from trtd.store.versions import Versions


def is_public(state: SlotState) -> bool:
    return bool(state.audience and state.audience.is_everyone)


def figures(precision: str | None, accuracy: Accuracy | None, size: int | None) -> dict[str, Any]:
    """The columns that a slot and a version share. `size` is None if there is no engine."""
    return {
        "precision": precision,
        "accuracy": wording.short_accuracy(accuracy) if accuracy else size and "not compared",
        "onSamples": bool(accuracy and accuracy.inputs == "samples"),
        "size": size and format_size(size),
    }


def details(row: Row, state: SlotState, versions: Versions | None) -> dict[str, Any]:
    inputs = state.entry.manifest.inputs_for(state.slot.profile) if state.entry else ()
    sections = {
        "Accuracy": [str(row.accuracy)] if row.accuracy else (),
        "Inputs": (f"{each.name} {each.dtype}: {_sizes(each)}" for each in inputs),
        "Notes": wording.plain_notes(row),
    }
    history = list(_history(row, versions)) if versions else []
    shown = _public_ids(versions) if versions and is_public(state) else set()
    left_out = sum(version.version not in shown for version, _ in history)
    return {
        "changes": [*map(escape_controls, _changes(row, state))] if row.held else [],
        "sections": [(title, [*map(escape_controls, lines)]) for title, lines in sections.items()],
        "history": [_version(*each) for each in history if each[0].version in shown],
        "leftOut": _why_left_out(left_out),
    }


def _changes(row: Row, state: SlotState) -> Iterator[str]:
    yield from row.interface_changes
    if state.drift:
        yield f"its drift from the serving version {state.drift}"
    if is_public(state):
        yield from (f"{field}: {old} -> {new}" for field, old, new in row.detail.differences)


def _sizes(binding: Binding) -> str:
    """As in "1..8 x 1..512, tuned for 1 x 128"."""
    bounds = binding.values or binding.range
    if not bounds:
        return " x ".join("any" if size < 0 else str(size) for size in binding.shape) or "scalar"
    pairs = zip(bounds.min, bounds.max, strict=True)
    separator = ", " if binding.values else " x "
    text = separator.join(str(low) if low == high else f"{low}..{high}" for low, high in pairs)
    if bounds.min != bounds.max:
        text += f", tuned for {separator.join(map(str, bounds.opt))}"
    return f"values {text}" if binding.values else text or "scalar"


def _history(row: Row, versions: Versions) -> Iterator[tuple[VersionSummary, SlotSummary]]:
    """A version that failed before its profiles were known is in the history of them all."""
    for version in summarise(versions, row.target):
        own = (s for s in version.slots if s.profile in (row.profile, None) or not row.profile)
        if slot := next(own, None):
            yield version, slot


def _public_ids(versions: Versions) -> set[str]:
    """Goes by who could read each version's files when the model last had them."""
    last = {each.digest: each.audience for each in versions.arrivals if each.audience}
    public = {digest for digest, audience in last.items() if audience.is_everyone}
    return {each.id for each in versions.arrivals if each.digest in public}


def _why_left_out(count: int) -> str | None:
    if not count:
        return None
    what = f"{plural(count, 'version')} that not everyone may read"
    return f"This page leaves out {what}. `trtd history` lists them all."


def _version(version: VersionSummary, own: SlotSummary) -> dict[str, Any]:
    return {
        "version": version.version,
        "label": escape_controls(version.label or ""),
        "cameAt": version.came_at,
        "state": own.state,
        "reason": escape_controls(own.reason or "").partition("\n")[0],
        **figures(own.precision, own.accuracy, own.size),
    }
