"""Says in one row what a slot is serving, what trtd is doing about it, and why."""

import os

from msgspec import structs

from trtd.builds.ticket import Ticket
from trtd.disk import Stamp
from trtd.host.readings import Target
from trtd.models.reading import Reading
from trtd.recipes import diff
from trtd.recipes.orders import Unbuildable
from trtd.service import staleness
from trtd.service.board import SlotState
from trtd.service.decide import Fail, Leave, Publish, Wait
from trtd.service.views import Sight
from trtd.service.wants import Idle, Removed, Unread
from trtd.status.report import Progress, Row, RowDetail, Serving, State
from trtd.store.entries import Entry
from trtd.store.layout import Layout


def row_for(
    state: SlotState, sight: Sight, target: Target | None, reading: Reading | None, layout: Layout
) -> Row:
    slot, order, entry, action = state.slot, state.order, state.entry, state.action
    is_idle = isinstance(state.want, Idle)
    loadable = None if is_idle else staleness.is_loadable(state.published, target)
    verdict = sight.view.verdict if sight.view.candidate == entry else None
    serving, stale = _serving(state, sight, loadable)
    cause = stale or (state.cause if state.forced else None)
    waits_for = action.reason if isinstance(action, Wait) else None
    main = _main_file(state)
    notes = (*_notes(state), *(verdict.notes if verdict else ()), *sight.notes)
    changes = []
    if entry and order and stale:
        changes = diff.differences(entry.manifest.recipe, order.recipe)
    return Row(
        slot.target,
        slot.model,
        slot.profile or None,
        _state(state),
        serving,
        loadable,
        path=os.path.join(layout.engines_dir, str(slot), main) if state.published else None,
        key=state.key,
        reason=_joined(cause, waits_for),
        error=action.message if isinstance(action, Fail) else None,
        notes=tuple(dict.fromkeys(notes)),
        retiring=isinstance(state.want, Removed) and not state.record.pin,
        detail=RowDetail(
            state.published.id if state.published else None,
            entry.manifest.files[main].size if entry else None,
            tuple(changes),
            isinstance(action, Wait) and action.stuck,
            is_idle,
            isinstance(state.want, Unbuildable),
            verdict.cosine if verdict else None,
            _sources(state, reading),
        ),
    )


def with_progress(row: Row, ticket: Ticket | None) -> Row:
    """Progress changes too often to reconcile on, so it is added when a report is made."""
    if not ticket or row.state != "queued":
        return row
    reason = _joined(row.reason, ticket.held_by)
    if ticket.started_at is None:
        return structs.replace(row, reason=reason)
    progress = Progress(ticket.phase, ticket.fraction, round(ticket.elapsed, 1))
    return structs.replace(row, state="building", reason=reason, progress=progress)


def _joined(*reasons: str | None) -> str | None:
    return "; ".join(filter(None, reasons)) or None


def _main_file(state: SlotState) -> str:
    if state.entry:
        return state.entry.manifest.main
    return state.order.backend.main if state.order else "model.engine"


def _notes(state: SlotState) -> tuple[str, ...]:
    order, entry = state.order, state.entry
    if not order:
        return entry.manifest.notes if entry else ()
    return order.slot_notes + (entry.manifest.notes if entry else order.engine_notes)


def _state(state: SlotState) -> State:
    match state.action:
        case Leave():
            return "pinned" if state.record.pin else "ready"
        case Fail():
            return "failed"
        case Wait():
            return "waiting"
        case Publish():
            return "building"
        case _:
            return "queued"


def _serving(state: SlotState, sight: Sight, loadable: bool | None) -> tuple[Serving, str | None]:
    """And why it is stale, where the row's error or wait does not say so already."""
    published, before, verdict = state.published, state.row, sight.view.verdict
    if published is None:
        return "none", None
    if not isinstance(published, Entry):
        return "stale", published.reason
    if isinstance(state.want, Unread):
        same = before and before.detail.entry == published.id and before.serving == "current"
        return ("current" if same and loadable is not False else "stale"), None
    if not state.order or sight.stale:
        return "stale", sight.stale
    if verdict and verdict.error and sight.view.candidate == published:
        return "stale", "it fails the accuracy gate"
    return "current", None


def _sources(
    state: SlotState, reading: Reading | None
) -> dict[str, tuple[Stamp | None, str | None]]:
    if isinstance(state.want, Unread) or not reading:
        return state.row.detail.sources if state.row else {}
    digests = reading.digests
    return {path: (stamp, digests.get(path)) for path, stamp in reading.seen.items()}
