"""Puts an entry in a slot, after a last look at the entry and at the model."""

import time

from trtd.builds.outcomes import Setback, Superseded, TryLater
from trtd.concurrency import in_thread
from trtd.errors import ModelError
from trtd.models.reading import Reading
from trtd.service.board import SlotState
from trtd.service.decide import Publish
from trtd.service.parts import Parts
from trtd.store import slots
from trtd.store.entries import Damaged, Entry
from trtd.store.layout import Slot


async def publish(
    parts: Parts, state: SlotState, step: Publish, reading: Reading | None
) -> Setback | Damaged | None:
    """Returns what stopped it. `reading` is None for a pin, which holds whatever the model does."""
    try:
        if damaged := await _attempt(parts, state, step.entry, reading):
            return damaged
    except Setback as setback:
        parts.failures.note(step.id, setback, time.monotonic())
        return setback
    finally:
        state.publishing = False
    state.published = step.entry
    parts.failures.forget(step.id)
    parts.survey.note_publish(state.slot.target)
    parts.journal.published(state, step.entry)
    return None


async def _attempt(
    parts: Parts, state: SlotState, entry: Entry, reading: Reading | None
) -> Damaged | None:
    target = parts.survey.targets.get(state.slot.target)
    driver = target.driver if target else None
    try:
        if isinstance(found := await in_thread(parts.entries.verify_digests, entry), Damaged):
            return found
        if reading and not await in_thread(reading.is_quiet):
            raise Superseded("the model changed again")
        differs = driver and driver != entry.manifest.built_with.driver
        parts.board.record(state, driver=(entry.id, driver) if differs else None)
        await in_thread(_swap, parts, state.slot, entry)
    except ModelError as error:
        raise TryLater(str(error)) from None
    except OSError as error:
        raise TryLater(f"cannot publish it: {error.strerror}") from None
    return None


def _swap(parts: Parts, slot: Slot, entry: Entry) -> None:
    # The old entry's grace starts before it is replaced, so that a crash cannot cut it short.
    for id in filter(None, (slots.entry_at(parts.layout, slot), entry.id)):
        parts.entries.touch(id)
    slots.publish(parts.layout, slot, entry.id)
