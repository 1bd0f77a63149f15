"""The parts of an encoder-decoder take the weights of one delivery together, or not at all."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from trtd.builds.spec import ChoosingShapes, Unbuildable
from trtd.controller import deliveries
from trtd.controller.decide import Action, Fail, Hold, Publish, Wait, hold
from trtd.controller.desired import Cause, Held, Unread
from trtd.controller.holds import Holds
from trtd.controller.ledger import Ledger
from trtd.controller.slot_table import SlotState, SlotTable
from trtd.models.results import BeingWritten, Incomplete
from trtd.store.layout import Slot

AWAITS_PARTS = Wait("waiting until the parts that came with it are ready too")


@dataclass
class Parts:
    table: SlotTable
    ledger: Ledger
    holds: Holds
    is_in_scope: Callable[[Slot], bool]

    def beside(self, state: SlotState, action: Action) -> Action:
        """What is left of a slot's next step. It goes by the other parts' last steps."""
        slot, spec = state.slot, state.spec
        if not isinstance(action, Publish) or not spec or slot.is_piece:
            return action
        if not self._has_new_weights(state):
            return action
        others = [
            other
            for other in self._others(slot.model)
            if other.slot.target == slot.target and other.entry and not other.record.pin
        ]
        for other in others:
            if (fate := self._fate(other)) and self._came_with(
                other, slot.model, spec.model.digest
            ):
                cause = Cause("part", f"{other.slot.model}, which came with it, {fate}")
                held = self.holds.unless_accepted(Held(spec.model.digest, (cause,)), state)
                return hold(held, slot) if held else action
        return AWAITS_PARTS if any(map(self._is_coming, others)) else action

    def waiting_beside(self, name: str) -> set[str]:
        """The models to look at again when this one takes another step."""
        return {other.slot.model for other in self._others(name) if _awaits_parts(other.action)}

    def _others(self, name: str) -> Iterator[SlotState]:
        for model in deliveries.other_parts(name, self.table.models):
            yield from self.table.of_model(model).values()

    def _has_new_weights(self, state: SlotState) -> bool:
        """For a model that serves others on this slot's target."""
        states = self.table.of_model(state.slot.model).values()
        served = [s.entry for s in states if s.entry and s.slot.target == state.slot.target]
        spec = state.spec
        if not spec or not served:
            return False
        return not any(each.manifest.recipe.has_model_of(spec.recipe) for each in served)

    def _fate(self, state: SlotState) -> str | None:
        """None unless it has been stopped for a fault of its own."""
        action = state.action
        if isinstance(action, Hold):
            is_held = not _awaits_parts(action) and self.holds.unless_accepted(action.held, state)
            return "is held" if is_held else None
        if isinstance(state.desired, Incomplete) and isinstance(action, Wait) and action.stuck:
            return "is incomplete"
        return "has failed" if isinstance(action, Fail) else None

    def _came_with(self, other: SlotState, name: str, digest: str) -> bool:
        """Whether it has unpublished files from about the time of this version of `name`."""
        own, theirs = self.ledger.by_model.get(name), self.ledger.by_model.get(other.slot.model)
        if isinstance(other.desired, Incomplete):  # It is no version yet.
            return True
        if not own or not theirs or not (served := self.ledger.owed_version(other)):
            return False
        latest = own.arrivals[-1]
        came_at = latest.came_at if latest.digest == digest else time.time()
        later = theirs.arrivals[theirs.arrivals.index(served) + 1 :]
        return theirs.arrivals[-1].digest != served.digest and any(
            abs(each.came_at - came_at) <= deliveries.LONGEST_GAP for each in later
        )

    def _is_coming(self, state: SlotState) -> bool:
        """Whether it may have new weights, whose fate is still to be seen."""
        action = state.action
        has_ended = isinstance(action, Publish | Fail) or (
            isinstance(action, Wait) and action.stuck
        )
        if has_ended or _awaits_parts(action) or not self.is_in_scope(state.slot):
            return False
        unknown = Unread | BeingWritten | Incomplete | ChoosingShapes | Unbuildable
        return isinstance(state.desired, unknown) or self._has_new_weights(state)


def _awaits_parts(action: Action) -> bool:
    return action == AWAITS_PARTS or (isinstance(action, Hold) and action.held.kinds == ("part",))
