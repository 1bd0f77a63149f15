"""The daemon's place in a fleet: it asks others before it builds, and shares what it publishes."""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Callable, Collection, Iterable

from trtd.base import audience
from trtd.base.audience import Audience
from trtd.base.concurrency import in_thread
from trtd.base.names import owner_of
from trtd.base.text import listed, plural
from trtd.builds.environment import BuildEnvironment
from trtd.builds.runner import Job
from trtd.config.schema import CurrentConfig
from trtd.controller import staleness
from trtd.controller.jobs import BuildHere
from trtd.controller.retries import RetryLoop
from trtd.controller.slot_table import SlotState, SlotTable
from trtd.fleet.errors import (
    KEYS,
    POOL,
    REMOTE,
    STAYS_HERE,
    FleetUnavailable,
    in_the_pool,
    untrusted,
)
from trtd.fleet.pool.sources import delete_abandoned
from trtd.fleet.remote import RemoteClient
from trtd.fleet.resolver import EngineResolver
from trtd.store.entries import Damaged, Entry
from trtd.watch.catalogue import Catalogue

SETTLE_POLL = 0.1
RECHECK = 30.0


class FleetSubscriber(RetryLoop):
    """Only published entries are uploaded: their models have settled, and passed the gate."""

    def __init__(
        self,
        config: CurrentConfig,
        builds: BuildEnvironment,
        table: SlotTable,
        catalogue: Catalogue,
        on_change: Callable[[], None],
    ) -> None:
        super().__init__("The fleet", on_change)
        self._config = config
        self._table = table
        self._catalogue = catalogue
        self._resolver = EngineResolver(config, builds, on_change)
        self._pending: dict[str, Entry] = {}
        self._jobs_dir = builds.layout.jobs
        self._rechecked_at = time.monotonic()
        self._swept_at = -math.inf

    async def obtain(self, job: Job, states: Collection[SlotState], build_here: BuildHere) -> Entry:
        settled = functools.partial(self._until_settled, states)
        needs_this_driver = any(map(self._needs_this_driver, states))
        seen = map(self._audience_of, states)
        readers = audience.widest((audience.PRIVATE, *filter(None, seen)))
        may_leave = self._resolver.may_leave(readers)
        return await self._resolver.obtain(job, build_here, needs_this_driver, settled, may_leave)

    async def round(self) -> None:
        link = self._resolver.link()
        self._pending = self._pending_to(link) if link else {}
        self.retries.keep_only(self._pending)
        if link:
            await self._sweep(link)
            await self._upload(link)
            await self._recheck(link)

    def longest_pause(self) -> float | None:
        return RECHECK if self._config().shared_remote else None

    def problems(self) -> Iterable[str]:
        """None: a host whose engines are current is healthy, even if the fleet is not."""
        return ()

    def notes(self) -> Iterable[str]:
        yield from self._resolver.warnings
        remote, may_leave = self._config().shared_remote, self._resolver.may_leave
        kept = {s.slot.model for s in self._table if s.entry and not may_leave(s.audience)}
        if kept and remote and (remote.is_writable or self._config().pool):
            yield f"What is made from a private model ({listed(sorted(kept))}) {STAYS_HERE}"
        if REMOTE not in self._resolver.warnings:
            yield from self.retries.summary()
        elif self._pending:
            yield f"{plural(len(self._pending), 'engine')} will be uploaded once the remote works."

    def _pending_to(self, link: RemoteClient) -> dict[str, Entry]:
        states = self._table.everything()
        published = (s.entry for s in states if self._resolver.may_leave(s.audience))
        return {entry.id: entry for entry in published if entry and link.is_pending(entry)}

    async def _sweep(self, link: RemoteClient) -> None:
        if time.monotonic() >= self._swept_at + RECHECK:
            self._swept_at = time.monotonic()
            await delete_abandoned(link, self._jobs_dir)

    async def _upload(self, link: RemoteClient) -> None:
        # Those that failed go last, so that one bad entry cannot hold up the rest.
        for id in sorted(self._pending, key=lambda id: id in self.retries):
            if not self.retries.is_due(id):
                continue
            with self.retries.attempt(id, f"Uploading {id[:12]}"):
                await link.share(self._pending[id])
                del self._pending[id]
            if id in self.retries:
                return

    async def _recheck(self, link: RemoteClient) -> None:
        """Withdraw notes that no longer hold, though no build has come along to find that out."""
        if time.monotonic() < self._rechecked_at + RECHECK:
            return
        self._rechecked_at, warnings = time.monotonic(), self._resolver.warnings
        rows = (state.row for state in self._table.everything())
        keys = {row.key for row in rows if row and row.key}
        of_keys = {*keys, *map(in_the_pool, keys), *map(untrusted, keys)}
        warnings.keep_only({KEYS, REMOTE, POOL, *of_keys})
        if REMOTE in warnings and not self._pending:
            with contextlib.suppress(FleetUnavailable):
                async with link.cache() as cache:
                    await cache.check()
        if POOL in warnings:
            await self._resolver.pool.recheck()

    def _audience_of(self, state: SlotState) -> Audience | None:
        """A kept version may be more private than the model's present files."""
        if state.is_served:
            return state.audience
        model = self._catalogue.models.get(state.slot.owner)
        return model.reading.audience if model and model.reading else None

    def _needs_this_driver(self, state: SlotState) -> bool:
        """Whether the slot would pass over an entry that another driver built."""
        if isinstance(state.published, Damaged):
            return True
        if self._config().audit.on_driver_change != "rebuild" or not state.spec:
            return False
        return bool(staleness.driver_change(state.published, state.record, state.spec.target))

    async def _until_settled(self, states: Collection[SlotState]) -> None:
        """`states` is live: a model may be renamed while its job waits."""
        while True:
            for state in list(states):
                if state.is_served:
                    return
                model = self._catalogue.models.get(owner_of(state.slot.model))
                if not state.spec or not model or model.changed or not model.reading:
                    continue
                if time.monotonic() >= model.settles_at and await in_thread(model.reading.is_quiet):
                    return
            await asyncio.sleep(SETTLE_POLL)
