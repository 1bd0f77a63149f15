"""Calls one hook, one call at a time and in order, until each has succeeded or is moot."""

import asyncio
from abc import abstractmethod
from typing import ClassVar

from trtd.config.exports import Hooks
from trtd.exports.hooks.ledger import Call, Ledger
from trtd.exports.hooks.process import run_hook
from trtd.exports.rounds import Rounds
from trtd.logs import log
from trtd.service.board import SlotState
from trtd.service.parts import Parts
from trtd.store.events import Event
from trtd.store.layout import Slot

# Linux refuses to start a program if one variable is over 128 KiB.
LONGEST_FACT = 16_000


def as_variable(text: str) -> str:
    """Unchanged, but for what an environment cannot hold."""
    return text.replace("\0", r"\x00").encode(errors="backslashreplace").decode()[:LONGEST_FACT]


class Hook(Rounds):
    event: ClassVar[str]

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts.report_bell)
        self.parts = parts
        self._key = f"on_{self.event}"
        self._settings = Hooks()
        self.ledger = Ledger(parts.layout.state_dir / f"{self._key}.json", parts.layout.jobs)
        parts.journal.listeners.append(self._heard)

    @property
    @abstractmethod
    def command(self) -> tuple[str, ...]: ...

    @abstractmethod
    def look_at(self, state: SlotState, event: Event | None) -> None:
        """Call `owe` if the slot shows something that the ledger has not seen."""

    @abstractmethod
    def still_shows(self, state: SlotState) -> bool:
        """Whether the slot's latest call is still worth making."""

    def owe(self, slot: Slot, mark: str, **facts: object) -> None:
        facts = {"event": self.event, **slot._asdict(), **facts}
        variables = {f"TRTD_{name.upper()}": as_variable(str(v)) for name, v in facts.items()}
        self.ledger.add(Call(slot, mark, variables))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.ledger.keep_saved())
            await super().run()

    async def round(self) -> None:
        if self._settings != self.parts.config.hooks:
            self._settings = self.parts.config.hooks
            self.setbacks.keep_only(())
        if not self.command or not await self._open_ledger():
            return
        self.ledger.keep_only(set(self.parts.board.models()))
        for state in self.parts.board:
            self.look_at(state, None)
        for call in list(self.ledger.owed.values()):
            if self._settings != self.parts.config.hooks:
                break  # The reload has asked for another round.
            await self._attempt(call)

    def _heard(self, slot: Slot, event: Event) -> None:
        """A round sees only the latest of what happened while a slow call ran."""
        if self.command and self.ledger.is_open and (state := self._state_of(slot)):
            self.look_at(state, event)
            self.notice()

    async def _open_ledger(self) -> bool:
        if not self.ledger.is_open and self.setbacks.is_due(self.ledger):
            with self.setbacks.attempt(self.ledger, f"The {self._key} hook"):
                await self.ledger.open()
        return self.ledger.is_open

    async def _attempt(self, call: Call) -> None:
        if call.id not in self.setbacks or (self._matters(call) and self.setbacks.is_due(call.id)):
            with self.setbacks.attempt(call.id, f"The {self._key} hook for {call.slot}"):
                settings = self._settings
                await run_hook(self.command, call.facts, settings.directory, settings.timeout)
                log.info("ran a hook", hook=self._key, slot=str(call.slot))
        # A retry after a newer call would tell the hook of things in the wrong order.
        if call.id not in self.setbacks or not self._matters(call):
            self.setbacks.forget(call.id)
            self.ledger.settle(call)

    def _matters(self, call: Call) -> bool:
        state = self._state_of(call.slot)
        is_latest = self.ledger.latest.get(call.slot) == call.mark
        return state is not None and is_latest and self.still_shows(state)

    def _state_of(self, slot: Slot) -> SlotState | None:
        return self.parts.board.of_model(slot.model).get(slot)
