"""A report as lines of text: problems first, and within a given width."""

import textwrap
from collections import Counter
from collections.abc import Sequence

from rich.text import Text

from trtd.config.units import format_duration
from trtd.status.report import Progress, Report, Row, TargetStatus
from trtd.text import harmless, plural

BAR_WIDTH = 20

_STYLES = {
    "failed": "bold red",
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


def status_lines(report: Report, width: int, most: int | None) -> list[Text]:
    lines = [_headline(report)]
    for target in report.targets:
        lines += _target_lines(target, width)
    for texts, style in ((report.problems, "red"), (report.notes, "yellow")):
        lines += [line for text in texts for line in paragraph(text, width, style, indent=0)]
    if report.engines:
        qualified = len(report.targets) > 1
        lines += [Text(), *table(report.engines, width, most, qualified), Text()]
        lines.append(summary(report.engines))
    return lines


def _headline(report: Report) -> Text:
    daemon = report.daemon
    if not daemon.running:
        return Text("trtd is not running; this is what it last knew.", "bold yellow")
    counts = f"{plural(daemon.builds_started, 'build')}, {plural(daemon.cache_hits, 'cache hit')}"
    paused = Text(", paused", "bold yellow") if daemon.paused else Text()
    return Text.assemble(("trtd is running", "bold"), paused, f" (pid {daemon.pid}): {counts}")


def _target_lines(target: TargetStatus, width: int) -> list[Text]:
    library = " ".join(filter(None, (target.backend, target.library_version))) or "no library"
    gpu = f"{target.gpu}, driver {target.driver_version}" if target.gpu else "no GPU"
    lines = paragraph(f"Target {target.name}: {library}, {gpu}", width, "", indent=0)
    lines += paragraph(target.problem or "", width, "red")
    return lines + [line for note in target.notes for line in paragraph(note, width, "dim")]


def table(
    rows: Sequence[Row], width: int, most: int | None, qualified: bool | None = None
) -> list[Text]:
    if not rows:
        return []
    if qualified is None:
        qualified = len({row.target for row in rows}) > 1
    ordered = sorted(rows, key=lambda row: _MOST_PRESSING_FIRST.index(_state(row)))
    shown = ordered
    if most is not None and len(rows) > most:
        shown = [row for row in ordered if row.state != "ready"][:most]
    names = [
        harmless(str(r.slot) if qualified else r.slot.label).replace("\n", r"\n") for r in shown
    ]
    column = min(max(map(len, [*names, "SLOT"])), max(width - 20, 20), 80)
    lines = [Text(f"{'SLOT':{column}}  {'STATE':8}  SERVING", "bold")] if shown else []
    for name, row in zip(names, shown, strict=True):
        if len(name) > column:
            lines.append(Text(name))
        state, name = _state(row), name if len(name) <= column else ""
        lines.append(
            Text.assemble(
                f"{name:{column}}  ",
                (f"{state:8}  ", _STYLES[state]),
                (row.serving, _STYLES.get(row.serving, "")),
            )
        )
        lines += _details(row, width, with_notes=len(shown) == len(rows))
    if hidden := len(rows) - len(shown):
        more = f"{hidden} more" if shown else f"all {hidden}"
        lines.append(Text(f"`trtd status --all` lists {more}.", "dim"))
    return lines


def _details(row: Row, width: int, with_notes: bool) -> list[Text]:
    lines = [_progress(row.progress, width)] if row.progress else []
    unloadable = "this host cannot load it" if row.path and row.loadable is False else None
    lines += paragraph("; ".join(filter(None, (row.reason, unloadable))), width, "")
    lines += paragraph(row.error or "", width, "red")
    for note in row.notes if with_notes else ():
        lines += paragraph(note, width, "dim")
    return lines


def _progress(progress: Progress, width: int) -> Text:
    done = round((progress.fraction or 0) * BAR_WIDTH)
    percent = "" if progress.fraction is None else f"{progress.fraction:.0%}"
    line = Text.assemble(
        "  ",
        ("━" * done, "cyan"),
        ("─" * (BAR_WIDTH - done), "dim"),
        f" {percent:>4} {format_duration(progress.elapsed):>6}  {harmless(progress.phase)}",
    )
    line.truncate(width, overflow="ellipsis")
    return line


def summary(rows: Sequence[Row]) -> Text:
    counts = Counter(map(_state, rows))
    parts = [Text(f"{counts[s]} {s}", _STYLES[s]) for s in _MOST_PRESSING_FIRST if counts[s]]
    return Text.assemble(f"{plural(len(rows), 'slot')}: ", Text(", ").join(parts))


def _state(row: Row) -> str:
    return "retiring" if row.retiring else row.state


def paragraph(text: str, width: int, style: str, indent: int = 2) -> list[Text]:
    margin = " " * indent
    wrapper = textwrap.TextWrapper(width, margin, margin, break_on_hyphens=False)
    return [
        Text(piece, style)
        for line in harmless(text).splitlines()
        # An indented line is there to be pasted, so it must not be broken.
        for piece in ([margin + line] if line.startswith(" ") else wrapper.wrap(line))
    ]
