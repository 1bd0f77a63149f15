"""Workers that stay for the next task, with their libraries loaded and their heap in place.

Page faults and imports are half of a small build. A worker ends once it has been idle for a while
or a library has changed, so a quiet daemon has none.
"""

import asyncio
import contextlib
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from trtd.base import disk
from trtd.base.audience import Audience
from trtd.builds import capacity
from trtd.launcher.processes import Resident

IDLE_SECONDS = 75.0
MOST_MEMORY = 3 << 30  # Of one idle worker.
_SHARE_OF_FREE_MEMORY = 0.25  # For all the idle ones.
# What a builder readies during an analysis: as much as it will use, or as there is time for.
_HEAP_COPIES, _MOST_HEAP = 4, 768 << 20


class Builder(NamedTuple):
    backend: str
    gpu: str | None


Role = Builder | Literal["compiler"]


@dataclass(frozen=True)
class Customer:
    """The version of a model that a worker is wanted for."""

    digest: str
    size: int
    # A heap keeps traces of weights, so it serves only models that the same users may read.
    audience: Audience


@dataclass(eq=False)
class _Worker:
    process: Resident
    kind: object
    libraries: object  # As they were when it started.
    model: str | None = None  # The one that it may have loaded.
    idle_since: float | None = None
    memory: int = 0


class WorkerPool:
    def __init__(self, jobs_dir: Path, library_files: Callable[[], Iterable[str]]) -> None:
        self._jobs_dir = jobs_dir
        self._library_files = library_files
        self._workers: list[_Worker] = []
        self._freed = asyncio.Condition()

    def __bool__(self) -> bool:
        return bool(self._workers)

    @contextlib.asynccontextmanager
    async def worker(
        self, role: Role, customer: Customer, patience: float = 0
    ) -> AsyncIterator[Resident]:
        """Waits `patience` seconds at most for a busy one that has this model loaded."""
        if _is_large(customer):
            await self.dismiss()
            async with contextlib.aclosing(Resident(self._jobs_dir, keeps_heap=False)) as process:
                yield process
            return
        kind = role, customer.audience
        if patience:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience), self._freed:
                    await self._freed.wait_for(lambda: not self._is_taken(kind, customer.digest))
        worker = self._take(kind, customer.digest)
        try:
            yield worker.process
        finally:
            worker.idle_since, worker.memory = time.monotonic(), worker.process.memory
            try:
                await self.tidy()
            finally:
                async with self._freed:
                    self._freed.notify_all()

    async def prepare(self, role: Builder, customer: Customer) -> None:
        """Has a builder load its library meanwhile, if there is none."""
        kind = role, customer.audience
        if all(each.kind != kind for each in self._workers) and not _is_large(customer):
            async with self.worker(role, customer) as process:
                await process.load(*role, min(_HEAP_COPIES * customer.size, _MOST_HEAP))

    async def release(self, model: str) -> None:
        """Its work has ended. A worker in which a task of it failed serves no other."""
        own = [each for each in self._idle() if each.model == model]
        for each in own:
            each.model = None
            each.process.forget()
        await self._end([each for each in own if each.process.has_failed])

    async def tidy(self) -> None:
        before, libraries = time.monotonic() - IDLE_SECONDS, self._libraries()
        room, ended = _room(), []
        for each in self._idle():
            is_fit = each.process.is_usable and each.libraries == libraries
            if is_fit and (each.idle_since or 0) > before and each.memory <= min(room, MOST_MEMORY):
                room -= each.memory
            else:
                ended.append(each)
        await self._end(ended)

    async def dismiss(self) -> None:
        """Ends all that are idle."""
        await self._end(self._idle())

    def _idle(self) -> list[_Worker]:
        """The latest to be used comes first, so that spare ones grow old and end."""
        idle = (each for each in self._workers if each.idle_since is not None)
        return sorted(idle, key=lambda each: each.idle_since or 0, reverse=True)

    def _is_taken(self, kind: object, model: str) -> bool:
        own = [each for each in self._workers if (each.kind, each.model) == (kind, model)]
        return bool(own) and all(each.idle_since is None for each in own)

    def _take(self, kind: object, model: str) -> _Worker:
        libraries = self._libraries()
        fit = (
            each
            for each in self._idle()
            if (each.kind, each.libraries) == (kind, libraries) and each.process.is_usable
            if each.model == model or not each.process.has_failed
        )
        if not (worker := max(fit, key=lambda each: each.model == model, default=None)):
            worker = _Worker(Resident(self._jobs_dir, keeps_heap=True), kind, libraries)
            self._workers.append(worker)
        worker.model, worker.idle_since = model, None
        return worker

    def _libraries(self) -> object:
        """Whatever pip does changes a folder of the import path. The first is the script's."""
        return [disk.stamp(path) for path in (*sys.path[1:], *self._library_files())]

    async def _end(self, workers: list[_Worker]) -> None:
        self._workers = [each for each in self._workers if each not in workers]
        await asyncio.gather(*(each.process.aclose() for each in workers))


def _room() -> float:
    return capacity.free_memory() * _SHARE_OF_FREE_MEMORY


def _is_large(customer: Customer) -> bool:
    """Its workers are not kept: one would hold its memory while TensorRT needs that."""
    return capacity.host_memory(customer.size) > min(_room(), MOST_MEMORY)
