"""The report behind `status`. All but its `detail` fields is public, as `status --json`."""

import os
import socket
from typing import Any, Literal

import msgspec
from msgspec import Struct, structs

from trtd.base import disk
from trtd.base.accuracy import Accuracy
from trtd.base.disk import Stamp
from trtd.base.text import timestamp
from trtd.store.layout import Slot

SCHEMA = 1
WARNING = "warning: "  # Begins a note that should stand out.
# Left out of the JSON at these values, as the manual says.
_ONLY_WHEN_SET = {
    "held": False,
    "held_for": (),
    "kept_back": False,
    "interface_changes": (),
    "drift": None,
    "engine_weight_share": None,
    "queue_position": None,
    "estimate": None,
}

State = Literal["waiting", "queued", "building", "ready", "failed", "pinned"]
Serving = Literal["current", "stale", "none"]
HoldKind = Literal["interface", "range", "drift", "hook", "rejected", "part"]


class Progress(Struct, frozen=True):
    phase: str
    fraction: float | None
    elapsed: float


class Estimate(Struct, frozen=True):
    """In seconds."""

    total: float  # What the work took on the model's likest earlier build.
    left: float | None  # With its wait in the queue. None if that is unknown, or it is overdue.


class ExportState(Struct, frozen=True, omit_defaults=True):
    is_done: bool = False  # Every export that includes the slot has its published engine.
    problem: str | None = None
    is_refused: bool = False  # No retry will end the problem.
    files: dict[str, int | None] = {}  # By path: its size, unless users may edit it.
    seen_from: str = ""  # Tells whether a reader's paths lead where the daemon's do.


class RowDetail(Struct, frozen=True, omit_defaults=True):
    entry: str | None = None
    size: int | None = None  # Of the main file.
    differences: tuple[tuple[str, str, str], ...] = ()
    stuck: bool = False  # Waiting will not help until someone acts.
    idle: bool = False  # It waits for requests, and lacks nothing.
    unbuildable: bool = False  # It has no recipe, so its key is that of its old engine.
    # The model's files as last read, so that a reader can tell whether this row still holds.
    sources: dict[str, tuple[Stamp | None, str | None]] = {}
    held: str | None = None  # The digest of the model that waits to be accepted.
    export: ExportState = ExportState()
    origin: str | None = None  # The name of the source that its model comes from.
    is_unfit: bool = False  # Its engine is damaged, or has failed or been wrong on this host.
    picked_by: tuple[str, ...] = ()  # The inputs that its model's profiles fix differently.
    busy: bool = False  # Work is under way, though its state is pinned, held or failed.
    ranges: str = ""  # In short, as in "1..32x3x224x224".


class Row(Struct, frozen=True):
    target: str
    model: str
    profile: str | None
    state: State
    serving: Serving = "none"
    loadable: bool | None = False
    path: str | None = None
    key: str | None = None
    reason: str | None = None
    error: str | None = None
    notes: tuple[str, ...] = ()
    retiring: bool = False
    progress: Progress | None = None
    detail: RowDetail = RowDetail()
    held: bool = False
    # Those that are held, or else those that came with the published engine.
    interface_changes: tuple[str, ...] = ()
    engine_weight_share: float | None = None  # Of a partitioned model.
    held_for: tuple[HoldKind, ...] = ()
    drift: float | None = None  # Of the held engine, or else of the published one.
    kept_back: bool = False  # A pin keeps out a version that came after the rollback.

    precision: str | None = None
    accuracy: Accuracy | None = None  # Of what it serves. None if nothing was compared.
    queue_position: int | None = None  # 1 is the next to start.
    estimate: Estimate | None = None

    @property
    def cosine(self) -> float | None:
        return self.accuracy.cosine if self.accuracy else None

    @property
    def slot(self) -> Slot:
        return Slot(self.target, self.model, self.profile or "")

    @property
    def is_current(self) -> bool:
        return self.serving == "current" or (self.state == "pinned" and bool(self.loadable))

    @property
    def is_stale(self) -> bool:
        return self.serving == "stale" and not self.is_current

    @property
    def is_good(self) -> bool:
        if self.kept_back or self.error or self.detail.busy:
            return False
        return self.detail.idle or (self.state in ("ready", "pinned") and self.is_current)

    @property
    def is_at_rest(self) -> bool:
        """Nothing more will happen to it unless something changes."""
        has_ended = self.state in ("ready", "pinned", "failed") or self.retiring
        return not self.detail.busy and (has_ended or self.detail.stuck or self.detail.idle)

    def public(self) -> dict[str, Any]:
        plain = structs.asdict(self)
        del plain["detail"]
        for name, default in _ONLY_WHEN_SET.items():
            if plain[name] == default:
                del plain[name]
        return msgspec.to_builtins(plain)  # type: ignore[no-any-return]

    def without_work(self) -> "Row":
        """For a stored row whose job is over, or whose daemon is gone."""
        return structs.replace(self, progress=None, queue_position=None, estimate=None)


