"""A report as styled lines of text: problems first, and within a given width."""

import textwrap
from collections import Counter
from collections.abc import Sequence

import click

from trtd.base.text import escape_controls, plural
from trtd.config.units import format_duration
from trtd.status.report import WARNING, Progress, Report, Row, TargetStatus

BAR_WIDTH = 20

_STYLES = {
    "failed": "bold red",
    "held": "bold yellow",
    "building": "cyan",
    "waiting": "yellow",
    "queued": "blue",
    "pinned": "magenta",
    "retiring": "dim",
    "ready": "green",
    "stale": "yellow",
    "none": "dim",
}
_MOST_PRESSING_FIRST = list(_STYLES)


def status_lines(report: Report, width: int, most: int | None) -> list[str]:
    lines = [_headline(report)]
    for target in report.targets:
        lines += _target_lines(target, width)
    for source in report.sources:
        revision = f"revision {source.revision[:12]}" if source.revision else "not fetched yet"
        lines += paragraph(f"Source {source.name}: {source.url}, {revision}", width, "", indent=0)
        if source.progress and report.daemon.running:
            lines.append(_progress(source.progress, width))
    for texts, style in ((report.problems, "red"), (report.notes, "yellow")):
        lines += [line for text in texts for line in paragraph(text, width, style, indent=0)]
    if report.engines:
        qualified = len(report.targets) > 1
        lines += ["", *table(report.engines, width, most, qualified), ""]
        lines.append(summary(report.engines))
    return lines


def _headline(report: Report) -> str:
    daemon = report.daemon
    if not daemon.running:
        return _styled("trtd is not running; this is what it last knew.", "bold yellow")
    counts = f"{plural(daemon.builds_started, 'build')}, {plural(daemon.cache_hits, 'cache hit')}"
    paused = _styled(", paused", "bold yellow") if daemon.paused else ""
    return f"{_styled('trtd is running', 'bold')}{paused} (pid {daemon.pid}): {counts}"


def _target_lines(target: TargetStatus, width: int) -> list[str]:
    library = " ".join(filter(None, (target.backend, target.library_version))) or "no library"
    gpu = f"{target.gpu}, driver {target.driver_version}" if target.gpu else "no GPU"
    lines = paragraph(f"Target {target.name}: {library}, {gpu}", width, "", indent=0)
    lines += paragraph(target.problem or "", width, "red")
    return lines + [line for note in target.notes for line in paragraph(note, width, "dim")]


def table(
    rows: Sequence[Row], width: int, most: int | None, qualified: bool | None = None
) -> list[str]:
    if not rows:
        return []
    if qualified is None:
        qualified = len({row.target for row in rows}) > 1
    ordered = sorted(rows, key=lambda row: _MOST_PRESSING_FIRST.index(_state(row)))
    shown = ordered
    if most is not None and len(rows) > most:
        shown = [row for row in ordered if row.state != "ready" or _has_warning(row)][:most]
    names = [
        escape_controls(str(r.slot) if qualified else r.slot.label).replace("\n", r"\n")
        for r in shown
    ]
    column = min(max(map(len, [*names, "SLOT"])), max(width - 20, 20), 80)
    lines = [_styled(f"{'SLOT':{column}}  {'STATE':8}  SERVING", "bold")] if shown else []
    for name, row in zip(names, shown, strict=True):
        lines += _row(row, name, column)
        lines += _details(row, width, with_notes=len(shown) == len(rows))
    if hidden := len(rows) - len(shown):
        more = f"{hidden} more" if shown else f"all {hidden}"
        lines.append(_styled(f"`trtd status --all` lists {more}.", "dim"))
    return lines


def _row(row: Row, name: str, column: int) -> list[str]:
    state = _styled(f"{_state(row):8}", _STYLES[_state(row)])
    cells = f"  {state}  {_styled(row.serving, _STYLES.get(row.serving, ''))}"
    return [name.ljust(column) + cells] if len(name) <= column else [name, " " * column + cells]


def _details(row: Row, width: int, with_notes: bool) -> list[str]:
    lines = [_progress(row.progress, width)] if row.progress else []
    unloadable = "this host cannot load it" if row.path and row.loadable is False else None
    lines += paragraph("; ".join(filter(None, (row.reason, unloadable))), width, "")
    if row.state == "pinned" and not row.kept_back:
        lines += paragraph("rolled back; `trtd unpin` lets it follow its model again", width, "dim")
    lines += paragraph(row.error or "", width, "red")
    if with_notes and (share := row.engine_weight_share) is not None:
        lines += paragraph(f"partitioned: {share:.1%} of its weights are in engines", width, "dim")
    for note in row.notes:
        if note.startswith(WARNING):
            lines += paragraph(note, width, "yellow")
        elif with_notes:
            lines += paragraph(note, width, "dim")
    return lines


def _progress(progress: Progress, width: int) -> str:
    done = round((progress.fraction or 0) * BAR_WIDTH)
    percent = "" if progress.fraction is None else f"{progress.fraction:.0%}"
    bar = _styled("━" * done, "cyan") + _styled("─" * (BAR_WIDTH - done), "dim")
    words = (
        f"{percent:>4} {format_duration(progress.elapsed):>6}  {escape_controls(progress.phase)}"
    )
    room = max(width - BAR_WIDTH - 3, 1)
    return f"  {bar} {words if len(words) <= room else words[: room - 1] + '…'}"


def summary(rows: Sequence[Row]) -> str:
    counts = Counter(map(_state, rows))
    parts = [_styled(f"{counts[s]} {s}", _STYLES[s]) for s in _MOST_PRESSING_FIRST if counts[s]]
    return f"{plural(len(rows), 'slot')}: {', '.join(parts)}"


def _styled(text: str, style: str) -> str:
    """`style` is any of "bold", "dim" and one colour."""
    words = style.split()
    colour = next((word for word in words if word not in ("bold", "dim")), None)
    return click.style(text, colour, bold="bold" in words or None, dim="dim" in words or None)


def _has_warning(row: Row) -> bool:
    return any(note.startswith(WARNING) for note in row.notes)


def _state(row: Row) -> str:
    return "retiring" if row.retiring else "held" if row.held else row.state


def paragraph(text: str, width: int, style: str, indent: int = 2) -> list[str]:
    margin = " " * indent
    wrapper = textwrap.TextWrapper(width, margin, margin, break_on_hyphens=False)
    return [
        _styled(piece, style)
        for line in escape_controls(text).splitlines()
        # An indented line is there to be pasted, so it must not be broken.
        for piece in ([margin + line] if line.startswith(" ") else wrapper.wrap(line))
    ]
