"""Reading and writing files so that a crash, a umask or a racing writer cannot mislead us."""

import contextlib
import fcntl
import hashlib
import os
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO, NamedTuple

from trtd.base.audience import EVERYONE, Audience, create

CHUNK = 1 << 20
_FICLONE = 0x40049409  # `fcntl` names it from Python 3.12.

# File times are coarse, so a file this young can change again and keep its stamp.
RACY_SECONDS = 2.0

abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


class Abandoned(Exception):
    """The thread's caller was cancelled."""


def stop_if_abandoned() -> None:
    if (flag := abandoned.get()) and flag.is_set():
        raise Abandoned


class Stamp(NamedTuple):
    """Changes whenever a file does. `cp -p` can keep all of these but `ctime_ns`."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, stat: os.stat_result) -> "Stamp":
        return cls(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    def age(self, now: float) -> float:
        return now - self.ctime_ns / 1e9


def stamp(path: str | Path) -> Stamp | None:
    try:
        return Stamp.of(os.stat(path))
    except OSError:
        return None


def identity(path: str | Path) -> tuple[int, int] | None:
    """Which file has this name now. It changes when the file or a folder above it is replaced."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino


def digest(source: BinaryIO, copy_to: BinaryIO | None = None) -> str:
    """The SHA-256 of a whole file, read in constant memory and copied on the way if asked."""
    from concurrent.futures import ThreadPoolExecutor  # Slow to import, for a short command.

    source.seek(0)
    sha256 = hashlib.sha256()
    with ThreadPoolExecutor(1) as pool:
        while chunk := source.read(CHUNK):
            stop_if_abandoned()
            # Each whole chunk is written while it is hashed.
            written = copy_to and len(chunk) == CHUNK and pool.submit(copy_to.write, chunk)
            sha256.update(chunk)
            if written:
                written.result()
            elif copy_to:
                copy_to.write(chunk)
    return sha256.hexdigest()


def copy_and_digest(source: BinaryIO, destination: BinaryIO) -> str:
    """The SHA-256 of what the copy holds, even if `source` changes meanwhile."""
    found = digest(destination) if clone(source, destination) else digest(source, destination)
    destination.flush()
    return found


def copy(source: BinaryIO, destination: BinaryIO) -> None:
    while chunk := source.read(CHUNK):
        stop_if_abandoned()
        destination.write(chunk)
    destination.flush()


def clone(source: BinaryIO, destination: BinaryIO) -> bool:
    """Copy a file by sharing its blocks. False where the file system cannot."""
    try:
        fcntl.ioctl(destination, _FICLONE, source.fileno())
    except OSError:
        return False
    return True


def copy_folder(source: Path, destination: Path) -> None:
    destination.mkdir()
    for path in source.iterdir():
        with path.open("rb") as original, (destination / path.name).open("wb") as duplicate:
            copy(original, duplicate)


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return digest(file)


def digest_of_ends(path: Path) -> str:
    """Quick, and tells builds of a library apart: ELF has its build id and its sections there."""
    with path.open("rb") as file:
        head, size = file.read(CHUNK), file.seek(0, os.SEEK_END)
        file.seek(max(size - CHUNK, 0))
        return hashlib.sha256(head + file.read(CHUNK) + b"%d" % size).hexdigest()


def sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def make_folder(folder: Path, mode: int = 0o755) -> None:
    """Create a folder and its parents durably, with this mode whatever the umask."""
    if folder.is_dir():
        return
    make_folder(folder.parent)
    folder.mkdir(exist_ok=True)
    folder.chmod(mode)
    sync_folder(folder.parent)


@contextlib.contextmanager
def output_file(path: Path, audience: Audience) -> Iterator[BinaryIO]:
    """A command's file, which appears whole or not at all. A pipe or a device is just written."""
    if path.exists() and not path.is_file():
        with path.open("wb") as sink:
            yield sink
        return
    partial = path.with_name(f".trtd.{os.urandom(6).hex()}")
    try:
        with create(partial, audience, heeds_umask=True) as sink:
            yield sink
            sink.flush()
            os.fsync(sink.fileno())  # Its disk may be about to be unplugged.
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def replace_file(
    path: Path,
    content: bytes,
    scratch: Path,
    audience: Audience = EVERYONE,
    *,
    durable: bool = True,
) -> None:
    """Readers see the old content or the new. `scratch` is a folder on the same file system."""
    temporary = scratch / f".{path.name}.{os.urandom(6).hex()}"
    try:
        with create(temporary, audience) as file:
            file.write(content)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    if durable:
        sync_folder(path.parent)
