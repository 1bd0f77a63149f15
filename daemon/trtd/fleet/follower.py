"""The daemon's place in a fleet: it asks others before it builds, and shares what it publishes."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Collection, Iterable

from trtd.builds.pipeline import Job
from trtd.concurrency import in_thread
from trtd.exports.rounds import Rounds
from trtd.fleet.fetching import Request
from trtd.fleet.remote import RemoteLink
from trtd.fleet.supply import Supply
from trtd.fleet.troubles import POOL, REMOTE, Unavailable, in_the_pool
from trtd.service import staleness
from trtd.service.board import SlotState
from trtd.service.jobs import BuildHere
from trtd.service.parts import Parts
from trtd.store.entries import Damaged, Entry
from trtd.store.names import owner_of
from trtd.text import plural

SETTLE_POLL = 0.1
RECHECK = 30.0


class Fleet(Rounds):
    """Only published entries are uploaded: their models have settled, and passed the gate."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts.report_bell)
        self._parts = parts
        self._supply = Supply(
            lambda: parts.config,
            parts.layout,
            parts.entries,
            parts.pipeline,
            parts.report_bell.ring,
        )
        self._owed: dict[str, Entry] = {}
        self._rechecked_at = time.monotonic()

    async def obtain(self, job: Job, states: Collection[SlotState], build_here: BuildHere) -> Entry:
        settled = functools.partial(self._until_settled, states)
        needs_this_driver = any(map(self._needs_this_driver, states))
        return await self._supply.obtain(Request(job, build_here, needs_this_driver, settled))

    async def round(self) -> None:
        link = self._supply.link()
        self._owed = self._owed_to(link) if link else {}
        self.setbacks.keep_only(self._owed)
        if link:
            await self._upload(link)
            await self._recheck(link)

    def longest_rest(self) -> float | None:
        return RECHECK if self._parts.config.remote else None

    def problems(self) -> Iterable[str]:
        """None: a host whose engines are current is healthy, whatever ails the fleet."""
        return ()

    def notes(self) -> Iterable[str]:
        yield from self._supply.troubles
        if REMOTE not in self._supply.troubles:
            yield from self.setbacks.summary()
        elif self._owed:
            yield f"{plural(len(self._owed), 'engine')} will be uploaded once the remote works."

    def _owed_to(self, link: RemoteLink) -> dict[str, Entry]:
        published = (state.entry for state in self._parts.board.everything())
        return {entry.id: entry for entry in published if entry and link.is_owed(entry)}

    async def _upload(self, link: RemoteLink) -> None:
        # Those that failed go last, so that one bad entry cannot hold up the rest.
        for id in sorted(self._owed, key=lambda id: id in self.setbacks):
            if not self.setbacks.is_due(id):
                continue
            with self.setbacks.attempt(id, f"Uploading {id[:12]}"):
                await link.share(self._owed[id])
                del self._owed[id]
            if id in self.setbacks:
                return

    async def _recheck(self, link: RemoteLink) -> None:
        """Withdraw notes that no longer hold, though no build has come along to find that out."""
        if time.monotonic() < self._rechecked_at + RECHECK:
            return
        self._rechecked_at, troubles = time.monotonic(), self._supply.troubles
        rows = (state.row for state in self._parts.board.everything())
        keys = {row.key for row in rows if row and row.key}
        troubles.keep_only({REMOTE, POOL, *keys, *map(in_the_pool, keys)})
        if REMOTE in troubles and not self._owed:
            with contextlib.suppress(Unavailable):
                async with link.cache() as cache:
                    await cache.check()
        if POOL in troubles:
            await self._supply.pool.recheck()

    def _needs_this_driver(self, state: SlotState) -> bool:
        """Whether the slot would pass over an entry that another driver built."""
        if isinstance(state.published, Damaged):
            return True
        if self._parts.config.audit.on_driver_change != "rebuild" or not state.order:
            return False
        return bool(staleness.driver_change(state.published, state.record, state.order.target))

    async def _until_settled(self, states: Collection[SlotState]) -> None:
        """`states` is live: a model may be renamed while its job waits."""
        while True:
            for state in list(states):
                model = self._parts.catalogue.models.get(owner_of(state.slot.model))
                if not state.order or not model or model.changed or not model.reading:
                    continue
                if time.monotonic() >= model.settles_at and await in_thread(model.reading.is_quiet):
                    return
            await asyncio.sleep(SETTLE_POLL)
