"""What causes a call of each hook, and the facts that it is given."""

from functools import cached_property

from trtd.controller.published import SlotView
from trtd.exports.hooks.hook import Hook
from trtd.store.events import Event
from trtd.store.layout import Slot


class PublishHook(Hook):
    event = "publish"

    @property
    def command(self) -> tuple[str, ...]:
        return self.config().hooks.on_publish

    def look_at(self, view: SlotView, event: Event | None) -> None:
        if view.publication and view.publication.mark != self.ledger.latest.get(view.slot):
            slot, entry, mark, _ = view.publication
            self.enqueue(
                slot,
                mark,
                path=self.layout.link(slot) / entry.manifest.main,
                entry=entry.folder,
                key=entry.manifest.key,
                rollback=int(view.pin == entry.id),
            )

    def still_shows(self, view: SlotView) -> bool:
        return view.entry is not None


class FailureHook(Hook):
    event = "failure"

    @property
    def command(self) -> tuple[str, ...]:
        return self.config().hooks.on_failure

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
