"""Notes each version of a model as it comes, and what becomes of it in each slot."""

import hashlib
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
from msgspec import structs

from trtd.base.audience import Audience
from trtd.builds.rebuilds import source_of
from trtd.builds.spec import Unbuildable
from trtd.config.schema import CurrentConfig
from trtd.controller.decide import Fail, Hold, KeptBack, NoOp, Observation, Publish
from trtd.controller.slot_table import SlotState, SlotTable
from trtd.models.copies import Copy
from trtd.models.results import Invalid, ReadResult, SourceModel, digest_of
from trtd.recipes.gates import lowest_precision
from trtd.recipes.recipe import Recipe
from trtd.recipes.versions import version_key
from trtd.store.entries import Entries, Entry, Verdict
from trtd.store.history import History
from trtd.store.layout import Slot
from trtd.store.manifest import Manifest
from trtd.store.versions import Engine, Version, Versions, place_of

MOST_VERSIONS = 10  # Of those that served, and again of those that did not.
SHORT = 12  # Digits of a digest.
# In a model's metadata, the likeliest first.
_LABEL_KEYS = ("model_version", "label", "release", "version", "revision", "tag", "commit")
_LONGEST_LABEL = 80
_UNBUILDABLE = "unbuildable "  # Begins the key of a slot that has no recipe.


class _Arrival(NamedTuple):
    digest: str
    keys: dict[str, str]
    at: float
    metadata: Mapping[str, str]
    revision: Callable[[], str | None] = lambda: None
    number: int = 0  # ONNX's own `model_version`, which some exporters always set to 1.


@dataclass
class Ledger:
    config: CurrentConfig
    table: SlotTable
    entries: Entries
    history: History
    by_model: dict[str, Versions]

    def __post_init__(self) -> None:
        self.on_change: Callable[[str], None] = lambda _: None
        self.incomplete: set[str] = set()  # Their past is in a history that cannot be opened yet.

    def engine(self, slot: Slot, key: str | None) -> Engine | None:
        versions = self.by_model.get(slot.model)
        return versions.find(place_of(slot), key) if versions else None

    def wanted(self, state: SlotState) -> Engine | None:
        return self.engine(state.slot, state.spec.version_key) if state.spec else None

    def wants_rejected(self, state: SlotState) -> bool:
        if not (spec := state.spec) or not (versions := self.by_model.get(state.slot.model)):
            return False
        key = spec.version_key
        return versions.is_rejected(place_of(state.slot), spec.model.digest, key)

    def owed_key(self, state: SlotState) -> str | None:
        """Of the version that the slot must be able to serve, though its engine may be gone."""
        if state.record.pin and state.record.pinned_key:
            return state.record.pinned_key
        versions = self.by_model.get(state.slot.model)
        return versions.serving.get(place_of(state.slot)) if versions else None

    def owed_version(self, state: SlotState) -> Version | None:
        states = self.table.of_model(state.slot.model).values()
        keys = {place_of(each.slot): key for each in states if (key := self.owed_key(each))}
        versions = self.by_model.get(state.slot.model)
        return versions.version_at(place_of(state.slot), keys) if versions else None

    def audience_of(self, name: str, recipe: Recipe) -> Audience | None:
        """Who could read the model when it last had this recipe's files."""
        digest, versions = digest_of(recipe.model, recipe.external), self.by_model.get(name)
        arrivals = reversed(versions.arrivals) if versions else ()
        return next((v.audience for v in arrivals if v.digest == digest and v.audience), None)

    def keep_only(self, models: Collection[str]) -> None:
        for name in self.by_model.keys() - models:
            del self.by_model[name]
            self.on_change(name)

    def note_served(self, name: str, reading: ReadResult | None) -> None:
        states = self.table.of_model(name).values()
        is_mended = name in self.incomplete and not self.history.why_unreadable
        if (name not in self.by_model or is_mended) and any(state.entry for state in states):
            self.by_model[name] = self._from_history(name, states)
        if not (versions := self.by_model.get(name)):
            return
        for place in versions.serving.keys() - {place_of(state.slot) for state in states}:
            del versions.serving[place]
        for state in states:
            if entry := state.entry:
                engine = _note_publish(versions, state.slot, entry, time.time())
                if not engine.source:
                    _note_source(engine, state.slot, reading, entry.manifest.recipe)
                if drift := state.published_drift:
                    engine.figures = structs.replace(engine.figures, drift=drift.value)
        self.on_change(name)

    def note_wanted(self, seen: Mapping[SlotState, Observation], reading: ReadResult) -> None:
        """For a model that has settled, once each slot's next step is known."""
        if not (digest := _digest(reading)):
            return
        if not (keys := {state: key for state in seen if (key := _wanted_key(state, digest))}):
            return
        name, model = reading.found.name, reading.outcome
        versions = self.by_model.setdefault(name, Versions(name))
        by_place = {place_of(state.slot): key for state, key in keys.items()}
        arrival = _Arrival(digest, by_place, time.time(), {}, lambda: self._revision(reading))
        if isinstance(model, SourceModel):
            at, info = _came_at(versions, model), model.info
            arrival = arrival._replace(at=at, metadata=info.metadata, number=info.model_version)
        version = _note_arrival(versions, arrival)
        version.audience = reading.audience or version.audience
        for state, key in keys.items():
            if version.keys[place := place_of(state.slot)] == key:
                if versions.serving.get(place) == key:
                    version.served.add(place)
                _note_outcome(versions.engine(place, key), state, seen[state], reading)
        self.on_change(name)

    def note_check(self, slot: Slot, entry: Entry, verdict: Verdict) -> None:
        if engine := self.engine(slot, version_key(entry.manifest.recipe)):
            engine.figures = structs.replace(engine.figures, accuracy=verdict.accuracy)

    def _revision(self, reading: ReadResult) -> str | None:
        source = reading.found.source
        record = Copy.of(self.config(), source).record() if source else None
        return record.revision if record else None

    def _from_history(self, name: str, states: Iterable[SlotState]) -> Versions:
        """For slots that an earlier release published, or whose record is lost."""
        self.incomplete.discard(name)
        if self.history.why_unreadable:
            self.incomplete.add(name)
        versions = Versions(name)
        events = [(s.slot, event) for s in states for event in self.history.events(s.slot)[::-1]]
        for slot, event in sorted(events, key=lambda each: each[1].at):
            if event.kind not in ("published", "reused", "rolled back") or not event.entry:
                continue
            entry, place = self.entries.open(event.entry), place_of(slot)
            recipe = entry.manifest.recipe if isinstance(entry, Entry) else None
            digest = digest_of(recipe.model, recipe.external) if recipe else None
            is_new, left = event.kind != "rolled back", versions.serving.pop(place, None)
            if left and not is_new:
                versions.reject(place, left, digest)
            if isinstance(entry, Entry):
                _note_publish(versions, slot, entry, event.at, is_new).is_rejected = False
                versions.rejected -= {digest}
        return versions


