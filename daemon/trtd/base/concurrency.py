"""What the event loop needs beyond asyncio: threads that can be cancelled, wake-ups, signals."""

import asyncio
import contextlib
import contextvars
import functools
import signal
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from trtd.base import disk
from trtd.base.errors import TrtdError
from trtd.base.logs import log

P = ParamSpec("P")
T = TypeVar("T")

# Wake-ups come in bursts, and their cause should get the event loop first.
DEBOUNCE = 0.05
# Work that took longer than this allows for was stuck, not busy.
LONGEST_PAUSE = 10.0


def retry_delay(failures: int, first: float, longest: float) -> float:
    return float(min(first * 2 ** min(failures - 1, 32), longest))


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


async def stop_task(task: asyncio.Future[Any]) -> None:
    """Cancels it, and waits for its end, whatever that is."""
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)


@contextlib.asynccontextmanager
async def held_briefly(lock: asyncio.Lock, seconds: float) -> AsyncIterator[None]:
    """Until the block ends, or has taken that long."""
    await lock.acquire()
    release = functools.cache(lock.release)  # Only once.
    timer = asyncio.get_running_loop().call_later(seconds, release)
    try:
        yield
    finally:
        timer.cancel()
        release()


class Wakeup:
    """Wakes one loop. Any number of calls while that loop is busy wake it once more."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def set(self) -> None:
        self._event.set()

    async def wait(self, at_most: float | None = None) -> bool:
        """False if the time ran out first."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(at_most):
                await self._event.wait()
        was_set = self._event.is_set()
        self._event.clear()
        return was_set

    async def run_debounced(self, work: Callable[[], Awaitable[object]]) -> None:
        """Do `work` after every wake-up, but spend a fifth of the time on it at most."""
        while True:
            await self._event.wait()
            await asyncio.sleep(DEBOUNCE)
            self._event.clear()
            began = time.monotonic()
            await work()
            await asyncio.sleep(min(4 * (time.monotonic() - began), LONGEST_PAUSE))


def spawn(tasks: asyncio.TaskGroup, work: Awaitable[None], failure: str) -> None:
    """Run `work` in the background. An expected error is logged as `failure`."""

    async def logging_errors() -> None:
        try:
            await work
        except (TrtdError, OSError) as error:
            log.error(failure, error=str(error))

    tasks.create_task(logging_errors())


def on_signal(number: signal.Signals, callback: Callable[[], object]) -> None:
    """Like `loop.add_signal_handler`, which drops a signal if the loop's wake-up socket is full.

    A few hundred calls from other threads fill it, as a burst of file events does. So here the
    socket only wakes the loop, and Python's own handler delivers the signal.
    """
    loop = asyncio.get_running_loop()

    def deliver(*_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has just closed.
            loop.call_soon_threadsafe(callback)

    loop.add_signal_handler(number, lambda: None)
    signal.set_wakeup_fd(signal.set_wakeup_fd(-1), warn_on_full_buffer=False)
    signal.signal(number, deliver)
    signal.siginterrupt(number, False)


async def until_signalled(work: Coroutine[Any, Any, T], interrupted: T) -> T:
    """The result of `work`, or `interrupted` once SIGTERM or SIGINT has cancelled it."""
    task = asyncio.create_task(work)
    for number in (signal.SIGTERM, signal.SIGINT):
        # Only once, or a second signal would cut short the stopping of the children.
        on_signal(number, lambda: task.cancelling() or task.cancel())
    await asyncio.wait([task])
    return interrupted if task.cancelled() else task.result()
