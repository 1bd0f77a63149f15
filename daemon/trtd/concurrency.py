"""What the event loop needs beyond asyncio: threads that stop, and a bell to wake a loop."""

import asyncio
import contextlib
import contextvars
import threading
import time
from collections.abc import Awaitable, Callable
from typing import ParamSpec, TypeVar

from trtd import disk

P = ParamSpec("P")
T = TypeVar("T")

# Rings come in bursts, and whatever caused them should get the loop first.
GATHER = 0.05
# Work that took longer than this allows for was stuck, not busy.
LONGEST_REST = 10.0


async def in_thread(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Like `asyncio.to_thread`, but cancelling stops a long read and waits for the thread.

    The caller can then remove the folder that the thread was writing to.
    """
    flag = threading.Event()
    context = contextvars.copy_context()
    context.run(disk.abandoned.set, flag)
    future = asyncio.get_running_loop().run_in_executor(
        None, lambda: context.run(work, *args, **kwargs)
    )
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        flag.set()
        await asyncio.gather(future, return_exceptions=True)
        raise


class Bell:
    """Wakes one loop. Any number of rings while that loop is busy wake it once more."""

    def __init__(self) -> None:
        self._rung = asyncio.Event()

    def ring(self) -> None:
        self._rung.set()

    async def wait(self, at_most: float | None = None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(at_most):
                await self._rung.wait()
        self._rung.clear()

    async def answer_with(self, work: Callable[[], Awaitable[object]]) -> None:
        """Do `work` after every ring, but spend a fifth of the time on it at most."""
        while True:
            await self._rung.wait()
            await asyncio.sleep(GATHER)
            self._rung.clear()
            began = time.monotonic()
            await work()
            await asyncio.sleep(min(4 * (time.monotonic() - began), LONGEST_REST))