def graph_of(manifest: Manifest) -> str:
    """Equal for two engines of one version if they were built from the very same graph."""
    recipe, repairs = manifest.recipe, [(each.name, each.revision) for each in manifest.repairs]
    kept = ("*",) if manifest.rest_in_fp32 else manifest.kept_fp32, manifest.kept_in_fallback
    return _short((recipe.passes, recipe.converters, recipe.float64, kept, repairs))


def _short(facts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(facts, order="sorted")).hexdigest()[:SHORT]


def _digest(reading: ReadResult) -> str | None:
    """Files that are no model were not hashed, so they go by their stamps."""
    if isinstance(reading.outcome, Invalid):
        return _short([(stamp.size, stamp.mtime_ns) for stamp in reading.seen.values() if stamp])
    return reading.outcome.digest if isinstance(reading.outcome, SourceModel) else None


def _wanted_key(state: SlotState, digest: str) -> str | None:
    if isinstance(state.desired, Unbuildable):
        return f"{_UNBUILDABLE}{digest}"
    return state.spec.version_key if state.spec and not state.spec.awaits_proof else None


def _came_at(versions: Versions, model: SourceModel) -> float:
    """By its files' times if they are new, since the parts of one delivery are read one by one."""
    written_at = max(file.stamp.ctime_ns for file in model.files) / 1e9
    has_new_files = not versions.arrivals or versions.arrivals[-1].digest != model.digest
    return min(written_at, time.time()) if has_new_files else time.time()


def _note_arrival(versions: Versions, arrival: _Arrival) -> Version:
    """Slots learn their recipes one by one, and each joins the version that the others began."""
    latest = versions.arrivals[-1] if versions.arrivals else None
    if not latest or not _is_part_of(latest, arrival):
        known = (each.id for each in reversed(versions.arrivals) if _is_part_of(each, arrival))
        id = arrival.digest[:SHORT]
        if any(each.id == id for each in versions.arrivals):
            id = _short((arrival.digest, arrival.keys))
        revision = arrival.revision()
        label = _label(arrival.metadata) or revision or (str(arrival.number or "") or None)
        latest = Version(next(known, id), arrival.digest, arrival.at, label, revision)
        versions.arrivals.append(latest)
        _forget_oldest(versions)
    for place, key in arrival.keys.items():
        if latest.keys.get(place, _UNBUILDABLE).startswith(_UNBUILDABLE):
            latest.keys[place] = key
    return latest


