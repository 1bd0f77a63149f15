"""One row for a slot and for the version that it must go on serving."""

from msgspec import structs

from trtd.controller.decide import Action, Fail, KeptBack, NoOp, Wait
from trtd.controller.desired import Removed
from trtd.controller.slot_table import SlotState
from trtd.status.report import WARNING, Row


def with_served(row: Row, state: SlotState, own: Row, version: str, is_in_place: bool) -> Row:
    """`row` is of the model's present version, and `own` of `version`, which is to be served."""
    assert state.served
    action = state.served.action
    if state.record.pin:
        return _pinned(row, state, own, version, is_in_place)
    if isinstance(action, Fail) and action.message != row.error:
        fault = "fails a check" if row.loadable else "cannot be built again for this host"
        note = f"{WARNING}the served {version} {fault}: {action.message}"
        return structs.replace(row, notes=(note, *row.notes))
    if not _is_busy(action):
        return row
    doing = f"the served {version} is being {'checked' if row.loadable else 'built'} again"
    reason = _joined(row.reason, f"{doing} ({own.reason})" if own.reason else doing)
    return structs.replace(row, reason=reason, detail=structs.replace(row.detail, busy=True))


def kept_back(row: Row, action: Action) -> Row:
    """For a slot that a pin keeps from following its model. `action` is its own next step."""
    if isinstance(action, NoOp):
        return row
    reason = row.reason
    if not isinstance(action, KeptBack):
        reason = _joined(reason, "the pin keeps back any new version, until `trtd unpin`")
    return structs.replace(row, reason=reason, kept_back=True)


def _pinned(row: Row, state: SlotState, own: Row, version: str, is_in_place: bool) -> Row:
    assert state.served
    action = state.served.action
    serves = isinstance(action, NoOp) or (is_in_place and row.loadable is not False)
    error = own.error and f"it is pinned to {version}: {own.error}"
    waits_for = action.reason if isinstance(action, Wait) else None
    detail = structs.replace(
        row.detail,
        busy=_is_busy(action) or (serves and _is_busy(state.action)),
        stuck=isinstance(action, Wait) and action.stuck,
        idle=False,
        sources={} if isinstance(state.desired, Removed) else row.detail.sources,
    )
    if serves:
        reason = _joined(row.reason, waits_for)
    else:
        reason = _joined(f"it is pinned to {version}", own.reason) if not error else None
    return structs.replace(
        row,
        state="pinned" if serves else own.state,
        reason=reason,
        key=own.key if error else row.key,  # For `logs`.
        error="\n".join(filter(None, (error, row.error))) or None,
        detail=detail,
    )


def _is_busy(action: Action) -> bool:
    return not (isinstance(action, NoOp | Fail) or (isinstance(action, Wait) and action.stuck))


def _joined(*reasons: str | None) -> str | None:
    return "; ".join(filter(None, reasons)) or None
