"""A job's folder holds all that a worker needs, its code too, so a container mounts only that."""

import contextlib
import functools
import importlib.util
import io
import marshal
import os
import tempfile
import zipfile
from collections.abc import AsyncIterator
from importlib.machinery import SourceFileLoader
from pathlib import Path

import trtd
from trtd.base.concurrency import in_thread
from trtd.base.scratch import claimed_folder

WORKER = "worker.pyz"
_SHIPPED = ("base", "runtime", "compiler", "client")
_UNCHECKED_HASH = (1).to_bytes(12, "little")  # The header of a .pyc that is used as it is: PEP 552.
_MEMORY = "/dev/shm"
# Enough for a few probes at once.
_LEAST_BYTES, _LEAST_FILES = 4 << 20, 32


@contextlib.asynccontextmanager
async def job_folder(jobs_dir: Path) -> AsyncIterator[Path]:
    stack = contextlib.ExitStack()
    try:
        folder = stack.enter_context(claimed_folder(jobs_dir))
        (folder / WORKER).write_bytes(_worker_archive())
        yield folder
    finally:
        await in_thread(stack.close)


@functools.cache
def _worker_archive() -> bytes:
    """Made once, so that upgrading trtd's files cannot change a running daemon's workers."""
    source = Path(trtd.__file__).parent
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        # A ZipInfo has a fixed date. A plain name would get today's, and zip has none before 1980.
        main = "from trtd.runtime.main import main\n\nmain()\n"
        archive.writestr(zipfile.ZipInfo("__main__.py"), main)
        modules = (path for name in _SHIPPED for path in (source / name).rglob("*.py"))
        for path in (source / "__init__.py", *modules):
            member = zipfile.ZipInfo(f"trtd/{path.relative_to(source)}")
            archive.writestr(member, path.read_bytes())
            if os.path.exists(importlib.util.cache_from_source(str(path))):
                archive.writestr(zipfile.ZipInfo(f"{member.filename}c"), _bytecode(path))
    return buffer.getvalue()


def _bytecode(path: Path) -> bytes:
    """A zip file has no cache, so each child would compile afresh. Another Python ignores this."""
    code = SourceFileLoader(path.stem, str(path)).get_code(path.stem)
    return importlib.util.MAGIC_NUMBER + _UNCHECKED_HASH + marshal.dumps(code)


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
