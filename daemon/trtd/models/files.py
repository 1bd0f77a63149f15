"""Opens and hashes the files of one model, and records each path that was looked at."""

import errno
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from trtd.base import disk
from trtd.base.errors import ModelError
from trtd.base.names import spellings
from trtd.base.text import printable
from trtd.models import hints
from trtd.models.access import AllowedPaths, has_writer
from trtd.models.info import REVISION, read_info
from trtd.models.results import BeingWritten, Incomplete, SourceFile
from trtd.models.spool import Spool

LARGEST_SIDECAR = 1 << 20


class NotYet(Exception):
    def __init__(self, outcome: BeingWritten | Incomplete) -> None:
        super().__init__(outcome.reason)
        self.outcome = outcome


class Unreadable(NotYet):
    """A file is missing, or could not be read just now."""


class ModelFiles:
    def __init__(self, path: Path, known: Mapping[str, SourceFile], allowed: AllowedPaths) -> None:
        self.path = path
        self.known = known
        self.allowed = allowed
        self.seen: dict[str, disk.Stamp | None] = {}
        self.files: list[SourceFile] = []

    def as_spelt(self, relative: str, folder: Path | None = None) -> Path:
        """A path from `folder`, or the model's, in the Unicode normal form that it has on disk."""
        paths = [(folder or self.path.parent) / spelling for spelling in spellings(relative)]
        for path in paths if len(paths) > 1 else ():
            if os.path.lexists(path):
                return path
            self.seen[str(path)] = None
        return paths[0]

    def name_of(self, path: Path) -> str:
        if (named := self.allowed.operator_files) and not named.isdisjoint((path, *path.parents)):
            return printable(str(path))  # The configuration names it, far from the model.
        return printable(os.path.relpath(path, self.path.parent))

    def beside(self, name: str) -> Path | None:
        """A file of the export, such as its `config.json`."""
        for folder in hints.folders_of(self.path):
            if os.path.lexists(path := folder / name):
                return path
            self.seen[str(path)] = None
        return None

    def content_beside(self, name: str) -> bytes | None:
        path = self.beside(name)
        return self.optional(str(path), hints.LARGEST_FILE) if path else None

    def optional(self, name: str, largest: int = LARGEST_SIDECAR) -> bytes | None:
        if not os.path.lexists(name):
            self.seen[name] = None
            return None
        path = Path(name)
        with self.open(path, "the file behind the link") as (file, stamp):
            if stamp.size > largest:
                raise ModelError(f'"{path.name}" is larger than {largest >> 20} MiB. Shorten it.')
            self.files.append(SourceFile(name, stamp, disk.digest(file)))
            return os.pread(file.fileno(), largest, 0)

    def source(
        self,
        path: Path,
        role: str,
        patterns: frozenset[str] | None = None,
        spool: Spool | None = None,
    ) -> SourceFile:
        """With `patterns`, the file is the graph, and it is parsed too."""
        with self.open(path, role) as (file, stamp):
            known = self.known.get(str(path))
            known = known if known and known.stamp == stamp else None
            info = known.info if known and known.info and known.info.revision == REVISION else None
            if patterns is not None and not (info and patterns <= info.node_patterns.keys()):
                info = read_info(file, patterns)
            if known:
                sha256 = known.sha256
            else:
                sha256 = spool.digest(file, stamp.size) if spool else disk.digest(file)
        self.files.append(SourceFile(str(path), stamp, sha256, info))
        return self.files[-1]

    @contextmanager
    def open(self, path: Path, role: str) -> Iterator[tuple[BinaryIO, disk.Stamp]]:
        name = self.name_of(path)
        self.seen[str(path)] = disk.stamp(path)
        try:
            with self.allowed.open(path) as file:
                stamp = self.seen[str(path)] = disk.Stamp.of(os.fstat(file.fileno()))
                if has_writer(file):
                    raise NotYet(BeingWritten(f'"{name}" is still open for writing'))
                yield file, stamp
                if disk.Stamp.of(os.fstat(file.fileno())) != stamp:
                    raise NotYet(BeingWritten(f'"{name}" is still changing'))
        except (FileNotFoundError, NotADirectoryError):
            raise Unreadable(Incomplete(f'waiting for {role} "{name}", which is missing')) from None
        except PermissionError:
            raise ModelError(f'trtd may not read "{name}". Grant its user access.') from None
        except OSError as error:
            if error.errno in (errno.ELOOP, errno.ENAMETOOLONG):
                raise ModelError(f'cannot open "{name}": {error.strerror}. Replace it.') from None
            raise Unreadable(Incomplete(f'cannot read "{name}": {error.strerror}')) from None