def _is_part_of(version: Version, arrival: _Arrival) -> bool:
    pairs = ((key, version.keys.get(place, key)) for place, key in arrival.keys.items())
    return version.digest == arrival.digest and all(
        new == old or new.startswith(_UNBUILDABLE) or old.startswith(_UNBUILDABLE)
        for new, old in pairs
    )


def _label(metadata: Mapping[str, str]) -> str | None:
    values = {key.lower(): value.strip() for key, value in metadata.items()}
    return next((values[key][:_LONGEST_LABEL] for key in _LABEL_KEYS if values.get(key)), None)


def _forget_oldest(versions: Versions) -> None:
    kept = [
        *[each for each in versions.arrivals if each.served][-MOST_VERSIONS:],
        *[each for each in versions.arrivals if not each.served][-MOST_VERSIONS:],
        *(versions.version_at(place, versions.serving) for place in versions.serving),
    ]
    versions.arrivals = [each for each in versions.arrivals if each in kept]
    named = {pair for each in versions.arrivals for pair in each.keys.items()}
    versions.engines = {
        place: own
        for place, engines in versions.engines.items()
        if (own := {key: engine for key, engine in engines.items() if (place, key) in named})
    }


def _note_publish(
    versions: Versions, slot: Slot, entry: Entry, at: float, is_new: bool = False
) -> Engine:
    """`at` is when it came, if that has not been noted, or if it `is_new`."""
    manifest, place = entry.manifest, place_of(slot)
    recipe, key = manifest.recipe, version_key(manifest.recipe)
    version = next((each for each in versions.arrivals[::-1] if each.keys.get(place) == key), None)
    if is_new or not version:
        digest = digest_of(recipe.model, recipe.external)
        version = _note_arrival(versions, _Arrival(digest, {place: key}, at, manifest.metadata))
    engine = versions.engine(place, key)
    if versions.serving.get(place) != key or engine.entry != entry.id:
        versions.serving[place] = key
        version.served.add(place)
        version.undone.discard(place)
        engine.graph = graph_of(manifest)
        _note_entry(engine, slot, entry)
    return engine


def _note_entry(engine: Engine, slot: Slot, entry: Entry) -> None:
    manifest, engine.entry = entry.manifest, entry.id
    own = next((each for each in manifest.profiles if each.name == slot.profile), manifest)
    engine.figures = structs.replace(
        engine.figures,
        size=entry.size,
        memory=manifest.memory,
        latency=own.latency,
        precision=engine.figures.precision or manifest.recipe.settings.precision,
    )


def _note_outcome(engine: Engine, state: SlotState, seen: Observation, reading: ReadResult) -> None:
    candidate, action = seen.candidate, state.action
    if candidate and not engine.graph:
        _note_entry(engine, state.slot, candidate)
    if seen.verdict:
        engine.figures = structs.replace(engine.figures, accuracy=seen.verdict.accuracy)
    if spec := state.spec:
        rest_in_fp32 = bool(candidate and candidate.manifest.rest_in_fp32)
        precision = lowest_precision(spec.recipe, spec.model.info, rest_in_fp32)
        engine.figures = structs.replace(engine.figures, precision=precision)
    if state.drift:
        engine.figures = structs.replace(engine.figures, drift=state.drift.value)
    if isinstance(action, Fail):
        engine.stopped = "failed", action.message
    elif isinstance(action, Hold | KeptBack):
        engine.stopped = "held" if isinstance(action, Hold) else "waiting", action.reason
    elif isinstance(action, Publish | NoOp):
        engine.stopped = None
        # Only settings that it has passed with replace those that are kept.
        if candidate and not state.record.pin:
            _note_source(engine, state.slot, reading, candidate.manifest.recipe)


def _note_source(engine: Engine, slot: Slot, reading: ReadResult | None, recipe: Recipe) -> None:
    if not reading or not reading.layers or not reading.is_version(recipe.model, recipe.external):
        return
    model = reading.outcome
    assert isinstance(model, SourceModel)
    if build := reading.layers.builds.get(slot.target):
        engine.source = source_of(reading.found.file, model, build, recipe) or engine.source
