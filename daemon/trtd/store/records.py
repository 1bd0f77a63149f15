"""Small facts kept in `engines_dir`, so that losing the database costs none of them."""

import hashlib
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from trtd.backends.targets import TargetRecord
from trtd.base import disk
from trtd.base.errors import TrtdError
from trtd.base.logs import log
from trtd.shapes.misses import Learned
from trtd.shapes.queries import ShapeAnswer
from trtd.store.layout import Layout, Slot
from trtd.store.slots import published

T = TypeVar("T")

FORMAT = 1


class Record(Struct, frozen=True, kw_only=True):
    format: int = FORMAT


def read_record(path: Path, schema: type[T]) -> T | None:
    """None if it is missing or damaged."""
    try:
        content = path.read_bytes()
        if (found := msgspec.json.decode(content, type=Record).format) != FORMAT:
            raise TrtdError(
                f"{path} has format {found}, and this trtd knows only {FORMAT}. Upgrade trtd."
            )
        return msgspec.json.decode(content, type=schema, dec_hook=lambda _, text: Path(text))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        log.error("ignoring a damaged record", path=str(path), error=str(error))
        return None


def write_record(path: Path, record: Struct, scratch: Path) -> None:
    disk.replace_file(path, msgspec.json.encode(record), scratch)


class Drift(Struct, frozen=True):
    """How far one version's answers are from another's: 0 is the same, and 1 nothing alike."""

    value: float | None  # None if it could not be measured.
    summary: str

    def __str__(self) -> str:
        found = "could not be measured" if self.value is None else f"is {self.value:.3g}"
        return f"{found} ({self.summary.rstrip('.')})"


class SlotRecord(Record, frozen=True):
    """Stored only for a slot that has something to say beyond its link."""

    slot: Slot
    pin: str | None = None
    # An entry, and this host's driver when the slot took it, if it was built with another.
    driver: tuple[str, str] | None = None
    removed_at: float | None = None
    was_lost: bool = False  # The pin stands in for a record that could not be read.
    accepted: str | None = None  # The digest of a model that is not held, until it is published.
    # An entry, and how its inputs and outputs differ from those of the one that it replaced.
    interface_changes: tuple[str, tuple[str, ...]] | None = None
    only_exported: bool = False  # Its link was lost, and an export still holds its files.
    accepted_for: tuple[str, ...] = ()  # The kinds of hold that `accepted` overrides.
    drift: tuple[str, Drift] | None = None  # An entry's, from the one that it replaced.
    pinned_key: str | None = None  # The `version_key` of the pin, whose entry may be gone.


class LearnedRecord(Record, frozen=True):
    """The profiles learned for one model on one target."""

    target: str
    model: str
    profiles: tuple[Learned, ...]


class _Mounts(Record, frozen=True):
    folders: frozenset[str]


class _Downloaded(Record, frozen=True):
    models: frozenset[str]


class Records:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def slots(self) -> dict[Slot, SlotRecord]:
        return {record.slot: record for _, record in self._read("slot", SlotRecord)}

    def damaged_slots(self, readable: Iterable[Slot]) -> dict[Slot, str]:
        """Each published slot whose record is there but cannot be read, and its entry."""
        damaged = set(self._layout.records.glob("slot.*.json"))
        damaged -= {self._hashed_path("slot", str(slot)) for slot in readable}
        links = published(self._layout) if damaged else {}
        return {
            slot: id
            for slot, id in links.items()
            if not slot.is_piece and self._hashed_path("slot", str(slot)) in damaged
        }

    def save_slot(self, record: SlotRecord) -> None:
        is_empty = record == SlotRecord(record.slot)
        self._save("slot", str(record.slot), None if is_empty else record)

    def learned(self) -> list[LearnedRecord]:
        return [learned for _, learned in self._read("learned", LearnedRecord)]

    def save_learned(self, learned: LearnedRecord) -> None:
        subject = f"{learned.target}/{learned.model}"
        self._save("learned", subject, learned if learned.profiles else None)

    def shapes(self, id: str) -> ShapeAnswer | None:
        return read_record(self._path("shapes", id), ShapeAnswer)

    def save_shapes(self, id: str, answer: ShapeAnswer) -> None:
        self._write(self._path("shapes", id), answer)

    def targets(self) -> dict[str, TargetRecord]:
        return dict(self._read("target", TargetRecord))

    def save_target(self, name: str, remembered: TargetRecord) -> None:
        self._write(self._path("target", name), remembered)

    def mounts(self) -> frozenset[str]:
        """Folders under `models_dir` that have been seen to be mount points."""
        return next((found.folders for _, found in self._read("mounts", _Mounts)), frozenset())

    def save_mounts(self, folders: frozenset[str]) -> None:
        self._write(self._path("mounts", "models"), _Mounts(folders))

    def downloaded(self) -> frozenset[str]:
        """The models that were last seen in a source, and not in `models_dir`."""
        return next(
            (found.models for _, found in self._read("downloaded", _Downloaded)), frozenset()
        )

    def save_downloaded(self, models: frozenset[str]) -> None:
        self._write(self._path("downloaded", "models"), _Downloaded(models))

    def _save(self, kind: str, subject: str, record: Struct | None) -> None:
        path = self._hashed_path(kind, subject)
        if record:
            self._write(path, record)
        else:
            path.unlink(missing_ok=True)
            disk.sync_folder(path.parent)

    def _hashed_path(self, kind: str, subject: str) -> Path:
        return self._path(kind, hashlib.sha256(subject.encode()).hexdigest()[:32])

    def _path(self, kind: str, name: str) -> Path:
        return self._layout.records / f"{kind}.{name}.json"

    def _write(self, path: Path, record: Struct) -> None:
        write_record(path, record, self._layout.scratch)

    def _read(self, kind: str, schema: type[T]) -> Iterator[tuple[str, T]]:
        for path in self._layout.records.glob(f"{kind}.*.json"):
            try:
                if record := read_record(path, schema):
                    yield path.name.split(".")[1], record
            except OSError as error:
                log.error(
                    "ignoring a record that cannot be read", path=str(path), error=error.strerror
                )


class LearnedProfiles:
    """Each list is in order of use, latest first, so that no clock has a say in it."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._lists = {(each.target, each.model): each.profiles for each in records.learned()}

    def of(self, target: str, model: str) -> dict[str, Learned]:
        """Those of the model's pieces too."""
        return {learned.name: learned for learned in self._lists.get((target, model), ())}

    def keep(self, target: str, model: str, profiles: list[Learned]) -> None:
        if tuple(profiles) != self._lists.get((target, model), ()):
            self._records.save_learned(LearnedRecord(target, model, tuple(profiles)))
            self._lists[target, model] = tuple(profiles)

    def note_use(self, target: str, model: str, name: str) -> None:
        profiles = self.of(target, model)
        if used := profiles.pop(name, None):
            self.keep(target, model, [used, *profiles.values()])

    def forget(self, target: str, model: str, name: str) -> None:
        self.keep(target, model, [kept for n, kept in self.of(target, model).items() if n != name])

    def keep_only(self, models: Container[str]) -> None:
        for target, model in [key for key in self._lists if key[1] not in models]:
            self.keep(target, model, [])
            self._lists.pop((target, model))

    def save_all(self) -> None:
        for (target, model), profiles in self._lists.items():
            self._records.save_learned(LearnedRecord(target, model, profiles))
