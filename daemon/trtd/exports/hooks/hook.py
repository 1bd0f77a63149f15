"""The two hooks. Each is called in order, one call at a time, until it succeeds or is outdated."""

import asyncio
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import ClassVar

from trtd.base.logs import log
from trtd.config.exports import Hooks
from trtd.config.schema import CurrentConfig
from trtd.controller.published import PublishedSlots, SlotView
from trtd.controller.retries import RetryLoop
from trtd.exports.hooks.ledger import Call, Ledger
from trtd.launcher.hook import as_variables, engine_facts, run_hook
from trtd.store.events import Event
from trtd.store.layout import Layout, Slot


class Hook(RetryLoop):
    event: ClassVar[str]

    def __init__(
        self,
        config: CurrentConfig,
        slots: PublishedSlots,
        layout: Layout,
        on_change: Callable[[], None],
    ) -> None:
        self._key = f"on_{self.event}"
        super().__init__(f"The {self._key} hook", on_change)
        self.config = config
        self.slots = slots
        self.layout = layout
        self.ledger = Ledger(layout.state_dir / f"{self._key}.json", layout.jobs)
        self._settings = Hooks()
        slots.subscribe(self._on_event)

    @property
    def command(self) -> Sequence[str]:
        return tuple(getattr(self.config().hooks, self._key))

    @abstractmethod
    def look_at(self, view: SlotView, event: Event | None) -> None:
        """Call `enqueue` if the slot shows something that the ledger has not seen."""

    @abstractmethod
    def still_shows(self, view: SlotView) -> bool:
        """Whether the slot's latest call is still worth making."""

    def enqueue(self, slot: Slot, mark: str, **facts: object) -> None:
        variables = as_variables(event=self.event, **slot._asdict(), **facts)
        self.ledger.add(Call(slot, mark, variables))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.ledger.keep_saved())
            await super().run()

    async def round(self) -> None:
        if self._settings != self.config().hooks:
            self._settings = self.config().hooks
            self.retries.keep_only(())
        if not self.command or not await self._open_ledger():
            return
        views = self.slots.all()
        self.ledger.keep_only({view.slot.model for view in views})
        for view in views:
            self.look_at(view, None)
        for call in list(self.ledger.pending.values()):
            if self._settings != self.config().hooks:
                break  # The reload has asked for another round.
            await self._attempt(call)

    def _on_event(self, slot: Slot, event: Event) -> None:
        """A round alone would see only the latest of what happened during a slow call."""
        if self.command and self.ledger.is_open and (view := self.slots.get(slot)):
            self.look_at(view, event)
            self.notify()

    async def _open_ledger(self) -> bool:
        if not self.ledger.is_open and self.retries.is_due(self.ledger):
            with self.retries.attempt(self.ledger, self.label):
                await self.ledger.open()
        return self.ledger.is_open

    async def _attempt(self, call: Call) -> None:
        if call.id not in self.retries or (self._matters(call) and self.retries.is_due(call.id)):
            with self.retries.attempt(call.id, f"{self.label} for {call.slot}"):
                settings = self._settings
                await run_hook(self.command, call.facts, settings.directory, settings.timeout)
                log.info("ran a hook", hook=self._key, slot=str(call.slot))
        # A retry after a newer call would tell the hook of things in the wrong order.
        if call.id not in self.retries or not self._matters(call):
            self.retries.forget(call.id)
            self.ledger.remove(call)

    def _matters(self, call: Call) -> bool:
        view, is_latest = self.slots.get(call.slot), self.ledger.latest.get(call.slot) == call.mark
        return view is not None and is_latest and self.still_shows(view)


class PublishHook(Hook):
    event = "publish"

    def look_at(self, view: SlotView, event: Event | None) -> None:
        if view.publication and view.publication.mark != self.ledger.latest.get(view.slot):
            slot, entry, mark, _ = view.publication
            path, key = self.layout.link(slot) / entry.manifest.main, entry.manifest.key
            self.enqueue(slot, mark, **engine_facts(path, entry.folder, key, view.pin == entry.id))

    def still_shows(self, view: SlotView) -> bool:
        return view.entry is not None


class FailureHook(Hook):
    event = "failure"

    def look_at(self, view: SlotView, event: Event | None) -> None:
        event = event or self._look_up(view)
        if event and event.kind == "failed" and str(event.at) != self.ledger.latest.get(view.slot):
            self.enqueue(view.slot, str(event.at), key=event.key or "", error=event.reason or "")

    def still_shows(self, view: SlotView) -> bool:
        return not view.is_up_to_date

    @cached_property
    def _looked_up(self) -> dict[Slot, str]:
        return {}

    def _look_up(self, view: SlotView) -> Event | None:
        """A failure from before a crash, or from before the hook was set, is only in history."""
        if not view.failure or self._looked_up.get(view.slot) == view.failure:
            return None
        self._looked_up[view.slot] = view.failure
        return self.slots.last_event(view.slot)
