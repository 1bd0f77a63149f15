"""Locks the folders for one daemon, runs it, and unlocks them when it ends."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor

from trtd.app import heap
from trtd.app.daemon import Daemon
from trtd.app.wiring import wire_daemon
from trtd.base import scratch
from trtd.base.errors import TrtdError
from trtd.base.logs import log
from trtd.config.loader import Origin, require_extra
from trtd.config.schema import Config
from trtd.store import eviction
from trtd.store.history import History
from trtd.store.layout import Layout
from trtd.store.locks import Locks

THREADS = 32
LOCK_POLL = 0.1


class _Stop(Exception):
    """Ends the task group, and with it every loop, job and child."""


@contextlib.asynccontextmanager
async def running(
    origin: Origin,
    config: Config,
    once: bool,
    with_loops: bool = True,
    on_locked: Callable[[], None] = lambda: None,
) -> AsyncIterator[Daemon]:
    """A daemon that has taken its first look at everything, until the block ends.

    Without its loops, it does only what it is told to.
    """
    require_extra(config)
    heap.share_between_threads()
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS))
    layout = Layout.of(config)
    layout.prepare()
    async with contextlib.AsyncExitStack() as stack:
        locks = Locks(layout, "once" if once else "daemon")
        stack.callback(locks.release)
        try:
            await _acquire(locks, once)
            for folder in (layout.scratch, layout.jobs):
                scratch.sweep(folder)
            eviction.sweep(layout)
        except OSError as error:
            raise TrtdError(
                f"Cannot use {error.filename or layout.store}: {error.strerror}. "
                "trtd's user must own all that is in engines_dir and state_dir, with room to write."
            ) from None
        on_locked()
        history = stack.enter_context(contextlib.closing(History(layout.history)))
        try:
            async with asyncio.TaskGroup() as tasks:
                daemon = wire_daemon(origin, config, history, locks, tasks, once)
                stack.push_async_callback(daemon.close)
                try:
                    await daemon.start(with_loops)
                    yield daemon
                finally:
                    daemon.stop_timers()
                raise _Stop
        except ExceptionGroup as group:
            # One error is easier to read, and to catch, than a group of one.
            if errors := [error for error in group.exceptions if not isinstance(error, _Stop)]:
                raise errors[0] from errors[0].__cause__


async def _acquire(locks: Locks, once: bool) -> None:
    announced = False
    while holder := locks.acquire():
        if holder.role == "daemon":
            hint = "Use `trtd wait` instead" if once else "Stop it, or choose other folders"
            raise TrtdError(
                f"trtd is already running on {holder.folder} (pid {holder.pid}). {hint}."
            )
        if not announced:
            log.info("waiting for another `trtd run --once` to finish", pid=holder.pid)
        announced = True
        await asyncio.sleep(LOCK_POLL)
