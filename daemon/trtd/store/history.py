"""What the database holds: events, remembered failures, and digests that save rereading models."""

import contextlib
import sqlite3
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from trtd.models.results import Pair, SourceFile
from trtd.store.database import Database
from trtd.store.events import Event, select_events
from trtd.store.layout import Slot

FORMAT = 1
MOST_EVENTS = 200_000

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS events (
    id INTEGER PRIMARY KEY, target TEXT, model TEXT, profile TEXT,
    at REAL, kind TEXT, key TEXT, entry TEXT, reason TEXT, seconds REAL
);
CREATE INDEX IF NOT EXISTS events_by_slot ON events (target, model, profile);
CREATE TABLE IF NOT EXISTS failures (job TEXT PRIMARY KEY, message TEXT, timeout REAL);
CREATE TABLE IF NOT EXISTS source_files (path BLOB PRIMARY KEY, facts BLOB);
CREATE TABLE IF NOT EXISTS accepted_pairs (model TEXT PRIMARY KEY, pair BLOB);
CREATE TABLE IF NOT EXISTS times (name TEXT PRIMARY KEY, at REAL);
CREATE TABLE IF NOT EXISTS pins (slot TEXT PRIMARY KEY, entry TEXT);
"""


class History(Database):
    def __init__(self, path: Path) -> None:
        super().__init__(path, _SCHEMA, FORMAT)

    def record(self, slot: Slot, event: Event) -> None:
        def append(db: sqlite3.Connection) -> None:
            values = (*slot, *event)
            row = db.execute("INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values)
            db.execute("DELETE FROM events WHERE id <= ? - ?", (row.lastrowid, MOST_EVENTS))

        self.write(append)

    def standing_failures(self) -> dict[Slot, tuple[str | None, str]]:
        """The key and the message, for each slot whose last event is a failure."""
        rows = self._select(
            "SELECT target, model, profile, key, reason FROM events WHERE kind = 'failed'"
            " AND id IN (SELECT max(id) FROM events GROUP BY target, model, profile)"
        )
        return {Slot(*slot): (key, reason) for *slot, key, reason in rows}

    def events(self, slot: Slot) -> list[Event]:
        return self.read(lambda db: select_events(db, slot))

    def failures(self) -> list[tuple[str, str, float | None]]:
        return self._select("SELECT job, message, timeout FROM failures")

    def remember_failure(self, job: str, message: str, timeout: float | None) -> None:
        self._change("REPLACE INTO failures VALUES (?, ?, ?)", [(job, message, timeout)])

    def forget_failure(self, job: str) -> None:
        self._change("DELETE FROM failures WHERE job = ?", [(job,)])

    def source_files(self) -> dict[str, SourceFile]:
        decoder = msgspec.json.Decoder(SourceFile)
        known = {}
        for (facts,) in self._select("SELECT facts FROM source_files"):
            with contextlib.suppress(msgspec.DecodeError):
                file = decoder.decode(facts)
                known[file.path] = file
        return known

    def remember_source_files(self, files: Iterable[SourceFile]) -> None:
        rows = []
        for file in files:
            with contextlib.suppress(UnicodeEncodeError):  # Such a file is read at every start.
                rows.append((file.path, msgspec.json.encode(file)))
        self._change("REPLACE INTO source_files VALUES (?, ?)", rows)

    def forget_source_files(self, paths: Iterable[str]) -> None:
        self._change("DELETE FROM source_files WHERE path = ?", [(path,) for path in paths])

    def pairs(self) -> dict[str, Pair]:
        """The last accepted version of each model that has external data."""
        rows = self._select("SELECT model, pair FROM accepted_pairs")
        return {model: msgspec.json.decode(pair, type=Pair) for model, pair in rows}

    def note_pair(self, model: str, pair: Pair | None) -> None:
        if pair:
            row = (model, msgspec.json.encode(pair))
            self._change("REPLACE INTO accepted_pairs VALUES (?, ?)", [row])
        else:
            self._change("DELETE FROM accepted_pairs WHERE model = ?", [(model,)])

    def pins(self) -> dict[str, str]:
        """A second copy of each pin, by slot, which shows that a slot's record has been lost."""
        return dict(self._select("SELECT slot, entry FROM pins"))

    def note_pin(self, slot: Slot, entry: str | None) -> None:
        if entry:
            self._change("REPLACE INTO pins VALUES (?, ?)", [(str(slot), entry)])
        else:
            self._change("DELETE FROM pins WHERE slot = ?", [(str(slot),)])

    def time_of(self, name: str) -> float | None:
        return dict(self._select("SELECT name, at FROM times")).get(name)

    def note_time(self, name: str, at: float) -> None:
        self._change("REPLACE INTO times VALUES (?, ?)", [(name, at)])

    def _select(self, query: str) -> list[Any]:
        return self.read(lambda db: db.execute(query).fetchall())

    def _change(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        if rows:
            self.write(lambda db: db.executemany(statement, rows).close())
