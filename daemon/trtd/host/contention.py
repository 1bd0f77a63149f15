"""Notices other processes on the GPU while a builder times kernels there."""

import asyncio
from collections.abc import Awaitable, Callable

from trtd.backends.readings import Gpu, Gpus
from trtd.backends.targets import ProbeFailed
from trtd.base.concurrency import stop_task

FIRST_LOOK = 1.0
LONGEST_GAP = 15.0
LOAD_UNKNOWN = "built on a GPU whose load cannot be read, so another process may have been using it"


class Contention:
    """Wraps a build. `gpu` is as it was just before, or None for a build that uses none."""

    def __init__(
        self, gpu: Gpu | None, read_gpus: Callable[[], Awaitable[Gpus | ProbeFailed]]
    ) -> None:
        self.was_seen = bool(gpu and gpu.busy)
        self._gpu = gpu
        self._read_gpus = read_gpus

    @property
    def notes(self) -> list[str]:
        """No reason to keep the engine from other hosts: on some GPUs every build has this."""
        return [LOAD_UNKNOWN] if self._gpu and not (self._gpu.load_known or self.was_seen) else []

    async def __aenter__(self) -> "Contention":
        self._watching = asyncio.create_task(self._watch())
        return self

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        await stop_task(self._watching)
        if not failure:
            await self._look(own_processes=0)

    async def _watch(self) -> None:
        gap = FIRST_LOOK
        while self._gpu and not self.was_seen:
            await asyncio.sleep(gap)
            await self._look(own_processes=1)
            gap = min(2 * gap, LONGEST_GAP)

    async def _look(self, own_processes: int) -> None:
        if self._gpu and not self.was_seen and isinstance(now := await self._read_gpus(), Gpus):
            # Not `busy`: the load is our own builder's, for a moment even after it has ended.
            self.was_seen = any(
                gpu.processes > own_processes or (gpu.has_unseen_users and not own_processes)
                for gpu in now.gpus
                if gpu.id == self._gpu.id
            )
