"""Finds what slots published before, and pins them to it."""

from trtd.errors import TrtdError
from trtd.service import staleness
from trtd.service.board import SlotState
from trtd.service.parts import Parts
from trtd.service.wants import Idle
from trtd.store.entries import Entry


def pin_earlier(parts: Parts, chosen: list[SlotState], force: bool) -> list[SlotState]:
    """All or none, since half a rollback leaves a model's profiles on different weights."""
    chosen = [state for state in chosen if not isinstance(state.want, Idle)] or chosen
    # What was learned since the update has nothing to go back to, so it goes altogether.
    recent = [s for s in chosen if s.slot.is_learned and not _older(parts, s)]
    chosen = [state for state in chosen if state not in recent] or chosen
    earlier = {state: _earlier_entry(parts, state, force) for state in chosen}
    for state in recent:
        parts.learned.forget(*state.slot)
    for state, entry in earlier.items():
        parts.board.record(state, pin=entry.id)
        state.forced = None
        parts.mark(state.slot.model)
    return chosen


def _older(parts: Parts, state: SlotState) -> list[str]:
    """The entries published before the present one, latest first. Rollbacks do not count."""
    events = (e for e in parts.history.events(state.slot) if e.kind in ("published", "reused"))
    ids = list(dict.fromkeys(event.entry for event in events if event.entry))
    shown = state.record.pin or (state.published.id if state.published else None)
    return ids[ids.index(shown) + 1 :] if shown in ids else ids


def _earlier_entry(parts: Parts, state: SlotState, force: bool) -> Entry:
    older = _older(parts, state)
    entry = next((e for e in map(parts.entries.open, older) if isinstance(e, Entry)), None)
    if not entry:
        cause = "is no longer in the store" if older else "is not known"
        raise TrtdError(f"{state.slot}: an earlier engine {cause}. Put the earlier model back.")
    target = parts.survey.targets.get(state.slot.target)
    if staleness.is_loadable(entry, target) is False and not force:
        recipe, gpu = entry.manifest.recipe, entry.manifest.built_with.gpu
        raise TrtdError(
            f"{state.slot}: this host cannot load the earlier engine, built with "
            f"{recipe.backend} {recipe.library} for {gpu or 'any GPU'}. "
            "Put the earlier model back, or pass --force."
        )
    return entry
