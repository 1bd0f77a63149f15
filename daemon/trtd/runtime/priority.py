"""Lets the daemon, its commands and the host's real work go before a job that takes minutes."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from pathlib import Path

NICENESS = 10
# The kernel takes one change of a session's niceness in this time, from all ordinary users.
_RATE_LIMIT = 0.1


@functools.cache  # Once, however many tasks a worker does.
def lower_priority() -> None:
    with contextlib.suppress(OSError):
        os.nice(NICENESS)
    # Where the kernel shares the cores out by session, a niceness counts only within its own.
    if os.getsid(0) == os.getpid():
        threading.Thread(target=_renice_session, daemon=True).start()


def _renice_session() -> None:
    with contextlib.suppress(OSError):
        while True:
            with contextlib.suppress(BlockingIOError):
                Path("/proc/self/autogroup").write_text(str(NICENESS))
                return
            time.sleep(_RATE_LIMIT)
