"""Lets the daemon, its commands and the host's real work go before a job that takes minutes."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

NICENESS = 10


def give_way() -> None:
    with contextlib.suppress(OSError):
        os.nice(NICENESS)
    # Where the kernel shares the cores out by session, a niceness counts only within its own.
    if os.getsid(0) == os.getpid():
        with contextlib.suppress(OSError):
            Path("/proc/self/autogroup").write_text(str(NICENESS))
