"""Records each event once: in the log, the history and the counters."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from trtd.backends.readings import Target
from trtd.base.logs import log, report_bug
from trtd.builds.spec import BuildSpec
from trtd.controller.decide import Failure, Hold
from trtd.controller.slot_table import SlotState
from trtd.recipes.versions import version_key
from trtd.status.report import WARNING
from trtd.store.entries import Entry
from trtd.store.events import Event, Kind
from trtd.store.history import History
from trtd.store.layout import Slot

Listener = Callable[[Slot, Event], None]


@dataclass
class EventRecorder:
    history: History
    builds_started: int = 0
    cache_hits: int = 0
    listeners: list[Listener] = field(default_factory=list)
    _targets: dict[str, Target] = field(default_factory=dict)
    _unpublished: set[str] = field(default_factory=set)  # Entries built, and not yet in a slot.

    def __post_init__(self) -> None:
        self._failures = self.history.standing_failures()

    def probed(self, targets: dict[str, Target]) -> None:
        before, self._targets = self._targets, targets
        for target in targets.values():
            if target != before.get(target.name):
                _log_target(target)

    def started(self, states: list[SlotState]) -> None:
        self.builds_started += 1
        for state in states:
            log.info("building", slot=str(state.slot), reason=state.cause)

    def built(self, states: list[SlotState], entry: Entry) -> None:
        self._unpublished.add(entry.id)
        for state in states[:1]:
            self._record(state, "built", state.cause, entry, _seconds(state, entry))

    def will_retry(self, states: list[SlotState], failure: Failure) -> None:
        for state in states:
            log.warning("will retry", slot=str(state.slot), error=failure.message)

    def abandoned(self, spec: BuildSpec) -> None:
        log.info("stopped a build that is no longer wanted", model=spec.label)

    def failed(self, state: SlotState, message: str) -> None:
        log.error("failed", slot=str(state.slot), error=message)
        # A failure that is still there after a restart is no new event.
        key = state.spec.key if state.spec else None
        if state.forced or self._failures.get(state.slot) != (key, message):
            self._record(state, "failed", message)
            self._failures[state.slot] = (key, message)

    def held(self, state: SlotState, hold: Hold) -> None:
        held, cure = hold.held, f"trtd accept {state.slot.model}"
        facts = {"reason": held.reason, "changes": list(held.changes), "to_publish": cure}
        log.warning("held", slot=str(state.slot), **facts)

    def warn_once(self, state: SlotState, warning: str) -> None:
        """For a note that is about to be in the slot's row."""
        if not state.row or warning not in state.row.notes:
            log.warning(warning.removeprefix(WARNING), slot=str(state.slot))

    def published(self, state: SlotState, entry: Entry, left: Entry | None, is_owed: bool) -> None:
        """It `is_owed` if it is of the pinned or served version, and not of the model's files."""
        is_rebuild = left and version_key(left.manifest.recipe) == version_key(
            entry.manifest.recipe
        )
        is_rollback = state.record.pin and not is_rebuild
        kind: Kind = "published" if entry.id in self._unpublished else "reused"
        kind = "rolled back" if is_rollback else kind
        self._unpublished.discard(entry.id)
        self.cache_hits += kind == "reused"
        lane = state.lanes[-1] if is_owed else state
        seconds = _seconds(lane, entry) if kind == "published" else None
        if lane.stopwatch and kind == "published" and not state.slot.is_piece:
            lane.stopwatch.save()
        lane.stopwatch = None
        cost = {"cached": True} if seconds is None else {"seconds": seconds}
        log.info("published", slot=str(state.slot), key=entry.manifest.key[:12], **cost)
        if changes := state.interface_changes:
            log.warning("interface changed", slot=str(state.slot), changes=list(changes))
        self._record(state, kind, None if is_rollback else lane.cause, entry, seconds)

    def retired(self, state: SlotState, reason: str) -> None:
        log.info("retired", slot=str(state.slot), reason=reason)
        self._record(state, "retired", reason)

    def _record(
        self,
        state: SlotState,
        kind: Kind,
        reason: str | None,
        entry: Entry | None = None,
        seconds: float | None = None,
    ) -> None:
        wanted = state.spec.key if state.spec else None
        key = entry.manifest.key if entry else wanted
        event = Event(time.time(), kind, key, entry.id if entry else None, reason, seconds)
        self.history.record(state.slot, event)
        self._failures.pop(state.slot, None)
        for listener in self.listeners:
            try:
                listener(state.slot, event)
            except Exception as error:
                report_bug(error, str(state.slot))


def _seconds(state: SlotState, entry: Entry) -> float:
    """Of all the work on it so far, of which the builder's may be the least part."""
    return max(state.stopwatch.seconds if state.stopwatch else 0, entry.manifest.build_seconds)


def _log_target(target: Target) -> None:
    if target.problem:
        log.warning("target has a problem", target=target.name, problem=target.problem)
    elif target.library:
        log.info(
            "target",
            target=target.name,
            backend=target.library.backend,
            library=target.library.version,
            driver=target.driver,
            gpu=target.gpu_name,
        )
        for note in target.notes:
            log.info(note, target=target.name)
