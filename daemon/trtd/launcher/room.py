"""Whether jobs have room on the disk, and where a probe works while they have none."""

import contextlib
import os
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from trtd.launcher.folders import job_folder

_MEMORY = "/dev/shm"
# Enough for a few probes at once.
_LEAST_BYTES, _LEAST_FILES = 4 << 20, 32


def is_full(folder: Path) -> bool:
    room = os.statvfs(folder)
    has_few_files = room.f_files > 0 and room.f_favail < _LEAST_FILES
    return has_few_files or room.f_bavail * room.f_frsize < _LEAST_BYTES


@contextlib.asynccontextmanager
async def probe_folder(jobs_dir: Path) -> AsyncIterator[Path]:
    """In memory if the disk is full: without a probe, no engine would be known to load."""
    with contextlib.ExitStack() as stack:
        if is_full(jobs_dir) and os.access(_MEMORY, os.W_OK):
            jobs_dir = Path(stack.enter_context(tempfile.TemporaryDirectory("", "trtd.", _MEMORY)))
        async with job_folder(jobs_dir) as folder:
            yield folder
