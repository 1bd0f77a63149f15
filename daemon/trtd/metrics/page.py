"""The status page: its static files, and the list of slots that their script polls.

The JSON is only for that script. Programs use `status --json`. The page has no password, so of a
private model it shows only what `status` shows to every user.
"""

import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from importlib import resources
from pathlib import PurePath
from typing import Any, NamedTuple

import msgspec

from trtd.base.names import is_model_file
from trtd.base.precisions import PRECISIONS
from trtd.base.text import escape_controls, plural
from trtd.config.units import format_duration
from trtd.controller.slot_table import SlotState
from trtd.metrics.page_details import details, figures, is_public
from trtd.metrics.server import Content, Page, PageUnavailable, Query, through_loop
from trtd.status import wording
from trtd.status.report import Progress, Report, Row
from trtd.store.entries import Entry
from trtd.store.layout import Slot
from trtd.store.versions import Version, Versions, place_of

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_SERVING = {"current": "serves current", "stale": "serves stale", "none": "no engine"}
_LABELS = (*wording.MOST_PRESSING_FIRST, *_SERVING.values(), *PRECISIONS)


class _Served(NamedTuple):
    entry: Entry | None
    version: Version | None
    is_public: bool


@dataclass
class StatusPage:
    report: Callable[[], Report]
    table: Iterable[SlotState]
    versions: Mapping[str, Versions]  # By model.

    def pages(self, is_on: bool) -> dict[str, Page]:
        if not is_on:
            return dict.fromkeys(("/", "/page.json"), _turned_off)
        files = resources.files("trtd.metrics").joinpath("static").iterdir()
        pages = {
            f"/{file.name}": _static(file.read_bytes(), kind)
            for file in files
            if (kind := _TYPES.get(PurePath(file.name).suffix))
        }
        pages["/"] = pages.pop("/index.html")
        # The loop only gathers the facts. Wording a thousand rows is left to the server's thread.
        facts = through_loop(self._facts)
        pages["/page.json"] = lambda query: _list(*facts(query))
        return pages | {"/slot.json": through_loop(self._details)}

    async def _facts(self, query: Query) -> tuple[Report, dict[Slot, _Served]]:
        return self.report(), {state.slot: self._served(state) for state in self.table}

    def _served(self, state: SlotState) -> _Served:
        versions = self.versions.get(state.slot.model) if state.entry else None
        version = versions.version_at(place_of(state.slot), versions.serving) if versions else None
        return _Served(state.entry, version, is_public(state))

    async def _details(self, query: Query) -> Content:
        """Asked for only while a row is open, so that the list stays small."""
        slot = tuple(query.get(part, [""])[0] for part in ("target", "model", "profile"))
        state = next((state for state in self.table if state.slot == slot), None)
        if not state or not state.row:
            raise PageUnavailable("This slot is gone.", HTTPStatus.NOT_FOUND)
        return _json(**details(state.row, state, self.versions.get(state.slot.model)))


def _turned_off(query: Query) -> Content:
    raise PageUnavailable(
        "trtd is running, but its status page is turned off. "
        "Set page = true under [metrics], and run `trtd reload`.",
        HTTPStatus.NOT_FOUND,
    )


def _static(body: bytes, kind: str) -> Page:
    return lambda query: Content(body, f"{kind}; charset=utf-8")


def _json(**data: object) -> Content:
    return Content(msgspec.json.encode(data), "application/json")


def _list(report: Report, served: Mapping[Slot, _Served]) -> Content:
    daemon, rows = report.daemon, sorted(report.engines, key=wording.urgency)
    builds, hits = plural(daemon.builds_started, "build"), plural(daemon.cache_hits, "cache hit")
    return _json(
        host=socket.gethostname(),
        counts=f"{builds}, {hits}",
        overview=list(_overview(report)),
        standings=wording.MOST_PRESSING_FIRST,
        labels=_LABELS,
        slots=[_row(row, len(report.targets) > 1) | _engine(row, served[row.slot]) for row in rows],
    )


def _lines(style: str, *texts: str | None) -> list[dict[str, Any]]:
    return [{"style": style, "text": escape_controls(text)} for text in texts if text]


def _progress(progress: Progress | None) -> list[dict[str, Any]]:
    if not progress:
        return []
    percent = "" if progress.fraction is None else f"{progress.fraction:.0%} "
    (line,) = _lines("progress", f"{percent}{progress.phase}, {format_duration(progress.elapsed)}")
    return [line | {"fraction": progress.fraction}]


def _overview(report: Report) -> Iterator[dict[str, Any]]:
    yield from _lines("error", *report.problems)
    if report.daemon.paused:
        yield from _lines("caution", "Builds are paused. Run `trtd resume`.")
    yield from _lines("caution", *report.notes)
    for target in report.targets:
        yield from _lines("", wording.target_line(target))
        yield from _lines("error", target.problem)
        yield from _lines("note", *target.notes)
    for source in report.sources:
        yield from _lines("", wording.source_line(source))
        yield from _progress(source.progress)


def _row(row: Row, names_target: bool) -> dict[str, Any]:
    standing = wording.standing(row)
    goes_without_saying = row.state in ("ready", "pinned") and row.is_current
    return {
        "slot": row.slot._asdict(),
        "name": escape_controls(row.slot.label),
        "target": row.target if names_target else None,
        "ranges": row.detail.ranges,
        "standing": standing,
        "states": [row.state, standing] if standing == "warning" else [standing],
        "serving": _SERVING[row.serving],
        "showsServing": not goes_without_saying,
        "lines": [
            *_lines("error", row.error),
            *_lines("caution", *wording.warnings(row)),
            *_progress(row.progress),
            *_lines("", wording.outlook(row), wording.reason(row), wording.pin_advice(row)),
        ],
    }


def _engine(row: Row, served: _Served) -> dict[str, Any]:
    entry, version, is_open = served
    return {
        **figures(row.precision, row.accuracy, entry.size if entry else None),
        "version": version and version.id,
        "label": escape_controls(version.label or "") if version and is_open else None,
        "file": next(filter(is_model_file, row.detail.sources), None) if is_open else None,
    }
