"""A report as styled lines of text: what needs attention first, and within a given width."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import click

from trtd.base.text import escape_controls, plural
from trtd.config.units import format_duration
from trtd.status import wording
from trtd.status.report import Progress, Report, Row
from trtd.status.wording import MOST_PRESSING_FIRST, standing

BAR_WIDTH = 20
MOST_NAMED = 3  # Of the slots of one standing, in the last lines.

_STYLES = {
    "failed": "bold red",
    "held": "bold yellow",
    "warning": "yellow",
    "building": "cyan",
    "waiting": "yellow",
    "queued": "blue",
    "pinned": "magenta",
    "retiring": "dim",
    "ready": "green",
    "stale": "yellow",
    "none": "dim",
}
_NEED_ATTENTION = ("failed", "held", "warning")
_HEADINGS = ("SLOT", "STATE", "SERVING", "PRECISION", "ACCURACY", "RANGES")
_ESSENTIAL = 3  # The columns that a narrow terminal keeps.


class View(NamedTuple):
    width: int
    most: int | None = None  # With more rows than this, the healthy ones are only counted.
    is_verbose: bool = False


class _Column(NamedTuple):
    place: int  # Among a row's cells.
    heading: str
    width: int


def status_lines(report: Report, view: View, height: int) -> list[str]:
    """If its start would scroll out of `height` lines, its end repeats what needs attention."""
    lines, width = [_headline(report)], view.width
    for target in report.targets:
        lines += paragraph(wording.target_line(target), width, "", indent=0)
        lines += paragraph(target.problem or "", width, "red")
        lines += [line for note in target.notes for line in paragraph(note, width, "dim")]
    for source in report.sources:
        lines += paragraph(wording.source_line(source), width, "", indent=0)
        if source.progress and report.daemon.running:
            lines.append(_progress(source.progress, width))
    for texts, style in ((report.problems, "red"), (report.notes, "yellow")):
        lines += [line for text in texts for line in paragraph(text, width, style, indent=0)]
    if rows := report.engines:
        qualified = len(report.targets) > 1
        lines += ["", *table(rows, view, qualified), ""]
        is_abridged = view.most is not None and sum(map(_is_listed, rows)) > view.most
        if is_abridged or len(lines) + 3 > height:
            lines += _recap(report, qualified, width)
        lines += summary(rows)
    return lines


def _headline(report: Report) -> str:
    daemon = report.daemon
    if not daemon.running:
        return _styled("trtd is not running; this is what it last knew.", "bold yellow")
    counts = f"{plural(daemon.builds_started, 'build')}, {plural(daemon.cache_hits, 'cache hit')}"
    paused = _styled(", paused", "bold yellow") if daemon.paused else ""
    return f"{_styled('trtd is running', 'bold')}{paused} (pid {daemon.pid}): {counts}"


def _recap(report: Report, qualified: bool, width: int) -> Iterator[str]:
    for problem in filter(None, (*(each.problem for each in report.targets), *report.problems)):
        yield _styled(_cut(_one_line(f"problem: {problem}"), width), "red")
    for word in _NEED_ATTENTION:
        if names := [_name(row, qualified) for row in report.engines if standing(row) == word]:
            rest = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
            text = f"{word}: {', '.join(names[:MOST_NAMED])}{rest}"
            yield from paragraph(text, width, _STYLES[word], indent=0)


def table(rows: Sequence[Row], view: View, qualified: bool | None = None) -> list[str]:
    if qualified is None:
        qualified = len({row.target for row in rows}) > 1
    shown = sorted(rows, key=wording.urgency)
    if view.most is not None and len(rows) > view.most:
        shown = list(filter(_is_listed, shown))[: view.most]
    lines = []
    if shown:
        cells = [_cells(row, qualified) for row in shown]
        columns = _columns(cells, view.width)
        headings = (column.heading.ljust(column.width) for column in columns)
        lines.append(_styled("  ".join(headings).rstrip(), "bold"))
        for row, own in zip(shown, cells, strict=True):
            lines += (*_row(own, columns), *_details(row, view))
    if hidden := len(rows) - len(shown):
        more = f"{hidden} more" if shown else f"all {hidden}"
        lines.append(_styled(f"`trtd status --all` lists {more}.", "dim"))
    return lines


def _is_listed(row: Row) -> bool:
    return standing(row) != "ready" or row.loadable is False


def _name(row: Row, qualified: bool) -> str:
    return escape_controls(str(row.slot) if qualified else row.slot.label).replace("\n", r"\n")


def _state(row: Row) -> str:
    return row.state if (word := standing(row)) == "warning" else word


def _cells(row: Row, qualified: bool) -> tuple[str, ...]:
    accuracy = "not compared" if row.path else ""
    if found := row.accuracy:
        accuracy = f"{found.agreement:.4f} {found.inputs}"
    name, precision = _name(row, qualified), row.precision or ""
    return name, _state(row), row.serving, precision, accuracy, row.detail.ranges


def _columns(cells: list[tuple[str, ...]], width: int) -> list[_Column]:
    """Those that have something to show, and that fit."""
    needs = [max(map(len, each)) for each in zip(*cells, strict=True)]
    needs[0] = min(needs[0], max(width - 20, 20), 80)
    wanted = [(place, _HEADINGS[place], need) for place, need in enumerate(needs) if need]
    is_tight = sum(max(need, len(heading)) + 2 for _, heading, need in wanted) - 2 > width
    columns: list[_Column] = []
    for place, heading, need in wanted:
        room = width - sum(column.width + 2 for column in columns)
        heading = "PREC" if heading == "PRECISION" and is_tight else heading
        need = max(min(need, room) if heading == "RANGES" else need, len(heading))
        if need > room and place >= _ESSENTIAL:
            break
        columns.append(_Column(place, heading, need))
    return columns


def _row(cells: tuple[str, ...], columns: list[_Column]) -> list[str]:
    name, column = cells[0], columns[0].width
    texts = [_cut_range(cells[place], width).ljust(width) for place, _, width in columns[1:]]
    while texts[-1].isspace():
        texts.pop()
    texts[-1] = texts[-1].rstrip()
    texts[:2] = (_styled(text, _STYLES.get(text.rstrip(), "")) for text in texts[:2])
    line = "  ".join(["", *texts])
    return [name.ljust(column) + line] if len(name) <= column else [name, " " * column + line]


def _details(row: Row, view: View) -> Iterator[str]:
    if row.progress:
        yield _progress(row.progress, view.width)
    texts = [(row.error or "", "red"), (wording.outlook(row), "cyan")]
    texts += [(wording.reason(row), ""), (wording.pin_advice(row) or "", "dim")]
    texts += [(warning, "yellow") for warning in wording.warnings(row)]
    if view.is_verbose:
        if row.accuracy:
            texts.append((f"accuracy: {row.accuracy}", "dim"))
        if (share := row.engine_weight_share) is not None:
            texts.append((f"partitioned: {share:.1%} of its weights are in engines", "dim"))
        texts += [(note, "dim") for note in wording.plain_notes(row)]
    for text, style in texts:
        yield from paragraph(text, view.width, style) if text else ()


def _progress(progress: Progress, width: int) -> str:
    done = round((progress.fraction or 0) * BAR_WIDTH)
    percent = "" if progress.fraction is None else f"{progress.fraction:.0%}"
    bar = _styled("━" * done, "cyan") + _styled("─" * (BAR_WIDTH - done), "dim")
    words = (
        f"{percent:>4} {format_duration(progress.elapsed):>6}  {escape_controls(progress.phase)}"
    )
    return f"  {bar} {_cut(words, max(width - BAR_WIDTH - 3, 1))}"


def summary(rows: Sequence[Row]) -> list[str]:
    counts, warned = Counter(map(_state, rows)), sum(standing(row) == "warning" for row in rows)
    parts = [_styled(f"{counts[s]} {s}", _STYLES[s]) for s in MOST_PRESSING_FIRST if counts[s]]
    warnings = f"; {_styled(f'{warned} with a warning', _STYLES['warning'])}" if warned else ""
    lines = [f"{plural(len(rows), 'slot')}: {', '.join(parts)}{warnings}"]
    ends = [row.estimate.left if row.estimate else None for row in rows if not row.is_at_rest]
    if len(ends) > 1 and None not in ends:
        lines.append(f"All done in {wording.roughly(max(end or 0 for end in ends))}.")
    return lines


def _one_line(text: str) -> str:
    return escape_controls(" ".join(text.split()))


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}…"


def _cut_range(text: str, width: int) -> str:
    """Between two axes, since half of a number misleads."""
    return re.sub(r"[\d.]+…$", "…", _cut(text, width))


def _styled(text: str, style: str) -> str:
    """`style` is any of "bold", "dim" and one colour."""
    words = style.split()
    colour = next((word for word in words if word not in ("bold", "dim")), None)
    return click.style(text, colour, bold="bold" in words or None, dim="dim" in words or None)


def paragraph(text: str, width: int, style: str, indent: int = 2) -> list[str]:
    margin = " " * indent
    wrapper = textwrap.TextWrapper(width, margin, margin, break_on_hyphens=False)
    return [
        _styled(piece, style)
        for line in escape_controls(text).splitlines()
        # An indented line is there to be pasted, so it must not be broken.
        for piece in ([margin + line] if line.startswith(" ") else wrapper.wrap(line))
    ]
