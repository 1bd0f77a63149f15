"""A job's folder holds all that a worker needs, its code too, so a container mounts only that."""

import contextlib
import functools
import importlib.util
import io
import marshal
import os
import struct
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
_HEADER = struct.Struct("<4sIII")  # Of a .pyc: magic, flags, and its source's time and size.
_UNCHECKED = 1  # The flags of one that is used as it is: PEP 552.
_MEMORY = "/dev/shm"
# Enough for a few probes at once.
_LEAST_BYTES, _LEAST_FILES = 4 << 20, 32


@contextlib.asynccontextmanager
async def job_folder(jobs_dir: Path) -> AsyncIterator[Path]:
    stack = contextlib.ExitStack()
    try:
        yield stack.enter_context(claimed_folder(jobs_dir))
    finally:
        await in_thread(stack.close)


def put_worker(folder: Path) -> Path:
    """Writes the code for a process that starts in this folder."""
    with contextlib.suppress(FileExistsError), (folder / WORKER).open("xb") as file:
        file.write(_worker_archive())
    return folder / WORKER


@functools.cache
def _worker_archive() -> bytes:
    """Made once, so that upgrading trtd's files cannot change a running daemon's workers."""
    source = os.path.dirname(trtd.__file__)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        # A ZipInfo has a fixed date. A plain name would get today's, and zip has none before 1980.
        main = "from trtd.runtime.main import main\n\nmain()\n"
        archive.writestr(zipfile.ZipInfo("__main__.py"), main)
        modules = [f"{source}/__init__.py"]
        for folder, _, names in (each for name in _SHIPPED for each in os.walk(f"{source}/{name}")):
            modules += (f"{folder}/{name}" for name in names if name.endswith(".py"))
        for path in modules:
            member = f"trtd{path.removeprefix(source)}"
            with open(path, "rb") as file:
                archive.writestr(zipfile.ZipInfo(member), file.read())
            if bytecode := _bytecode(path):
                archive.writestr(zipfile.ZipInfo(f"{member}c"), bytecode)
    return buffer.getvalue()


def _bytecode(path: str) -> bytes | None:
    """A zip file has no cache, so each child would compile afresh. Another Python ignores this."""
    try:
        with open(importlib.util.cache_from_source(path), "rb") as file:
            header, code = file.read(_HEADER.size), file.read()
    except OSError:
        return None
    source, magic = os.stat(path), importlib.util.MAGIC_NUMBER
    if header != _HEADER.pack(magic, 0, int(source.st_mtime) % 2**32, source.st_size):
        code = marshal.dumps(SourceFileLoader("", path).get_code(""))
    return _HEADER.pack(magic, _UNCHECKED, 0, 0) + code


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
