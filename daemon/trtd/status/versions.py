"""A model's versions, as `history` lists them. Public, as `history --json`."""

from typing import Literal, get_args

from msgspec import Struct, structs

from trtd.base.accuracy import Accuracy
from trtd.base.text import timestamp
from trtd.store.manifest import Latency, Memory
from trtd.store.versions import Version, Versions, slot_at

VersionState = Literal["serving", "rejected", "failed", "held", "waiting", "replaced", "skipped"]
# A version has the first of these that any of its slots has.
_STATES = get_args(VersionState)


class SlotSummary(Struct, frozen=True):
    target: str
    profile: str | None
    state: VersionState
    reason: str | None
    size: int | None
    memory: Memory
    latency: Latency | None
    precision: str | None
    accuracy: Accuracy | None
    drift: float | None


class VersionSummary(Struct, frozen=True):
    """Its figures are those of its first slot that has an engine."""

    version: str
    label: str | None
    revision: str | None
    came_at: str
    state: VersionState
    reason: str | None
    size: int | None
    memory: Memory
    latency: Latency | None
    precision: str | None
    accuracy: Accuracy | None
    drift: float | None
    slots: list[SlotSummary]


def summarise(versions: Versions, target: str | None = None) -> list[VersionSummary]:
    """Newest first. A version that came more than once is listed once."""
    summaries: dict[str, VersionSummary] = {}
    for version in reversed(versions.arrivals):
        slots = [_slot(versions, version, place) for place in version.keys]
        slots = [slot for slot in slots if target in (None, slot.target)]
        if slots and version.id not in summaries:
            summaries[version.id] = _summary(version, slots)
    return list(summaries.values())


def _summary(version: Version, slots: list[SlotSummary]) -> VersionSummary:
    slots.sort(key=lambda s: (s.target != "default", s.target, s.profile != "default", s.profile))
    by_state = sorted(slots, key=lambda slot: _STATES.index(slot.state))
    first = next((slot for slot in slots if slot.size), slots[0])
    return VersionSummary(
        version.id,
        version.label,
        version.revision,
        timestamp(version.came_at),
        by_state[0].state,
        next((slot.reason for slot in by_state if slot.reason), None),
        first.size,
        first.memory,
        first.latency,
        first.precision,
        first.accuracy,
        first.drift,
        slots,
    )


def _slot(versions: Versions, version: Version, place: str) -> SlotSummary:
    engine, slot = versions.engine(place, version.keys[place]), slot_at(versions.model, place)
    serving = versions.version_at(place, versions.serving)
    is_latest, has_served = version is versions.arrivals[-1], place in version.served
    stopped, reason = engine.stopped or (None, None)
    state: VersionState
    if serving and serving.id == version.id:
        state = "serving"
    elif versions.is_rejected(place, version.digest, version.keys[place]):
        state = "rejected"
    elif has_served:
        state, reason = "replaced", None
    elif stopped in ("held", "failed") or is_latest:
        state = stopped or "waiting"
    else:
        state, reason = "skipped", None
    figures = structs.asdict(engine.figures)
    return SlotSummary(slot.target, slot.profile or None, state, reason, **figures)
