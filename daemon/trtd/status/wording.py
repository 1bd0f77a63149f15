"""How a report is put into words, so that the commands and the status page say the same."""

from trtd.base.accuracy import Accuracy
from trtd.base.text import plural
from trtd.status.report import WARNING, Row, SourceStatus, TargetStatus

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


def standing(row: Row) -> str:
    """The one of `MOST_PRESSING_FIRST` that the row is sorted and counted under."""
    if row.retiring:
        return "retiring"
    if row.held:
        return "held"
    if row.state in ("ready", "pinned") and (warnings(row) or row.error):
        return "warning"
    return row.state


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


def target_line(target: TargetStatus) -> str:
    library = " ".join(filter(None, (target.backend, target.library_version))) or "no library"
    gpu = f"{target.gpu}, driver {target.driver_version}" if target.gpu else "no GPU"
    return f"Target {target.name}: {library}, {gpu}"


def source_line(source: SourceStatus) -> str:
    revision = f"revision {source.revision[:12]}" if source.revision else "not fetched yet"
    return f"Source {source.name}: {source.url}, {revision}"
