"""A host's side of the pool: send the snapshot, commission the build, and follow it."""

import asyncio
import contextlib
import importlib
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import TYPE_CHECKING

from trtd.builds.outcomes import Rejected
from trtd.builds.pipeline import Job
from trtd.concurrency import in_thread
from trtd.config.schema import Config
from trtd.config.units import format_duration
from trtd.fleet.pool.commission import Answer, Commission, Heartbeat, Reuse
from trtd.fleet.pool.sources import send_sources, sources_of
from trtd.fleet.progress import Progress
from trtd.fleet.remote import RemoteLink
from trtd.fleet.troubles import POOL, Troubles, Unavailable, Unfit, in_the_pool
from trtd.recipes.orders import Order
from trtd.store.layout import Layout

if TYPE_CHECKING:
    from trtd.fleet.pool.temporal import Temporal

# A short build is noticed soon, and a thousand hosts do not swamp Temporal over a long one.
SHORTEST_POLL, LONGEST_POLL = 0.5, 15.0


class PoolLink:
    def __init__(self, config: Callable[[], Config], layout: Layout, troubles: Troubles) -> None:
        self._config = config
        self._layout = layout
        self._troubles = troubles
        self._temporal: Temporal | None = None
        self._sending = asyncio.Lock()  # So that a model's profiles send its files once.

    async def ask(
        self, link: RemoteLink, job: Job, driver: str | None, progress: Progress
    ) -> AsyncGenerator[None, None]:
        """Yields when the remote should have the entry, and tries once more if asked to go on."""
        order = job.order
        sizes = {source.sha256: source.stamp.size for source in sources_of(order)}
        tries: tuple[Reuse, ...] = ("none",) if job.afresh else ("any", "own")
        for reuse in tries:
            commission = Commission(
                key=order.key,
                recipe=order.recipe,
                label=order.label,
                sizes=sizes,
                driver=driver,
                reuse=reuse,
                retune=job.retune,
            )
            try:
                progress.doing("sending the model to the pool")
                await self._start(commission, link, order)
                answer = await self._follow(commission, progress)
            except Unfit as fault:
                message = f"The pool did not build {order.label}: {str(fault).rstrip('.')}."
                self._troubles.note(in_the_pool(order.key), message)
                raise Unavailable(message) from None
            self._troubles.clear(in_the_pool(order.key))
            if answer.rejection:
                raise Rejected(answer.rejection)
            yield

    async def recheck(self) -> None:
        with contextlib.suppress(Unavailable), self._noting_trouble():
            if self._config().pool:
                await (await self._server()).connect()

    async def _start(self, commission: Commission, link: RemoteLink, order: Order) -> None:
        server = await self._server()
        with self._noting_trouble():
            await server.connect()  # First, since an upload for nobody could take minutes.
        try:
            async with asyncio.timeout(self._patience()), self._sending:
                await send_sources(link, order, self._layout.jobs)
        except TimeoutError:
            raise Unfit("its upload took longer than pool.fallback_after") from None
        with self._noting_trouble():
            await server.start(commission)

    async def _follow(self, commission: Commission, progress: Progress) -> Answer:
        began = attended_at = time.monotonic()
        while True:
            server = await self._server()  # A reload may have changed or removed it.
            news = None
            # A builder works on without Temporal, which may soon be back.
            with contextlib.suppress(Unavailable), self._noting_trouble():
                news = await server.look(commission)
            now, patience = time.monotonic(), self._patience()
            if isinstance(news, Answer):
                return news
            if isinstance(news, Heartbeat):
                attended_at = now
                progress.doing(f"{news.phase} on {news.builder}", news.fraction)
            elif patience is not None and now - attended_at > patience:
                raise Unfit(
                    f"no builder took it within {format_duration(patience)}. "
                    f"Start a `trtd pool-worker` that serves {commission.queue}"
                )
            else:
                progress.queued(f"waiting for a builder that serves {commission.queue}")
            await asyncio.sleep(min(max((now - began) / 20, SHORTEST_POLL), LONGEST_POLL))

    @contextlib.contextmanager
    def _noting_trouble(self) -> Iterator[None]:
        try:
            yield
        except Unavailable as error:
            self._troubles.note(POOL, str(error))
            raise
        self._troubles.clear(POOL)

    def _patience(self) -> float | None:
        config = self._config()
        return config.pool.fallback_after if config.pool and config.workers.local_builds else None

    async def _server(self) -> "Temporal":
        # In a thread, since loading temporalio would hold up the loop.
        module = await in_thread(importlib.import_module, "trtd.fleet.pool.temporal")
        if not (pool := self._config().pool):
            raise Unavailable("The pool is no longer configured.")
        if not self._temporal or self._temporal.pool != pool:
            self._temporal = module.Temporal(pool)
        return self._temporal
