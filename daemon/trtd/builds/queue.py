"""Gives jobs their turns, most urgent first, as far as cores, memory and GPUs allow."""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

from msgspec import structs

from trtd.backends.readings import Gpu, Gpus
from trtd.backends.targets import ProbeFailed
from trtd.base.concurrency import Wakeup
from trtd.builds import capacity
from trtd.builds.capacity import NoGpu, ResourceRequest
from trtd.builds.job_status import JobStatus, Priority
from trtd.launcher.errors import TryLater

GPU_POLL = 2.0
# NVML averages load over up to a second, so for this long it may show our own last job.
LOAD_LAG = 2.0


class Order:
    """Before a model overtakes the same build twice, the one that has waited longest starts.

    That takes at most every other turn, so a long backlog does not hold up urgent builds either.
    """

    def __init__(self) -> None:
        self._last_turn: dict[str, float] = {}  # By model.
        self._was_overdue = False

    def of(self, waiting: Iterable[JobStatus]) -> tuple[list[JobStatus], set[JobStatus]]:
        """All of them, first to last, and those that were moved up for being overdue."""
        ranked = sorted(waiting, key=lambda job: job.sort_key)
        since = {job: self._waiting_since(job) for job in ranked if _takes_turns(job)}
        if self._was_overdue or not since:
            return ranked, set()
        earliest = min(since.values())
        for place, job in enumerate(ranked):
            if job in since and (turn := self._last_turn.get(job.model, -math.inf)) > earliest:
                overdue = [other for other in ranked[place:] if since.get(other, turn) < turn]
                moved = set(overdue)
                rest = (other for other in ranked[place:] if other not in moved)
                return [*ranked[:place], *sorted(overdue, key=since.__getitem__), *rest], moved
        return ranked, set()

    def note_start(self, job: JobStatus, was_overdue: bool, now: float) -> None:
        if _takes_turns(job):
            self._last_turn[job.model], self._was_overdue = now, was_overdue

    def has_overtaken(self, running: JobStatus, waiting: JobStatus) -> bool:
        return self._last_turn.get(running.model, -math.inf) > self._waiting_since(waiting)

    def forget_old_turns(self, waiting: Collection[JobStatus]) -> None:
        earliest = min((job.created_at for job in waiting), default=math.inf)
        self._last_turn = {model: at for model, at in self._last_turn.items() if at > earliest}
        self._was_overdue &= bool(waiting)

    def _waiting_since(self, job: JobStatus) -> float:
        return max(job.created_at, self._last_turn.get(job.model, -math.inf))


def _takes_turns(job: JobStatus) -> bool:
    """A job that is under way or was asked for goes first, and a routine one last, regardless."""
    return job.started_at is None and job.priority in (Priority.NOTHING_LOADABLE, Priority.STALE)


