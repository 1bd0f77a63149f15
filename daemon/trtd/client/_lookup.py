"""Picks a published engine, asks for one that is missing, and waits for it."""

import os
import time
from dataclasses import dataclass
from typing import NamedTuple

from trtd.base import audience
from trtd.base.errors import NoDaemon, TrtdError
from trtd.client._engines import Candidate, Engine, NoEngine, Pending, PublishedEngines, Shapes
from trtd.client._report import Choice, ReportIndex, still_holds, usual_among
from trtd.client._site import TIMEOUT, Site

POLL = 0.02
ASK_EVERY = 0.25  # While waiting, so that a failed build ends the wait.
SHORTEST_TIMEOUT = 2.5  # The daemon may hold an answer for 2 s, while it reads the model.


class _Miss(NamedTuple):
    error: NoEngine
    is_final: bool = False  # Waiting would not help.


def find(
    site: Site,
    model: str,
    profile: str | None,
    shapes: Shapes,
    target: str | None,
    wait: float | None,
) -> Engine:
    search = _ByShape(site, shapes) if shapes and not profile else _ByName(site, profile, shapes)
    ask_at = time.monotonic()
    deadline = ask_at + (wait or 0.0)
    while True:
        report = site.reports.read()
        published = site.published(report, model, target)
        engine, is_current = search.choose(report, published)
        now = time.monotonic()
        if engine and not os.path.exists(engine.path):
            if audience.is_refused(engine.path):
                raise TrtdError(audience.not_allowed(engine.path))
            error = _gone(site, engine)
            if now >= deadline or not isinstance(error, Pending):
                raise error
            time.sleep(POLL)
            continue
        if engine and is_current:
            break
        timeout = TIMEOUT if wait is None else min(TIMEOUT, max(deadline - now, SHORTEST_TIMEOUT))
        if engine and now >= deadline:
            site.report_miss(published, shapes, {}, timeout)
            break
        if now >= ask_at:
            miss = search.miss(report, published, timeout)
            ask_at = time.monotonic() + ASK_EVERY
        if engine and not isinstance(miss.error, Pending):
            break
        if now >= deadline or miss.is_final:
            raise miss.error
        time.sleep(POLL)
    report.refuse_if_unfit(published, engine)
    site.note_use(published, engine)
    return engine


def _gone(site: Site, engine: Engine) -> NoEngine:
    lack = f"{engine.path} has been deleted."
    if site.is_served():
        return Pending(f"{lack} trtd builds it again at its next rescan.")
    return NoEngine(f"{lack} Start trtd, or run `trtd run --once`, to build it again.")


@dataclass
class _ByShape:
    site: Site
    shapes: Shapes

    def choose(self, report: ReportIndex, published: PublishedEngines) -> Choice:
        return report.choose(published, self.shapes, {})

    def miss(self, report: ReportIndex, published: PublishedEngines, timeout: float) -> _Miss:
        lack = published.describe_miss(self.shapes)
        try:
            reply = self.site.request_shapes(published, self.shapes, {}, timeout)
        except NoDaemon as silence:
            return _Miss(NoEngine(f"{lack} {silence}{report.hint(published)}"))
        except TrtdError as refusal:
            return _Miss(NoEngine(f"{lack} {refusal}"), is_final=True)
        return _Miss(Pending(f"{lack} {reply.progress}"))


@dataclass
class _ByName:
    site: Site
    profile: str | None
    shapes: Shapes

    def choose(self, report: ReportIndex, published: PublishedEngines) -> Choice:
        candidates = published.candidates()
        profile = self.profile or _usual_profile(report, published, candidates)
        for candidate in candidates:
            if candidate.engine.profile == profile and candidate.covers(self.shapes, {}):
                return Choice(candidate.engine, True)  # Even if stale: there is no other to prefer.
        return Choice(None, False)

    def miss(self, report: ReportIndex, published: PublishedEngines, timeout: float) -> _Miss:
        profile = self.profile or _usual_profile(report, published, published.candidates())
        shapes, folder = " for those shapes" * bool(self.shapes), self.site.engines_dir
        lack = (
            f'"{published.model}@{profile}" has no engine{shapes} in {folder / published.target}.'
            f"{report.hint(published)} {published.describe()}"
        )
        for row in report.wanted(published):
            if row["profile"] not in (profile, None) or row["detail"].get("idle"):
                continue
            if row["state"] == "failed" and still_holds(row):
                return _Miss(NoEngine(f"{lack} It failed: {row['error']}"), is_final=True)
            is_coming = row["state"] not in ("ready", "pinned") and not row["detail"].get("stuck")
            if is_coming and self.site.is_served():
                return _Miss(Pending(f"{lack} One is on its way."))
        return _Miss(NoEngine(lack))


def _usual_profile(
    report: ReportIndex, published: PublishedEngines, candidates: tuple[Candidate, ...]
) -> str:
    """A profile that has yet to publish counts too: no other may answer in its place.

    One that a held version adds does not, since it may never be published.
    """
    rows = (row for row in report.wanted(published) if row["path"] or not row.get("held"))
    names = [row["profile"] for row in rows if row["profile"]]
    if profile := usual_among(names or (each.engine.profile for each in candidates)):
        return profile
    hint = f"Pass profile= or shapes=. {published.describe()}"
    raise NoEngine(f'"{published.model}" has several profiles. {hint}')
