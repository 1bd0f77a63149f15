"""Where an entry comes from: the remote, else the pool, else a build on this host."""

from collections.abc import Callable

from trtd.builds.outcomes import TryLater
from trtd.builds.pipeline import Pipeline
from trtd.config.schema import Config
from trtd.fleet.fetching import Fetch, Request
from trtd.fleet.pool.asking import PoolLink
from trtd.fleet.progress import Progress
from trtd.fleet.remote import RemoteLink
from trtd.fleet.troubles import POOL, Troubles, Unavailable
from trtd.fleet.vetting import NO_DRIVER
from trtd.store.entries import Entries, Entry
from trtd.store.layout import Layout


class Supply:
    def __init__(
        self,
        config: Callable[[], Config],
        layout: Layout,
        entries: Entries,
        pipeline: Pipeline,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self.troubles = Troubles(on_change)
        self.pool = PoolLink(config, layout, self.troubles)
        self._config = config
        self._layout = layout
        self._entries = entries
        self._pipeline = pipeline
        self._on_change = on_change
        self._link: RemoteLink | None = None

    def link(self) -> RemoteLink | None:
        """To the remote that is configured now. What ailed an earlier one is forgotten."""
        if not (remote := self._config().remote):
            self.troubles.keep_only(())
            self._link = None
        elif not self._link or self._link.remote != remote:
            self.troubles.keep_only({POOL})
            self._link = RemoteLink(
                remote, self._layout, self._entries, self._pipeline, self.troubles
            )
        return self._link

    async def obtain(self, request: Request) -> Entry:
        if request.job.order.recipe.partition:  # Only cut here. Its pieces are jobs of their own.
            return await request.build_here()
        build_here, lack = request.build_here, "no other host has supplied the engine"
        if link := self.link():
            progress = Progress(request.job.ticket, self._on_change)
            fetch = Fetch(
                request, self._driver_for(request), self._config, link, self.pool, progress
            )
            try:
                if entry := await fetch.run():
                    return entry
            except Unavailable as error:
                lack = str(error).rstrip(".")
            progress.queued()
            build_here = fetch.build_here
        if not self._config().workers.local_builds:
            raise TryLater(f"workers.local_builds is false, and {lack[0].lower()}{lack[1:]}")
        return await build_here()

    def _driver_for(self, request: Request) -> str | None:
        job = request.job
        # If a stored entry has been passed over, fetching its like again would never end.
        passed_over = not job.afresh and any(self._entries.good(job.order.key))
        if request.needs_this_driver or passed_over:
            return job.order.target.driver or NO_DRIVER
        return None
