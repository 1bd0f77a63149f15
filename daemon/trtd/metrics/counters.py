"""Counts from the daemon's start, so that metrics turned on by a reload have missed nothing."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from trtd.store.events import Event
from trtd.store.layout import Slot

# Builds take from under a second to `workers.timeout`, which is two hours by default.
BUCKETS = (1.0, 5.0, 15.0, 60.0, 300.0, 900.0, 3600.0, 7200.0, float("inf"))


@dataclass
class TargetCounters:
    hits: int = 0
    failures: int = 0
    build_seconds: float = 0.0
    builds_within: Counter[float] = field(default_factory=Counter)  # Each of the BUCKETS.


class Counters:
    def __init__(self) -> None:
        self.by_target: defaultdict[str, TargetCounters] = defaultdict(TargetCounters)

    def count(self, slot: Slot, event: Event) -> None:
        target = self.by_target[slot.target]
        if event.kind == "reused":
            target.hits += 1
        elif event.kind == "failed":
            target.failures += 1
        elif event.kind == "built" and event.seconds is not None:
            target.build_seconds += event.seconds
            target.builds_within.update(bound for bound in BUCKETS if event.seconds <= bound)
