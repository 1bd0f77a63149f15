"""Brings one repository, and the Triton that serves it, into step with one target's slots."""

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from trtd.concurrency import in_thread
from trtd.config.exports import Export
from trtd.exports.publishes import Publish, Publishes
from trtd.exports.rounds import Rounds
from trtd.exports.setbacks import summarise
from trtd.exports.triton.control import NoAnswer, Refused, Verb, ask_triton
from trtd.exports.triton.repository import Repository
from trtd.exports.triton.wishes import Wishes, wishes_of
from trtd.service.parts import Parts

_PREPARE = "prepare"


class _Place(NamedTuple):
    name: str
    mark: str


class _Load(NamedTuple):
    placed: _Place


class _Withdraw(NamedTuple):
    name: str


class Keeper(Rounds):
    def __init__(self, parts: Parts, export: Export) -> None:
        super().__init__(parts.report_bell)
        self.export = export
        self._parts = parts
        self._label = f"Export to {export.repository}"
        self._repository = Repository(export, parts.layout)
        self._publishes = Publishes(parts.layout)
        self._wishes = Wishes()
        self._placed: dict[_Place, int] = {}  # Version numbers.
        self._recheck_at = 0.0
        self._silence: str | None = None

    def longest_rest(self) -> float:
        return self._parts.config.watch.rescan

    def problems(self) -> Iterable[str]:
        refusals = self._wishes.refusals.items()
        refused = summarise((f"{self._label}, {slot.label}", why) for slot, why in refusals)
        return [*refused, *super().problems()]

    def notes(self) -> Iterator[str]:
        states = self._parts.board if self.export.names else ()
        slots = (state.slot for state in states if state.slot.target == self._target)
        known = {name for slot in slots for name in (slot.model, slot.label)}
        for name in sorted(self.export.names.keys() - known):
            yield f'{self._label}: "{name}" in names matches no model, and has no effect.'

    async def round(self) -> None:
        if not await self._prepare():
            return
        self._wish()
        self._silence = None
        tasks = {_Place(name, p.mark): p for name, p in self._wishes.place.items()}
        withdrawals = [_Withdraw(name) for name in self._wishes.withdraw]
        self.setbacks.keep_only({*tasks, *map(_Load, tasks), *withdrawals})
        self._placed = {task: number for task, number in self._placed.items() if task in tasks}
        # Files first, so that a slow Triton holds back as little as it can.
        for task, publish in tasks.items():
            if task not in self._placed and self.setbacks.is_due(task):
                await self._place(task, publish)
        for task, number in self._placed.items():
            if self.export.url and self._repository.memory[task.name].accepted != number:
                await self._load(_Load(task), number)
        for withdrawal in filter(self.setbacks.is_due, withdrawals):
            await self._withdraw(withdrawal)

    @property
    def _target(self) -> str:
        return self.export.target or next(iter(self._parts.config.targets))

    async def _prepare(self) -> bool:
        """Now and then look at the files again, in case someone has deleted some."""
        is_time = time.monotonic() >= self._recheck_at or _PREPARE in self.setbacks
        if is_time and self.setbacks.is_due(_PREPARE):
            self._recheck_at = time.monotonic() + self.longest_rest()
            self._placed.clear()
            with self.setbacks.attempt(_PREPARE, self._label):
                await in_thread(self._repository.prepare)
        return _PREPARE not in self.setbacks

    def _wish(self) -> None:
        holders, before = self._repository.memory.holders(), self._wishes
        board = self._parts.board
        self._wishes = wishes_of(self.export, self._target, board, self._publishes, holders)
        if self._wishes.refusals != before.refusals:
            self._parts.report_bell.ring()

    async def _place(self, task: _Place, publish: Publish) -> None:
        with self.setbacks.attempt(task, f"{self._label}, {publish.slot.label}"):
            self._placed[task] = await in_thread(self._repository.place, task.name, publish)

    async def _load(self, task: _Load, number: int) -> None:
        if not self.setbacks.is_due(task):
            return
        name = task.placed.name
        with self.setbacks.attempt(task, f"{self._label}, version {number} of {name}"):
            try:
                await self._ask("load", name)
            except Refused:
                await in_thread(self._repository.refused, name, number)
                raise
            await in_thread(self._repository.accepted, name, number)

    async def _withdraw(self, task: _Withdraw) -> None:
        with self.setbacks.attempt(task, f"{self._label}, {task.name}"):
            if self.export.url:
                await in_thread(self._repository.unloading, task.name)
                await self._ask("unload", task.name)
            await in_thread(self._repository.withdraw, task.name)

    async def _ask(self, verb: Verb, name: str) -> None:
        """A round waits out one time-out, not one for each model."""
        assert self.export.url
        if self._silence:
            raise NoAnswer(self._silence)
        try:
            await ask_triton(self.export.url, verb, name, self.export.timeout)
        except NoAnswer as error:
            self._silence = str(error)
            raise
