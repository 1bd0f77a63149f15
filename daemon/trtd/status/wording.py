"""How a report is put into words, so that the commands and the status page say the same."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from trtd.base.accuracy import Accuracy
from trtd.base.text import plural
from trtd.config.units import format_duration
from trtd.status.report import WARNING, Row, SourceStatus, TargetStatus

if TYPE_CHECKING:  # Importing it would slow `status` down.
    from trtd.store.manifest import Binding

MOST_PRESSING_FIRST = (
    "failed",
    "held",
    "warning",
    "building",
    "waiting",
    "queued",
    "pinned",
    "retiring",
    "ready",
)
_MOST_SHAPES = 3


def standing(row: Row) -> str:
    """The one of `MOST_PRESSING_FIRST` that the row is sorted and counted under."""
    if row.retiring:
        return "retiring"
    if row.held:
        return "held"
    if row.state in ("ready", "pinned") and (warnings(row) or row.error):
        return "warning"
    return row.state


def urgency(row: Row) -> tuple[int, int]:
    """The key that rows are sorted by."""
    return MOST_PRESSING_FIRST.index(standing(row)), row.queue_position or 0


def warnings(row: Row) -> list[str]:
    return [note for note in row.notes if note.startswith(WARNING)]


def plain_notes(row: Row) -> list[str]:
    return [note for note in row.notes if not note.startswith(WARNING)]


def reason(row: Row) -> str:
    unloadable = "this host cannot load it" if row.path and row.loadable is False else None
    return "; ".join(filter(None, (row.reason, unloadable)))


def pin_advice(row: Row) -> str | None:
    if row.state != "pinned" or row.kept_back:  # One that keeps a version back has a reason.
        return None
    return "rolled back; `trtd unpin` lets it follow its model again"


def short_accuracy(found: Accuracy) -> str:
    inputs = plural(found.count, "sample" if found.inputs == "samples" else "generated input")
    return f"agreement {found.agreement:.4f} on {inputs}"


def short_ranges(inputs: Iterable["Binding"]) -> str:
    """As in "1..8x1..512". Inputs of one shape are told once, and of many shapes the first few."""

    def sizes(binding: "Binding") -> str:
        given = binding.range
        pairs = zip(given.min, given.max, strict=True) if given else ((n, n) for n in binding.shape)
        return "x".join("?" if a < 0 else str(a) if a == b else f"{a}..{b}" for a, b in pairs)

    shapes = [text for text in dict.fromkeys(map(sizes, inputs)) if text]
    rest = [f"+{len(shapes) - _MOST_SHAPES}"] if len(shapes) > _MOST_SHAPES else []
    return ", ".join([*shapes[:_MOST_SHAPES], *rest])


def outlook(row: Row) -> str:
    """When the work on it will be done, as in "2nd in the queue, done in about 3m"."""
    place = f"{_ordinal(row.queue_position)} in the queue" if row.queue_position else None
    if not row.estimate:
        return place or ""
    if row.estimate.left is None:
        when = f"took {format_duration(row.estimate.total)} last time"
    else:
        when = f"done in {roughly(row.estimate.left)}"
    return ", ".join(filter(None, (place, when)))


def roughly(seconds: float) -> str:
    step = 60 if seconds > 120 else 5 if seconds > 20 else 1
    return f"about {format_duration(max(round(seconds / step), 1) * step)}"


def _ordinal(number: int) -> str:
    last = 0 if number % 100 in (11, 12, 13) else number % 10
    return f"{number}{ {1: 'st', 2: 'nd', 3: 'rd'}.get(last, 'th') }"


def target_line(target: TargetStatus) -> str:
    library = " ".join(filter(None, (target.backend, target.library_version))) or "no library"
    gpu = f"{target.gpu}, driver {target.driver_version}" if target.gpu else "no GPU"
    return f"Target {target.name}: {library}, {gpu}"


def source_line(source: SourceStatus) -> str:
    revision = f"revision {source.revision[:12]}" if source.revision else "not fetched yet"
    return f"Source {source.name}: {source.url}, {revision}"
