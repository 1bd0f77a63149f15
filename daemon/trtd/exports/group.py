"""Runs a loop for each `[[exports]]` table, and replaces it when a reload changes the table."""

import asyncio
from collections.abc import Callable, Iterable

from msgspec import structs

from trtd.base.concurrency import Wakeup
from trtd.config.exports import AnyExport
from trtd.config.schema import CurrentConfig
from trtd.controller.published import PublishedSlots
from trtd.controller.subscriber import Subscriber
from trtd.exports.loop import ExportLoop
from trtd.status.report import ExportState
from trtd.store.layout import Layout, Slot


class ExportGroup(Subscriber):
    def __init__(
        self,
        config: CurrentConfig,
        slots: PublishedSlots,
        layout: Layout,
        on_change: Callable[[], None],
    ) -> None:
        self._config = config
        self._create: Callable[[AnyExport], ExportLoop] = lambda export: ExportLoop(
            export, config, slots, layout, on_change
        )
        self._on_change = on_change
        self._wakeup = Wakeup()
        self._loops = [*map(self._create, config().exports)]

    def notify(self) -> None:
        self._wakeup.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            running: dict[ExportLoop, asyncio.Task[None]] = {}
            while True:
                self._loops = [
                    next((old for old in self._loops if old.export == export), None)
                    or self._create(export)
                    for export in self._config().exports
                ]
                # An old loop must be gone before a new one may write in its folder.
                for loop in running.keys() - self._loops:
                    running[loop].cancel()
                    await asyncio.wait([running.pop(loop)])
                    self._on_change()
                for loop in self._loops:
                    if loop in running:
                        loop.notify()
                    else:
                        running[loop] = group.create_task(loop.run())
                await self._wakeup.wait()

    async def finish(self) -> None:
        await asyncio.gather(*(loop.finish() for loop in self._loops))

    def state_of(self, slot: Slot, entry: str | None) -> ExportState:
        """That of the export that is furthest from having this entry."""
        if tuple(loop.export for loop in self._loops) != self._config().exports:
            return ExportState()  # A reload has yet to take effect.
        states = [loop.state_of(slot, entry) for loop in self._loops]
        furthest = max(
            states,
            key=lambda s: (s.is_refused, bool(s.problem), not s.is_done, bool(s.files)),
            default=ExportState(is_done=True),
        )
        files = {path: size for state in states for path, size in state.files.items()}
        return structs.replace(furthest, files=files) if furthest.is_done else furthest

    def problems(self) -> Iterable[str]:
        return [problem for loop in self._loops for problem in loop.problems()]

    def notes(self) -> Iterable[str]:
        return [note for loop in self._loops for note in loop.notes()]
