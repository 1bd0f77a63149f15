"""Picks a published engine, asks for one that is missing, and waits for it."""

import os
import time
from dataclasses import dataclass
from typing import NamedTuple

from trtd.base import audience
from trtd.base.errors import NoDaemon, TrtdError
from trtd.base.modes import Values, whole_profile
from trtd.client._engines import (
    Engine,
    NoEngine,
    Pending,
    PublishedEngines,
    Shapes,
    describe_request,
)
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
    values: Values,
    target: str | None,
    wait: float | None,
) -> Engine:
    search: _ByShape | _ByName = _ByName(site, profile, shapes, values)
    if shapes and not profile:
        search = _ByShape(site, shapes, values)
    ask_at = time.monotonic()
    deadline = ask_at + (wait or 0.0)
    while True:
        report = site.reports.read()
        published = site.published(report, model, target)
        engine, is_current, _ = choice = search.choose(report, published)
        choice.refuse_if_ambiguous(published)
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
            site.report_miss(published, shapes, values, timeout)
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
    values: Values

    def choose(self, report: ReportIndex, published: PublishedEngines) -> Choice:
        return report.choose(published, self.shapes, self.values)

    def miss(self, report: ReportIndex, published: PublishedEngines, timeout: float) -> _Miss:
        lack = published.describe_miss(self.shapes, self.values)
        try:
            reply = self.site.request_shapes(published, self.shapes, self.values, timeout)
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
    values: Values

    def choose(self, report: ReportIndex, published: PublishedEngines) -> Choice:
        profile = self.profile or self._usual_profile(report, published)
        fitting = [each for each in published.candidates() if each.covers(self.shapes, self.values)]
        for candidate in fitting:
            if candidate.engine.profile == profile:
                return Choice(candidate.engine, True)  # Even if stale: there is no other to prefer.
        modes = [each for each in fitting if whole_profile(each.engine.profile) == profile]
        choice = report.choose_among(published, modes, self.values)
        return choice._replace(is_current=bool(choice.engine))

    def miss(self, report: ReportIndex, published: PublishedEngines, timeout: float) -> _Miss:
        profile = self.profile or self._usual_profile(report, published)
        given = "those shapes" * bool(self.shapes), describe_request({}, self.values)
        asked, folder = " and ".join(filter(None, given)), self.site.engines_dir
        lack = (
            f'"{published.model}@{profile}" has no engine{asked and " for "}{asked} '
            f"in {folder / published.target}.{report.hint(published)} {published.describe()}"
        )
        ruled_out = self._ruled_out(published)
        # A mode that failed may be for other values, so one that is on its way comes first.
        for row in sorted(report.wanted(published), key=lambda row: row["state"] == "failed"):
            own = row["profile"] or profile
            is_meant = profile in (own, whole_profile(own)) and own not in ruled_out
            if not is_meant or row["detail"].get("idle"):
                continue
            if row["state"] == "failed" and still_holds(row):
                return _Miss(NoEngine(f"{lack} It failed: {row['error']}"), is_final=True)
            is_coming = row["state"] not in ("ready", "pinned") and not row["detail"].get("stuck")
            if is_coming and self.site.is_served():
                return _Miss(Pending(f"{lack} One is on its way."))
        return _Miss(NoEngine(lack))

    def _ruled_out(self, published: PublishedEngines) -> set[str]:
        """The profiles whose engines are for other values."""
        candidates = published.candidates()
        return {c.engine.profile for c in candidates if not c.fixed.answer_for(self.values)}

    def _usual_profile(self, report: ReportIndex, published: PublishedEngines) -> str:
        """A profile that has yet to publish counts too: no other may answer in its place."""
        names = {row["profile"] for row in report.wanted(published) if row["profile"]}
        names = names or {each.engine.profile for each in published.candidates()}
        left = names - self._ruled_out(published) if self.values else names
        if names and not left:
            raise NoEngine(published.describe_miss({}, self.values))
        if profile := usual_among(map(whole_profile, left)):
            return profile
        hint = f"Pass profile=, shapes= or values=. {published.describe()}"
        raise NoEngine(f'"{published.model}" has several profiles. {hint}')