class DaemonStatus(Struct, frozen=True):
    running: bool = False
    pid: int | None = None
    paused: bool = False
    builds_started: int = 0
    cache_hits: int = 0
    last_audit: float | None = None


class TargetStatus(Struct, frozen=True):
    name: str
    backend: str | None = None
    library_version: str | None = None
    driver_version: str | None = None
    gpu: str | None = None
    problem: str | None = None
    notes: tuple[str, ...] = ()


class SourceStatus(Struct, frozen=True):
    name: str
    url: str
    revision: str | None = None  # Of this host's copy.
    progress: Progress | None = None


class ReportDetail(Struct, frozen=True):
    settings: str = ""  # A digest of the configuration that the rows were worked out from.
    # By target: the files that its library and plugins were read from.
    host_files: dict[str, dict[str, Stamp | None]] = {}
    has_exports: bool = True  # So that, without a report, nothing counts as exported.
    host_digests: dict[str, str] = {}  # Of those files: a plugin's whole, and a library's ends.
    unfit: tuple[tuple[str, str], ...] = ()  # The target and entry of each such row, pieces too.


class Report(Struct, frozen=True):
    schema: int = SCHEMA
    daemon: DaemonStatus = DaemonStatus()
    targets: tuple[TargetStatus, ...] = ()
    engines: tuple[Row, ...] = ()
    problems: tuple[str, ...] = ()  # Of no one slot or target.
    notes: tuple[str, ...] = ()
    detail: ReportDetail = ReportDetail()
    sources: tuple[SourceStatus, ...] = ()

    @property
    def wanted(self) -> list[Row]:
        return [row for row in self.engines if not row.retiring]

    @property
    def offered(self) -> list[Row]:
        """Without the slots that an unpublished version adds: clients go on using the others."""
        served = {(row.target, row.model) for row in self.wanted if row.path}
        current = {(row.target, row.model) for row in self.wanted if row.serving == "current"}

        def is_added(row: Row) -> bool:
            place = row.target, row.model
            return place in served and (row.held or row.kept_back or place not in current)

        return [row for row in self.wanted if row.path or not is_added(row)]

    @property
    def unfetched(self) -> list[str]:
        """The sources whose models have no slots yet."""
        return [source.name for source in self.sources if not source.revision]

    @property
    def is_good(self) -> bool:
        healthy = not self.problems and not any(target.problem for target in self.targets)
        healthy = healthy and not self.unfetched
        return healthy and bool(self.wanted) and all(row.is_good for row in self.wanted)

    def public(self) -> dict[str, Any]:
        plain: dict[str, Any] = msgspec.to_builtins(structs.replace(self, engines=()))
        if audited := self.daemon.last_audit:
            plain["daemon"]["last_audit"] = timestamp(audited)
        if not self.sources:
            del plain["sources"]
        del plain["detail"]
        plain["engines"] = [row.public() for row in self.engines]
        return plain


def viewpoint() -> str:
    """Equal for two processes whose paths lead to the same files, and not across containers."""
    return f"{socket.gethostname()} {disk.identity('/')}"


def lost_file(state: ExportState) -> str | None:
    """One of the files that the report calls exported, if it is no longer there."""
    if not state.files or state.seen_from != viewpoint():
        return None
    return next((path for path, size in state.files.items() if _is_lost(path, size)), None)


def _is_lost(path: str, size: int | None) -> bool:
    try:
        return size not in (os.stat(path).st_size, None)
    except OSError as error:  # A reader who may not look learns nothing.
        return isinstance(error, FileNotFoundError | NotADirectoryError)
