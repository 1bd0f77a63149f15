"""Acts on how a step ended: invalidates what it showed to be wrong, and marks its models dirty."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from trtd.controller.dirty import DirtyModels
from trtd.controller.keeper import Keeper
from trtd.controller.pieces import PiecePlanner
from trtd.controller.slot_table import SlotState, SlotTable
from trtd.launcher.errors import JobError, Superseded, TryLater
from trtd.store.entries import Damaged
from trtd.watch.catalogue import Catalogue

Outcome = JobError | Damaged | None
OnEnd = Callable[[list[SlotState], Outcome], None]


@dataclass
class OutcomeHandler:
    dirty: DirtyModels
    table: SlotTable
    catalogue: Catalogue
    pieces: PiecePlanner
    keeper: Keeper
    tasks: asyncio.TaskGroup
    on_host_error: Callable[[], None]

    def step_ended(self, states: list[SlotState], outcome: Outcome) -> None:
        if isinstance(outcome, Damaged):
            self.table.mark_damaged(outcome)
        elif isinstance(outcome, TryLater):
            self.on_host_error()
        for state in states:
            if isinstance(outcome, Superseded) and state.source:
                self.tasks.create_task(self.keeper.verify(state))
            elif isinstance(outcome, Superseded):
                self.catalogue.invalidate(state.slot.model)
                if state.slot.is_piece:
                    self.tasks.create_task(self.pieces.verify_graphs(state.slot.owner))
            self.dirty.mark(state.slot.model)