@dataclass(eq=False)
class _Allocation:
    status: JobStatus
    resources: ResourceRequest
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
        self._waiting: set[_Allocation] = set()
        self._running: set[_Allocation] = set()
        self._order = Order()
        self._memory = 0
        self._released_at: dict[str, float] = {}
        self._wakeup = Wakeup()

    def reconsider(self) -> None:
        self._wakeup.set()

    @contextlib.asynccontextmanager
    async def allocate(
        self, status: JobStatus, resources: ResourceRequest
    ) -> AsyncIterator[Gpu | None]:
        allocation = _Allocation(status, resources, asyncio.get_running_loop().create_future())
        self._waiting.add(allocation)
        self._wakeup.set()
        try:
            with status.waiting():
                await allocation.granted
            yield allocation.gpu
        finally:
            self._waiting.discard(allocation)
            self._running.discard(allocation)
            if allocation.gpu:
                self._released_at[allocation.gpu.id] = time.monotonic()
            self._wakeup.set()

    @contextlib.contextmanager
    def spare_turn(self, status: JobStatus, resources: ResourceRequest) -> Iterator[bool]:
        """A second turn for a running job, only if there is room now and no other job waits."""
        has_room = self._has_room(resources, self._running, capacity.cores())
        if self._waiting or not has_room:
            yield False
            return
        allocation = _Allocation(status, resources, asyncio.get_running_loop().create_future())
        self._running.add(allocation)
        try:
            yield True
        finally:
            self._running.discard(allocation)
            self._wakeup.set()

    async def run(self) -> None:
        while True:
            wants_a_gpu = any(self._could_have_a_gpu(allocation) for allocation in self._waiting)
            # Other processes come and go on a GPU, so it is read afresh for every decision.
            self._grant(await self.read_gpus() if wants_a_gpu else None)
            await self._wakeup.wait(GPU_POLL if wants_a_gpu else None)

    def _could_have_a_gpu(self, allocation: _Allocation) -> bool:
        held = self.paused and allocation.resources.is_build
        return not held and bool(set(allocation.resources.gpus) - self._taken().keys())

    def _taken(self) -> dict[str, Gpu]:
        return {allocation.gpu.id: allocation.gpu for allocation in self._running if allocation.gpu}

    def _grant(self, gpus: Gpus | ProbeFailed | None) -> None:
        if not self._running:
            self._memory = capacity.free_memory()
        cores = self._turns_on_cores()
        while self._start_next(gpus, cores):  # Each start changes whose turn it is.
            pass
        self._order.forget_old_turns([allocation.status for allocation in self._waiting])

    def _turns_on_cores(self) -> int:
        """One model's builds share the cores, where a second round would leave some idle."""
        cores = capacity.cores()
        models = [a.status.model for a in (*self._running, *self._waiting) if a.resources.is_build]
        return len(models) if cores < len(models) < 2 * cores and len({*models}) == 1 else cores

    def _start_next(self, gpus: Gpus | ProbeFailed | None, cores: int) -> bool:
        by_job = defaultdict(list)
        for allocation in self._waiting:
            if not allocation.granted.done():  # Otherwise cancelled, and about to leave.
                by_job[allocation.status].append(allocation)
        order, overdue = self._order.of(by_job)
        is_reserved = False
        for allocation in (each for job in order for each in by_job[job]):
            job, resources = allocation.status, allocation.resources
            if self.paused and resources.is_build:
                self._hold(allocation, "paused; `trtd resume` lets it start")
            elif is_reserved and resources.is_build:
                self._hold(allocation, None)
            elif not self._has_room(resources, self._running, cores):
                self._hold(allocation, None)
                # Small builds that follow one another could otherwise keep a large one out.
                older = (a for a in self._running if not self._order.has_overtaken(a.status, job))
                is_reserved = job in overdue and self._has_room(resources, older, cores)
            elif (gpu := self._offer_gpu(allocation, gpus)) or not resources.gpus:
                if resources.is_build:
                    self._order.note_start(job, job in overdue, time.monotonic())
                self._start(allocation, gpu)
                return True
        builds = (job for job in order if any(each.resources.is_build for each in by_job[job]))
        for position, job in enumerate(builds, 1):
            job.position = position
        return False

    def _has_room(
        self, resources: ResourceRequest, beside: Iterable[_Allocation], cores: int
    ) -> bool:
        builds = [allocation.resources for allocation in beside if allocation.resources.is_build]
        if not resources.is_build or not builds:
            return True
        if self.jobs is not None:
            return len(builds) < self.jobs
        return capacity.has_room(resources, builds, cores, self._memory)

    def _offer_gpu(self, allocation: _Allocation, gpus: Gpus | ProbeFailed | None) -> Gpu | None:
        if gpus is None or not allocation.resources.gpus:
            return None
        if isinstance(gpus, ProbeFailed) or not any(
            g.id in allocation.resources.gpus for g in gpus.gpus
        ):
            reason = gpus.message if isinstance(gpus, ProbeFailed) else "its GPU is gone"
            allocation.granted.set_exception(TryLater(reason))
            return None
        now = time.monotonic()
        fair = [
            structs.replace(gpu, load=0)
            if now < self._released_at.get(gpu.id, -LOAD_LAG) + LOAD_LAG
            else gpu
            for gpu in gpus.gpus
        ]
        choice = capacity.choose_gpu(allocation.resources, fair, self._taken())
        if not isinstance(choice, NoGpu):
            return choice
        if choice.lacks_memory and not allocation.resources.waits_for_memory:
            allocation.granted.set_exception(TryLater("the GPU has too little free memory"))
        else:
            self._hold(allocation, choice.reason)
        return None

    def _hold(self, allocation: _Allocation, reason: str | None) -> None:
        if allocation.status.held_by != reason:
            allocation.status.held_by = reason
            self._on_change()

    def _start(self, allocation: _Allocation, gpu: Gpu | None) -> None:
        self._waiting.remove(allocation)
        self._running.add(allocation)
        allocation.gpu, allocation.status.held_by, allocation.status.position = gpu, None, None
        allocation.status.started_at = allocation.status.started_at or time.monotonic()
        allocation.granted.set_result(None)
        self._on_change()
