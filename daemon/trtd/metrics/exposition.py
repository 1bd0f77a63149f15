"""The report and the counters, as Prometheus metrics."""

import functools
import importlib.metadata
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from trtd.base.text import escape_controls
from trtd.metrics.counters import BUCKETS, Counters
from trtd.status.report import Report, Row, State

LONGEST_MESSAGE = 300

Series = Mapping[tuple[str | None, ...], float]


@dataclass
class Exposition(Collector):
    report: Report
    counters: Counters
    store_bytes: int
    store_max_bytes: int

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from self._daemon()
        yield from self._targets()
        yield from self._slots()
        yield from self._builds()

    def _daemon(self) -> Iterator[Metric]:
        daemon = self.report.daemon
        yield _gauge("info", "The version of trtd.", ["version"], {(_version(),): 1})
        yield _single("paused", "1 while builds are paused.", daemon.paused)
        yield _single("problems", "Problems of no one slot or target.", len(self.report.problems))
        yield _single("store_bytes", "The size of all stored entries.", self.store_bytes)
        yield _single("store_max_bytes", "The setting store.max_size.", self.store_max_bytes)
        if at := daemon.last_audit:
            yield _single("last_audit_timestamp_seconds", "When the last audit ended.", at)

    def _targets(self) -> Iterator[Metric]:
        targets = self.report.targets
        yield _gauge(
            "target_info",
            "What each target builds with.",
            ["target", "backend", "library_version", "driver_version", "gpu"],
            {(t.name, t.backend, t.library_version, t.driver_version, t.gpu): 1 for t in targets},
        )
        yield _gauge(
            "target_problem",
            "1 while a problem keeps the target from building.",
            ["target"],
            {(target.name,): bool(target.problem) for target in targets},
        )
        problems = [(target.name, target.problem) for target in targets if target.problem]
        problems += [("", problem) for problem in self.report.problems]
        yield _gauge(
            "problem_info",
            "What each problem is.",
            ["target", "message"],
            {(target, message[:LONGEST_MESSAGE]): 1 for target, message in problems},
        )

    def _slots(self) -> Iterator[Metric]:
        rows = self.report.wanted
        yield _gauge(
            "slots",
            "Slots, by what trtd is doing about them.",
            ["target", "state"],
            {
                (target.name, state): sum((r.target, r.state) == (target.name, state) for r in rows)
                for target in self.report.targets
                for state in get_args(State)
            },
        )
        yield self._count("stale_slots", "Slots that serve a stale engine.", lambda r: r.is_stale)
        yield self._count("unusable_slots", "Slots with no engine that loads.", _is_unusable)
        yield self._count("queue_length", "Slots in the queue.", lambda r: r.state == "queued")
        yield _gauge(
            "slot_failed",
            "1 for each slot that has failed.",
            ["target", "model", "profile"],
            {(row.target, row.model, row.profile): 1 for row in rows if row.state == "failed"},
        )

    def _builds(self) -> Iterator[Metric]:
        labels = ["target"]
        hits = CounterMetricFamily("trtd_cache_hits", "Publishes without a build.", labels=labels)
        failures = CounterMetricFamily("trtd_failures", "Times a slot failed.", labels=labels)
        seconds = HistogramMetricFamily(
            "trtd_build_duration_seconds", "How long successful builds took.", labels=labels
        )
        for target in self.report.targets:
            counters = self.counters.by_target[target.name]
            hits.add_metric([target.name], counters.hits)
            failures.add_metric([target.name], counters.failures)
            buckets = [
                (str(le).replace("inf", "+Inf"), counters.builds_within[le]) for le in BUCKETS
            ]
            seconds.add_metric([target.name], buckets, counters.build_seconds)
        started = self.report.daemon.builds_started
        yield CounterMetricFamily("trtd_builds_started", "Builds started.", started)
        yield from (hits, failures, seconds)

    def _count(self, name: str, meaning: str, counts: Callable[[Row], bool]) -> Metric:
        chosen = [row.target for row in self.report.wanted if counts(row)]
        series: Series = {(t.name,): chosen.count(t.name) for t in self.report.targets}
        return _gauge(name, meaning, ["target"], series)


def _is_unusable(row: Row) -> bool:
    return row.loadable is False


def _single(name: str, meaning: str, value: float) -> Metric:
    return _gauge(name, meaning, [], {(): value})


def _gauge(name: str, meaning: str, labels: list[str], series: Series) -> Metric:
    family = GaugeMetricFamily(f"trtd_{name}", meaning, labels=labels)
    # Escaping can make two names equal, and Prometheus takes a repeated series for an error.
    escaped = {
        tuple(escape_controls(text or "") for text in key): value for key, value in series.items()
    }
    for key, value in escaped.items():
        family.add_metric(key, value)
    return family


@functools.cache
def _version() -> str:
    return importlib.metadata.version("trtd")
