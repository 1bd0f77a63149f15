"""A SQLite file that is worked from a thread of its own, so that nobody waits for a write.

Nothing in it is needed to serve an engine, so its errors are logged and never stop a build.
Writes that fail, as on a full disk, are kept in memory and tried again.
"""

import contextlib
import sqlite3
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from trtd.base import disk
from trtd.base.errors import ConfigError
from trtd.base.logs import log

T = TypeVar("T")
Change = Callable[[sqlite3.Connection], object]

MOST_UNSAVED = 2000


class _Corrupt(Exception):
    pass


class Database:
    def __init__(self, path: Path, schema: str, format: int) -> None:
        self._path = path
        self._schema = schema
        self._format = format
        self._last_trouble = ""
        self._unsaved: deque[Change] = deque(maxlen=MOST_UNSAVED)
        self._file: tuple[int, int] | None = None  # None while the database is only in memory.
        self._thread = ThreadPoolExecutor(1)
        self._db = self._thread.submit(self._open).result()

    @property
    def why_unreadable(self) -> str | None:
        """Set while the file cannot be opened, so that reads see only the latest writes."""
        return None if self._file else self._last_trouble

    def close(self) -> None:
        self._thread.submit(self._save)
        self._thread.submit(lambda: self._db.close())
        self._thread.shutdown()

    def recover(self) -> None:
        """Open the file again if it was lost or gave trouble, and save what is unsaved."""
        self._thread.submit(self._recover).result()

    def read(self, query: Callable[[sqlite3.Connection], list[T]]) -> list[T]:
        """Waits for every earlier write, so it is not for the loop's common paths."""
        return self._thread.submit(self._read, query).result()

    def write(self, change: Change) -> None:
        """One transaction, which this does not wait for."""
        self._thread.submit(self._write, change)

    def _read(self, query: Callable[[sqlite3.Connection], list[T]]) -> list[T]:
        try:
            # Until a commit, these stay in SQLite's cache, and so need no room on the disk.
            for change in self._unsaved:
                with contextlib.suppress(UnicodeEncodeError):
                    change(self._db)
            return query(self._db)
        except (sqlite3.Error, UnicodeEncodeError) as error:
            self._complain(error)
            return []
        finally:
            self._db.rollback()

    def _write(self, change: Change) -> None:
        self._unsaved.append(change)
        self._save()

    def _save(self) -> None:
        while self._unsaved and self._file:
            try:
                with self._db:
                    self._unsaved[0](self._db)
            except (sqlite3.Error, UnicodeEncodeError) as error:
                self._complain(error)
                if isinstance(error, sqlite3.OperationalError):  # The host's fault, not the data's.
                    return
            self._unsaved.popleft()

    def _complain(self, error: Exception) -> None:
        if str(error) != self._last_trouble:
            log.warning("history is not being kept", path=str(self._path), error=str(error))
        self._last_trouble = str(error)

    def _recover(self) -> None:
        if not (is_lost := not self._file or self._file != disk.identity(self._path)):
            self._save()
        # While the disk is full, the file can be read only if it stays open.
        if is_lost or (self._last_trouble and not self._unsaved):
            self._db.close()
            self._db = self._open()
            self._save()

    def _open(self) -> sqlite3.Connection:
        self._file = None
        try:
            db = self._connect_or_start_anew()
        except (sqlite3.Error, OSError, _Corrupt) as error:
            self._complain(error)
            db = sqlite3.connect(":memory:")
            db.executescript(self._schema)
            return db
        self._last_trouble, self._file = "", disk.identity(self._path)
        return db

    def _connect_or_start_anew(self) -> sqlite3.Connection:
        try:
            return self._connect()
        except _Corrupt as error:
            aside = self._path.with_suffix(".damaged")
            log.warning("history was damaged; starting anew", kept=str(aside), error=str(error))
            self._path.replace(aside)
            return self._connect()

    def _connect(self) -> sqlite3.Connection:
        if not self._path.exists():
            for suffix in ("-wal", "-shm"):
                Path(f"{self._path}{suffix}").unlink(missing_ok=True)
            self._path.touch(0o640)
        # It describes private models too, and `state_dir` may be a folder that is open to all.
        for path in self._path.parent.glob(f"{self._path.name}*"):
            with contextlib.suppress(OSError):
                path.chmod(path.stat().st_mode & 0o770)
        with contextlib.ExitStack() as on_failure:
            db = sqlite3.connect(self._path, timeout=1)
            on_failure.callback(db.close)
            try:
                self._check(db)
                db.executescript(f"{self._schema}PRAGMA user_version = {self._format};")
            except sqlite3.DatabaseError as error:
                if error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                    raise _Corrupt(error) from None
                raise
            on_failure.pop_all()
        return db

    def _check(self, db: sqlite3.Connection) -> None:
        if (found := db.execute("PRAGMA user_version").fetchone()[0]) > self._format:
            raise ConfigError(
                f"{self._path} has format {found}, and this trtd knows only {self._format}. "
                "Upgrade trtd, or choose another state_dir."
            )
        if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise _Corrupt(verdict)
