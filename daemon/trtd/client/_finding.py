"""Picks a published engine, asks for one that is missing, and waits for it."""

import time
from dataclasses import dataclass
from typing import NamedTuple

from trtd.client._errors import NoEngine, Pending
from trtd.client._shelf import Engine, Offer, Shapes, Shelf
from trtd.client._site import Site
from trtd.client._standing import Choice, Said, still_holds, usual_among
from trtd.errors import NoDaemon, TrtdError

POLL = 0.02
ASK_EVERY = 0.25  # While waiting, so that a failed build ends the wait.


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
        said = site.standing.read()
        shelf = site.shelf(said, model, target)
        engine, is_current = search.choose(said, shelf)
        if engine and is_current:
            break
        now = time.monotonic()
        if engine and now >= deadline:
            site.report_miss(shelf, shapes, {})
            break
        if now >= ask_at:
            ask_at, miss = now + ASK_EVERY, search.miss(said, shelf)
        if engine and not isinstance(miss.error, Pending):
            break
        if now >= deadline or miss.is_final:
            raise miss.error
        time.sleep(POLL)
    site.note_use(shelf, engine)
    return engine


@dataclass
class _ByShape:
    site: Site
    shapes: Shapes

    def choose(self, said: Said, shelf: Shelf) -> Choice:
        return said.choose(shelf, self.shapes, {})

    def miss(self, said: Said, shelf: Shelf) -> _Miss:
        lack = shelf.describe_miss(self.shapes)
        try:
            promised = self.site.demand(shelf, self.shapes, {})
        except NoDaemon as silence:
            return _Miss(NoEngine(f"{lack} {silence}{said.hint(shelf)}"))
        except TrtdError as refusal:
            return _Miss(NoEngine(f"{lack} {refusal}"), is_final=True)
        return _Miss(Pending(f"{lack} {promised.progress}"))


@dataclass
class _ByName:
    site: Site
    profile: str | None
    shapes: Shapes

    def choose(self, said: Said, shelf: Shelf) -> Choice:
        offers = shelf.offers()
        profile = self.profile or _usual_profile(said, shelf, offers)
        for offer in offers:
            if offer.engine.profile == profile and offer.covers(self.shapes, {}):
                return Choice(offer.engine, True)  # Even if stale: there is no other to prefer.
        return Choice(None, False)

    def miss(self, said: Said, shelf: Shelf) -> _Miss:
        profile = self.profile or _usual_profile(said, shelf, shelf.offers())
        lack = (
            f'"{shelf.model}@{profile}" has no engine{" for those shapes" if self.shapes else ""} '
            f"in {self.site.engines_dir / shelf.target}.{said.hint(shelf)} {shelf.describe()}"
        )
        for row in said.wanted(shelf):
            if row["profile"] not in (profile, None) or row["detail"].get("idle"):
                continue
            if row["state"] == "failed" and still_holds(row):
                return _Miss(NoEngine(f"{lack} It failed: {row['error']}"), is_final=True)
            is_coming = row["state"] not in ("ready", "pinned") and not row["detail"].get("stuck")
            if is_coming and self.site.is_served():
                return _Miss(Pending(f"{lack} One is on its way."))
        return _Miss(NoEngine(lack))


def _usual_profile(said: Said, shelf: Shelf, offers: tuple[Offer, ...]) -> str:
    """A profile that has yet to publish counts too: no other may answer in its place."""
    names = [row["profile"] for row in said.wanted(shelf) if row["profile"]]
    if not (profile := usual_among(names or (offer.engine.profile for offer in offers))):
        raise NoEngine(
            f'"{shelf.model}" has several profiles. Pass profile= or shapes=. {shelf.describe()}'
        )
    return profile
