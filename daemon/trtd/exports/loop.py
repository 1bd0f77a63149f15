"""Drives one exporter: places published entries, withdraws retired ones, and retries failures."""

import pkgutil
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from trtd.base import disk
from trtd.base.audience import Audience
from trtd.base.concurrency import in_thread
from trtd.base.names import suggest_model
from trtd.config.exports import AnyExport, matches_slot
from trtd.config.schema import CurrentConfig
from trtd.controller.published import Publication, PublishedSlots
from trtd.controller.retries import WHOLE_ROUND, RetryLoop, summarise
from trtd.exports import EXPORTERS
from trtd.exports.exporter import Exporter, ServerSilent
from trtd.exports.plan import ExportPlan, plan_export
from trtd.models.access import audience_outside
from trtd.status.report import ExportState, viewpoint
from trtd.store.layout import Layout, Slot

_PREPARE, _LIMIT, _PLACE, _LOAD, _WITHDRAW = "prepare", "limit", "place", "load", "withdraw"


class _Delivery(NamedTuple):
    item: tuple[str, str]
    stamps: dict[Path, disk.Stamp | None]
    sizes: dict[str, int | None]

    @classmethod
    def of(cls, item: tuple[str, str], files: Mapping[Path, bool]) -> "_Delivery":
        stamps = {path: disk.stamp(path) for path in files}
        sizes = {str(p): None if files[p] else stamp.size for p, stamp in stamps.items() if stamp}
        return cls(item, stamps, sizes)

    def has_changed(self) -> bool:
        return any(disk.stamp(path) != stamp for path, stamp in self.stamps.items())


