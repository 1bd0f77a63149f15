"""Brings a copy up to the source's latest revision, which appears whole or not at all."""

import contextlib
import hashlib
import os
import shutil
import stat
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from trtd.base import disk
from trtd.base.errors import quoted
from trtd.config.sources import Source
from trtd.config.units import format_size
from trtd.models.copies import CURRENT, FILES, RECORD, CopiedFile, Copy, CopyRecord
from trtd.sources.messages import MARK, SCRATCH, Finished, Working
from trtd.sources.origin import Origin, RemoteFile, SourceError
from trtd.sources.selection import Choice

# Whole files for the next revision. They outlast a failure, so that a retry goes on from there.
_ARRIVED = "arrived"


class _Modes(NamedTuple):
    folder: int
    file: int


# A file's mode says whether it took credentials to download, and so who may read its engines.
_PUBLIC, _PRIVATE = _Modes(0o755, 0o644), _Modes(0o750, 0o640)


class Update:
    def __init__(
        self, source: Source, origin: Origin, copy: Copy, report: Callable[[Working], None]
    ) -> None:
        self._source = source
        self._origin = origin
        self._copy = copy
        self._report = report
        self._modes = _PRIVATE if origin.has_credentials else _PUBLIC
        record = copy.record()
        # Versions are compared within one bucket or repository, whichever its branch is.
        is_related = record and record.url.partition("@")[0] == source.url.partition("@")[0]
        self._had = record if is_related else None
        self._wanted: dict[str, RemoteFile] = {}
        self._paths: dict[str, Path] = {}

    def run(self) -> Finished:
        if self._modes == _PRIVATE:  # Even if the source is down.
            _set_modes(self._copy.folder, _PRIVATE)
        choice = Choice(self._source, self._origin.list())
        self._tidy(keep_arrived=True)
        choice.gather(self._fetch, self._copy.files)
        self._publish(self._origin.revision(self._wanted), choice.models)
        self._tidy(keep_arrived=False)
        _set_modes(self._copy.folder, self._modes)
        unsafe = f"names that are not plain paths were skipped: {quoted(choice.unsafe)}."
        unmatched = f"it has no model for {quoted(choice.unmatched)}. Correct its include."
        notes = (unsafe,) if choice.unsafe else ()
        return Finished(unmatched if choice.unmatched else None, notes, is_current=True)

    def _fetch(self, name: str) -> Path:
        if name not in self._paths:
            file = self._wanted[name] = self._origin.describe(name)
            self._paths[name] = self._unchanged(name, file) or self._download(name, file)
            self._report(Working())
        return self._paths[name]

    def _unchanged(self, name: str, file: RemoteFile) -> Path | None:
        path = self._copy.files / name
        with contextlib.suppress(OSError):
            is_same = self._had and self._had.files.get(name) == _as_copied(file, path)
            # What took credentials is opened to all only by downloading it without them.
            if is_same and stat.S_IMODE(path.stat().st_mode) == self._modes.file:
                return path
        return None

    def _download(self, name: str, file: RemoteFile) -> Path:
        folder = self._copy.folder
        prefix = hashlib.sha256(name.encode()).hexdigest()
        version = hashlib.sha256(repr((self._source.url, file, self._modes)).encode()).hexdigest()
        if (path := folder / _ARRIVED / f"{prefix}-{version}").exists():
            return path
        for earlier in path.parent.glob(f"{prefix}-*"):
            earlier.unlink()
        if file.size > (free := shutil.disk_usage(folder).free):
            raise SourceError(
                f'"{name}" has {format_size(file.size)}, and {folder} has {format_size(free)} '
                "free. Make room there."
            )
        (partial := folder / SCRATCH / prefix / "file").parent.mkdir(parents=True)
        self._report(Working(name, 0.0))
        self._origin.download(
            name, partial, lambda done: self._report(Working(name, min(done / (file.size or 1), 1)))
        )
        with partial.open("rb") as written:
            if os.fstat(written.fileno()).st_size != file.size:
                raise SourceError(f'"{name}" arrived with the wrong size. Check any proxy.')
            os.fsync(written.fileno())
        path.parent.mkdir(exist_ok=True)
        return partial.rename(path)

    def _publish(self, revision: str, models: tuple[str, ...]) -> None:
        folder = self._copy.folder
        files = {name: _as_copied(file, self._paths[name]) for name, file in self._wanted.items()}
        record = CopyRecord(self._source.url, revision, models, files)
        if self._had and self._had.files == files:
            if self._had != record:  # A commit that changed none of our files.
                disk.replace_file(folder / CURRENT / RECORD, msgspec.json.encode(record), folder)
            return
        staged = folder / os.urandom(8).hex()
        for name, path in self._paths.items():
            disk.make_folder((staged / FILES / name).parent)
            _link_or_copy(path, staged / FILES / name)
        for made, _, _ in os.walk(staged):
            disk.sync_folder(Path(made))
        disk.replace_file(staged / RECORD, msgspec.json.encode(record), folder)
        _set_modes(staged, self._modes)
        (link := staged.with_suffix(".link")).symlink_to(staged.name)
        link.replace(folder / CURRENT)
        disk.sync_folder(folder)

    def _tidy(self, keep_arrived: bool) -> None:
        folder = self._copy.folder
        kept = {MARK, _ARRIVED} if keep_arrived else {MARK}
        if (current := folder / CURRENT).is_symlink():
            kept |= {CURRENT, os.readlink(current)}
        for path in folder.iterdir():
            if path.name in kept:
                continue
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()


def _as_copied(file: RemoteFile, path: Path) -> CopiedFile:
    found = path.stat()
    return CopiedFile(file.version, found.st_size, found.st_mtime_ns)


def _set_modes(top: Path, modes: _Modes) -> None:
    for folder, _, names in os.walk(top):
        files = ((os.path.join(folder, name), modes.file) for name in names)
        for path, mode in ((folder, modes.folder), *files):
            found = os.lstat(path).st_mode
            # A needless change would alter the file's stamp, and have it hashed again.
            if not stat.S_ISLNK(found) and found & 0o777 != mode:
                os.chmod(path, mode | found & stat.S_ISGID)


def _link_or_copy(source: Path, destination: Path) -> None:
    try:
        os.link(source, destination)
    except OSError:  # Not every file system has hard links.
        shutil.copy2(source, destination)
        with destination.open("rb") as file:
            os.fsync(file.fileno())
