"""The record of each model's versions. It lies with their sources, and is as private."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from trtd.base import disk
from trtd.base.accuracy import Accuracy
from trtd.base.audience import PRIVATE, Audience
from trtd.base.logs import log
from trtd.config.build import BuildConfig
from trtd.models.hints import Hints
from trtd.models.info import ModelInfo
from trtd.models.results import digest_of
from trtd.recipes.recipe import Recipe
from trtd.store.layout import Layout, Slot
from trtd.store.manifest import Latency, Memory
from trtd.store.records import FORMAT, read_record
from trtd.store.sources import Sources, model_name, samples_name


class Source(Struct, frozen=True):
    """All that it takes, with the files that `Sources` keeps, to build an engine again."""

    file: str  # The model's, for messages.
    recipe: Recipe
    build: BuildConfig
    info: ModelInfo
    hints: Hints
    samples: dict[str, str]  # The digest of each file or folder that `build` names.

    @property
    def digest(self) -> str:
        return digest_of(self.recipe.model, self.recipe.external)

    @property
    def names(self) -> list[str]:
        return [model_name(self.digest), *map(samples_name, self.samples.values())]


class Figures(Struct, frozen=True):
    """Of an engine. They outlast its eviction."""

    size: int | None = None
    memory: Memory = Memory()
    latency: Latency | None = None
    precision: str | None = None
    accuracy: Accuracy | None = None
    drift: float | None = None


class Engine(Struct, omit_defaults=True):
    """What one slot has made of one model, settings and ranges, on whatever host."""

    entry: str | None = None  # The latest.
    figures: Figures = Figures()
    source: Source | None = None
    graph: str | None = None  # Tells which conversion of the model it last served.
    stopped: tuple[Literal["held", "failed", "waiting"], str] | None = None  # And why.
    is_rejected: bool = False  # A rollback left its settings, and kept its weights.


class Version(Struct, eq=False):
    """One arrival of a model's files, or of its settings. An earlier one may arrive again."""

    id: str
    digest: str  # Of its graph and weights.
    came_at: float
    label: str | None = None
    revision: str | None = None  # Of its source.
    audience: Audience | None = None
    keys: dict[str, str] = {}  # By place: its `version_key`.
    served: set[str] = set()  # The places that published it.
    undone: set[str] = set()  # Those that have since gone back to a version before it.
    is_allowed: bool = False  # `unpin` returned to it, though it is rejected.


class Versions(Struct):
    """Of one model. A **place** is one of its slots, without the model's name."""

    model: str
    arrivals: list[Version] = []  # Oldest first.
    engines: dict[str, dict[str, Engine]] = {}  # By place, then `version_key`.
    serving: dict[str, str] = {}  # By place.
    rejected: set[str] = set()  # The digests that rollbacks left, whatever their settings.
    format: int = FORMAT

    def engine(self, place: str, key: str) -> Engine:
        return self.engines.setdefault(place, {}).setdefault(key, Engine())

    def find(self, place: str, key: str | None) -> Engine | None:
        return self.engines.get(place, {}).get(key or "")

    def version_at(self, place: str, keys: Mapping[str, str]) -> Version | None:
        """The version that a place has, if the model's places have `keys`.

        One profile's new range makes a version in which the other profiles are as they were.
        """
        alike = [each for each in self.arrivals if each.keys.get(place, "") == keys.get(place)]
        return max(
            reversed(alike),
            key=lambda each: (place in each.served, len(each.keys.items() & keys.items())),
            default=None,
        )

    def reject(self, place: str, key: str, kept: str | None) -> None:
        """A rollback leaves `key` for a version whose digest is `kept`."""
        if not (left := self.version_at(place, {place: key})):
            return
        if left.digest == kept:
            self.engine(place, key).is_rejected = True
        else:
            self.rejected.add(left.digest)
        self.arrivals[-1].is_allowed = False

    def is_rejected(self, place: str, digest: str, key: str) -> bool:
        engine = self.find(place, key)
        return digest in self.rejected or bool(engine and engine.is_rejected)

    def bars(self, place: str, digest: str, key: str) -> bool:
        """Whether publishing it would bring back what a rollback rejected."""
        if not self.is_rejected(place, digest, key) or self.serving.get(place) == key:
            return False
        latest = self.arrivals[-1]
        if latest.is_allowed and (latest.digest, latest.keys.get(place, key)) == (digest, key):
            return False
        if (engine := self.find(place, key)) and engine.is_rejected:
            return True
        # Weights that are in service may get other settings, and other slots.
        places = [place] if place in self.serving else self.serving
        in_service = (self.version_at(each, self.serving) for each in places)
        return not any(each and each.digest == digest for each in in_service)

    def sources(self) -> Iterator[Source]:
        """Those that a rollback could take."""
        for version in self.arrivals:
            engines = (self.engine(place, version.keys[place]) for place in version.served)
            yield from (engine.source for engine in engines if engine.source)


def place_of(slot: Slot) -> str:
    return f"{slot.target}/{slot.profile}"


def slot_at(model: str, place: str) -> Slot:
    target, _, profile = place.partition("/")
    return Slot(target, model, profile)


def encoded(versions: Versions) -> bytes:
    return msgspec.json.encode(versions, enc_hook=str)


class VersionRecords:
    def __init__(self, layout: Layout) -> None:
        self._folder = Sources(layout).folder
        self._scratch = layout.scratch

    def all(self) -> dict[str, Versions]:
        found = {}
        for path in self._folder.glob("*.json"):
            try:
                if versions := read_record(path, Versions):
                    found[versions.model] = versions
            except OSError as error:
                log.error("cannot read a model's versions", path=str(path), error=error.strerror)
        return found

    def of(self, model: str) -> Versions | None:
        return read_record(self._path(model), Versions)

    def has(self, model: str) -> bool:
        return self._path(model).exists()

    def save(self, model: str, content: bytes | None) -> None:
        if content:
            disk.make_folder(self._folder, 0o700)
            disk.replace_file(self._path(model), content, self._scratch, PRIVATE)
        else:
            self._path(model).unlink(missing_ok=True)

    def _path(self, model: str) -> Path:
        return self._folder / f"{hashlib.sha256(model.encode()).hexdigest()[:32]}.json"