class ExportLoop(RetryLoop):
    def __init__(
        self,
        export: AnyExport,
        config: CurrentConfig,
        slots: PublishedSlots,
        layout: Layout,
        on_change: Callable[[], None],
    ) -> None:
        super().__init__(f"Export to {export.folder}", on_change)
        self.export = export
        self._config = config
        self._slots = slots
        self._layout = layout
        self._plan = ExportPlan()
        self._notes: list[str] = []
        self._of_target: list[Slot] = []
        self._placed: set[tuple[str, str]] = set()  # Each name, with its publication's mark.
        self._items: dict[Slot, tuple[str, str]] = {}  # The same, of all that is wanted.
        self._delivered: dict[Slot, _Delivery] = {}  # A rescan keeps these.
        self._audiences: dict[str, Audience] = {}  # By name, as last applied.
        self._viewpoint = viewpoint()
        self._recheck_at = 0.0
        self._silence: ServerSilent | None = None

    def longest_pause(self) -> float:
        return self._config().watch.rescan

    def problems(self) -> Iterable[str]:
        refusals = self._plan.refusals.items()
        refused = summarise((f"{self.label}, {slot.label}", why) for slot, why in refusals)
        return [*refused, *super().problems()]

    def notes(self) -> Iterable[str]:
        return self._notes

    def state_of(self, slot: Slot, entry: str | None) -> ExportState:
        """Whether the consumer has this entry of the slot, and if not, why."""
        state, first = self._own_state(slot, entry), self._plan.carriers.get(slot)
        if not first or not state.is_done:
            return state
        # It may be pinned at another entry, or have yet to publish this one.
        own = (view := self._slots.get(first)) and view.is_up_to_date and view.entry
        if not own and view and view.entry and view.entry.id != entry:
            why = f"its combined plan is exported from {first.label}, which has yet to publish it."
            return ExportState(problem=f"{self.label}, {slot.label}: {why}")
        return self._own_state(first, own.id if own else entry)

    def _own_state(self, slot: Slot, entry: str | None) -> ExportState:
        if slot.target != self._target or not self.export.takes(slot.model, slot.profile):
            return ExportState(is_done=True)
        item, view = self._items.get(slot), self._slots.get(slot)
        tasks = (WHOLE_ROUND, _PREPARE, (_PLACE, item), (_LOAD, item))
        if problem := next(filter(None, map(self.retries.problem_of, tasks)), None):
            return ExportState(problem=problem)
        now = view and view.publication
        if not now or now.entry.id != entry or self._plan.marks.get(slot) != now.mark:
            return ExportState()
        if why := self._plan.refusals.get(slot):
            return ExportState(problem=f"{self.label}, {slot.label}: {why}", is_refused=True)
        if slot in self._plan.carriers:
            return ExportState(is_done=True)
        if not (delivery := self._delivered.get(slot)) or delivery.item != item:
            return ExportState()
        if self._exporter.pending_load(delivery.item[0]):
            return ExportState()
        return ExportState(is_done=True, files=delivery.sizes, seen_from=self._viewpoint)

    async def round(self) -> None:
        await self._notice_losses()
        if not await self._prepare():
            return
        outside = await in_thread(audience_outside, self._config(), self.export.folder)
        self._replan()
        self._renew_notes()
        exporter, retries, self._silence = self._exporter, self.retries, None
        audiences = {v.slot: v.audience & outside for v in self._slots.all() if v.audience}
        wanted = {
            (name, each.mark): each._replace(audience=audiences[each.slot])
            for name, each in self._plan.place.items()
            if each.slot in audiences
        }
        holders = {name: each.slot for (name, _), each in wanted.items()} | dict(
            exporter.exported()
        )
        limits = {name: audiences[slot] for name, slot in holders.items() if slot in audiences}
        withdrawals = [(_WITHDRAW, name) for name in self._plan.withdraw]
        steps = ((step, item) for step in (_PLACE, _LOAD) for item in wanted)
        retries.keep_only({*steps, *withdrawals, *((_LIMIT, name) for name in limits)})
        self._placed &= wanted.keys()
        self._items = {publication.slot: item for item, publication in wanted.items()}
        self._delivered = {
            slot: each
            for slot, each in self._delivered.items()
            if each.item == self._items.get(slot)
        }
        await self._limit(limits)
        # All files first, so that a slow server delays as little as it can.
        for item, publication in wanted.items():
            if item not in self._placed and retries.is_due((_PLACE, item)):
                with retries.attempt((_PLACE, item), f"{self.label}, {publication.slot.label}"):
                    view = self._slots.get(publication.slot)
                    if view and await exporter.examine(
                        item[0], publication, view.desired, self._slots.runner
                    ):
                        delivery = await in_thread(self._place, item, publication)
                        self._placed.add(item)
                        self._note_delivery(publication.slot, delivery)
        self._renew_notes()
        for item in filter(self._placed.__contains__, wanted):
            if (what := exporter.pending_load(item[0])) and retries.is_due((_LOAD, item)):
                with retries.attempt((_LOAD, item), f"{self.label}, {what}"):
                    await self._ask_server(exporter.load, item[0])
                    self.on_change()
        for _, name in filter(retries.is_due, withdrawals):
            with retries.attempt((_WITHDRAW, name), f"{self.label}, {name}"):
                await self._ask_server(exporter.unload, name)
                await in_thread(exporter.withdraw, name)
                self._renew_notes()

    async def _limit(self, limits: Mapping[str, Audience]) -> None:
        """Only `place` opens files further, since it knows which version they are."""
        self._audiences = {name: old for name, old in self._audiences.items() if name in limits}
        for name, audience in limits.items():
            if audience == self._audiences.get(name) or not self.retries.is_due((_LIMIT, name)):
                continue
            self._placed = {item for item in self._placed if item[0] != name}
            with self.retries.attempt((_LIMIT, name), f"{self.label}, {name}"):
                if not audience.is_everyone and name in self._exporter.exported():
                    await in_thread(self._exporter.limit, name, audience)
                self._audiences[name] = audience

    def _place(self, item: tuple[str, str], publication: Publication) -> _Delivery:
        self._exporter.place(item[0], publication)
        return _Delivery.of(item, self._exporter.files(item[0]))

    def _note_delivery(self, slot: Slot, delivery: _Delivery) -> None:
        if self._delivered.get(slot) != delivery:
            self._delivered[slot] = delivery
            self.on_change()

    async def _notice_losses(self) -> None:
        delivered = list(self._delivered.items())
        for slot in await in_thread(lambda: [s for s, each in delivered if each.has_changed()]):
            del self._delivered[slot]
            self._recheck_at = 0.0
            self.on_change()

    @property
    def _target(self) -> str:
        return self.export.target or self._config().usual_target

    @cached_property
    def _exporter(self) -> Exporter[Any]:
        """Created within a round, so that a failure to do so is this export's alone."""
        kind: type[Exporter[Any]] = pkgutil.resolve_name(EXPORTERS[self.export.kind])
        return kind(self.export, self._layout)

    async def _prepare(self) -> bool:
        """Place everything again at each rescan, in case someone has deleted some files."""
        is_time = time.monotonic() >= self._recheck_at or _PREPARE in self.retries
        # Until something of ours is there, another trtd may take the folder.
        if (is_time or not self._exporter.exported()) and self.retries.is_due(_PREPARE):
            self._recheck_at = time.monotonic() + self.longest_pause()
            self._placed.clear()
            with self.retries.attempt(_PREPARE, self.label):
                await in_thread(self._exporter.prepare)
        return _PREPARE not in self.retries

    def _replan(self) -> None:
        for slot in set(self._exporter.exported().values()):
            if not self._slots.get(slot):
                self._slots.keep_until_retired(slot)
        target, views = self._target, self._slots.all()
        before, self._plan = self._plan, plan_export(self._exporter, target, views)
        self._of_target = [view.slot for view in views if view.slot.target == target]
        if (self._plan.refusals, self._plan.marks) != (before.refusals, before.marks):
            self.on_change()

    def _renew_notes(self) -> None:
        slots = self._of_target
        notes = [*self._exporter.notes(slots), *_unused_patterns(self.export, slots)]
        notes = [f"{self.label}: {note}" for note in notes]
        if notes != self._notes:
            self._notes = notes
            self.on_change()

    async def _ask_server(self, request: Callable[[str], Awaitable[None]], name: str) -> None:
        """A round waits out one time-out, not one for each model."""
        if self._silence:
            raise ServerSilent(str(self._silence))
        try:
            await request(name)
        except ServerSilent as error:
            self._silence = error
            raise


def _unused_patterns(export: AnyExport, slots: list[Slot]) -> Iterator[str]:
    for key, patterns in (("include", export.include), ("exclude", export.exclude)):
        for pattern in patterns if slots else ():
            if not any(matches_slot(slot.model, slot.profile, pattern) for slot in slots):
                hint = suggest_model(pattern, {slot.model for slot in slots})
                yield f'"{pattern}" in {key} matches no model.{hint}'
