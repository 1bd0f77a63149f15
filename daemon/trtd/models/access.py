"""Opens a model's files: only regular ones, only in the allowed folders, never mid-write."""

import errno
import fcntl
import os
import signal
import stat
from dataclasses import dataclass
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from trtd.base import audience
from trtd.base.errors import ModelError
from trtd.base.text import printable
from trtd.config.schema import Config


@dataclass(frozen=True, slots=True)
class AllowedPaths:
    """The folders that a model's files and links may be in."""

    roots: tuple[Path, ...]
    operator_files: frozenset[Path] = frozenset()  # Or folders of samples.

    @classmethod
    def of(cls, config: Config) -> "AllowedPaths":
        named = (path for build in config.builds() for path in build.data_files())
        # Under models_dir, whoever supplies models could swap such a file for a link.
        outside = frozenset(path for path in named if not path.is_relative_to(config.models_dir))
        return cls((config.models_dir, *config.watch.allowed_roots), outside)

    def with_folder(self, folder: Path) -> "AllowedPaths":
        return AllowedPaths((folder, *self.roots), self.operator_files)

    def contains(self, real_path: str) -> bool:
        # A real path has no link in it, so a root that it starts with need not be resolved.
        roots = chain(map(str, self.roots), map(os.path.realpath, self.roots))
        return any(f"{real_path}/".startswith(os.path.join(root, "")) for root in roots)

    def permits(self, path: Path, real_path: str) -> bool:
        if path in self.operator_files or self.contains(real_path):
            return True
        folders = tuple(folder for folder in path.parents if folder in self.operator_files)
        return AllowedPaths(folders).contains(real_path)

    def open(self, path: Path) -> BinaryIO:
        # O_PATH does not block on a FIFO or wake a device. Checking and then reopening that
        # descriptor, not the name, leaves no moment in which to swap a link in.
        handle = os.open(path, os.O_PATH)
        try:
            through = f"/proc/self/fd/{handle}"
            real = os.readlink(through)
            if not self.permits(path, real):
                raise ModelError(outside(path.name, real))
            if not stat.S_ISREG(os.fstat(handle).st_mode):
                raise ModelError(f'"{path.name}" is not a regular file. Replace it with one.')
            return open(through, "rb", buffering=0)
        finally:
            os.close(handle)


def audience_outside(config: Config, place: Path) -> audience.Audience:
    """For a copy of an engine in `place`: a folder that guards both it and its model may not."""
    roots = AllowedPaths.of(config).roots
    above_models = set[str]().union(*map(audience.folders_to, roots))
    left = (above_models & audience.folders_to(config.engines_dir)) - audience.folders_to(place)
    return audience.narrowest(map(audience.of_folder, left))


def leads_out(location: str) -> bool:
    """Whether a graph names external data that is not below its own folder."""
    path = PurePosixPath(location)
    return not path.parts or path.is_absolute() or ".." in path.parts or "\0" in location


def outside(name: str, real_path: str) -> str:
    return printable(
        f'"{name}" leads to {real_path}, outside the allowed folders. '
        "Move it under models_dir, or add its folder to watch.allowed_roots."
    )


def has_writer(file: BinaryIO) -> bool | None:
    """Whether any process has the file open for writing; None where the kernel will not say."""
    # A racing writer breaks the lease with SIGIO, which would kill us; SIGURG is ignored.
    fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
    try:
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        # NFS also answers EAGAIN whenever the server has not delegated the file to this client.
        return True if error.errno == errno.EAGAIN and not _is_remote(file) else None
    fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False


def _is_remote(file: BinaryIO) -> bool:
    device = os.fstat(file.fileno()).st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    return any(
        mount.device == number and mount.kind.startswith(("nfs", "cifs", "smb"))
        for mount in mounts()
    )


@dataclass(frozen=True)
class Mount:
    device: str
    folder: str
    kind: str


def mounts() -> list[Mount]:
    found = []
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        fields = line.split()
        folder = os.fsdecode(fields[4].decode("unicode_escape").encode("latin-1"))
        found.append(Mount(fields[2].decode(), folder, fields[fields.index(b"-") + 1].decode()))
    return found
