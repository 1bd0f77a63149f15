"""Gives jobs their turns, most urgent first, as far as cores, memory and GPUs allow."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from msgspec import structs

from trtd.builds import capacity
from trtd.builds.capacity import Need, NoGpu
from trtd.builds.outcomes import TryLater
from trtd.builds.ticket import Ticket
from trtd.concurrency import Bell
from trtd.host.readings import Gpu, Gpus
from trtd.host.targets import ProbeFailed

GPU_POLL = 2.0
# NVML averages load over up to a second, so for this long it may show our own last job.
LOAD_LAG = 2.0


@dataclass(eq=False)
class _Turn:
    ticket: Ticket
    need: Need
    granted: asyncio.Future[None]
    gpu: Gpu | None = None


class Queue:
    def __init__(
        self,
        jobs: int | None,
        read_gpus: Callable[[], Awaitable[Gpus | ProbeFailed]],
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self.jobs = jobs
        self.paused = False
        self.read_gpus = read_gpus
        self._on_change = on_change
        self._waiting: set[_Turn] = set()
        self._running: set[_Turn] = set()
        self._memory = 0
        self._released_at: dict[str, float] = {}
        self._bell = Bell()

    def reconsider(self) -> None:
        self._bell.ring()

    @contextlib.asynccontextmanager
    async def turn(self, ticket: Ticket, need: Need) -> AsyncIterator[Gpu | None]:
        turn = _Turn(ticket, need, asyncio.get_running_loop().create_future())
        self._waiting.add(turn)
        self._bell.ring()
        try:
            await turn.granted
            yield turn.gpu
        finally:
            self._waiting.discard(turn)
            self._running.discard(turn)
            if turn.gpu:
                self._released_at[turn.gpu.id] = time.monotonic()
            self._bell.ring()

    async def run(self) -> None:
        while True:
            wants_a_gpu = any(self._could_have_a_gpu(turn) for turn in self._waiting)
            # Other processes come and go on a GPU, so it is read afresh for every decision.
            self._grant(await self.read_gpus() if wants_a_gpu else None)
            await self._bell.wait(GPU_POLL if wants_a_gpu else None)

    def _could_have_a_gpu(self, turn: _Turn) -> bool:
        held = self.paused and turn.need.is_build
        return not held and bool(set(turn.need.gpus) - self._taken().keys())

    def _taken(self) -> dict[str, Gpu]:
        return {turn.gpu.id: turn.gpu for turn in self._running if turn.gpu}

    def _grant(self, gpus: Gpus | ProbeFailed | None) -> None:
        if not self._running:
            self._memory = capacity.free_memory()
        cores = capacity.cores()
        for turn in sorted(self._waiting, key=lambda turn: turn.ticket.priority):
            if turn.granted.done():  # Cancelled, and about to leave.
                continue
            if self.paused and turn.need.is_build:
                self._hold(turn, "paused; `trtd resume` lets it start")
            elif not self._has_room(turn.need, cores):
                self._hold(turn, None)
            elif not turn.need.gpus:
                self._start(turn, None)
            elif gpus is not None:
                self._offer_gpu(turn, gpus)

    def _has_room(self, need: Need, cores: int) -> bool:
        builds = [turn.need for turn in self._running if turn.need.is_build]
        if not need.is_build or not builds:
            return True
        if self.jobs is not None:
            return len(builds) < self.jobs
        return capacity.has_room(need, builds, cores, self._memory)

    def _offer_gpu(self, turn: _Turn, gpus: Gpus | ProbeFailed) -> None:
        if isinstance(gpus, ProbeFailed) or not any(g.id in turn.need.gpus for g in gpus.gpus):
            reason = gpus.message if isinstance(gpus, ProbeFailed) else "its GPU is gone"
            turn.granted.set_exception(TryLater(reason))
            return
        now = time.monotonic()
        fair = [
            structs.replace(gpu, load=0)
            if now < self._released_at.get(gpu.id, -LOAD_LAG) + LOAD_LAG
            else gpu
            for gpu in gpus.gpus
        ]
        choice = capacity.choose_gpu(turn.need, fair, self._taken())
        if not isinstance(choice, NoGpu):
            self._start(turn, choice)
        elif choice.lacks_memory and not turn.need.waits_for_memory:
            turn.granted.set_exception(TryLater("the GPU has too little free memory"))
        else:
            self._hold(turn, choice.reason)

    def _hold(self, turn: _Turn, reason: str | None) -> None:
        if turn.ticket.held_by != reason:
            turn.ticket.held_by = reason
            self._on_change()

    def _start(self, turn: _Turn, gpu: Gpu | None) -> None:
        self._waiting.remove(turn)
        self._running.add(turn)
        turn.gpu, turn.ticket.held_by = gpu, None
        turn.ticket.started_at = turn.ticket.started_at or time.monotonic()
        turn.granted.set_result(None)
        self._on_change()
