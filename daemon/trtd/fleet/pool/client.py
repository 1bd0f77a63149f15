"""A host's side of the pool: send the snapshot, request the build, and follow it."""

import asyncio
import contextlib
import importlib
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import TYPE_CHECKING

from trtd.base.concurrency import in_thread
from trtd.builds.runner import Job
from trtd.builds.spec import BuildSpec
from trtd.config.schema import Config
from trtd.config.units import format_duration
from trtd.fleet.errors import POOL, FleetUnavailable, FleetWarnings, Unusable, in_the_pool
from trtd.fleet.pool.messages import Heartbeat, PoolBuildRequest, PoolBuildResult, Proof, Reuse
from trtd.fleet.pool.sources import (
    delete_abandoned,
    send_model,
    send_samples,
    sent_copy,
    sizes_of,
    with_names,
)
from trtd.fleet.remote import RemoteClient, RemoteProgress
from trtd.launcher.errors import Rejected
from trtd.models.results import SampleSet, SourceFile
from trtd.store.layout import Layout

if TYPE_CHECKING:
    from trtd.fleet.pool.temporal import Temporal

# A short build is noticed soon, and a thousand hosts do not swamp Temporal over a long one.
SHORTEST_POLL, LONGEST_POLL = 0.5, 15.0


class PoolClient:
    def __init__(
        self, config: Callable[[], Config], layout: Layout, warnings: FleetWarnings
    ) -> None:
        self._config = config
        self._layout = layout
        self._warnings = warnings
        self._temporal: Temporal | None = None
        self._sending = asyncio.Lock()  # So that a model's profiles send its files once.

    async def ask(
        self, link: RemoteClient, job: Job, driver: str | None, progress: RemoteProgress
    ) -> AsyncGenerator[None, None]:
        """Yields when the remote should have the entry, and tries once more if asked to go on."""
        spec, pool = job.spec, self._config().pool
        proof, samples = Proof(), list(filter(None, [spec.calibration]))
        if pool and pool.send_samples:
            proof = Proof(spec.proof_data.sha256 if spec.proof_data else None, spec.min_cosine)
            samples += filter(None, [spec.proof_data])
        tries: tuple[Reuse, ...] = ("none",) if job.afresh else ("any", "own")
        for reuse in tries:
            request = PoolBuildRequest(
                key=spec.key,
                recipe=spec.recipe,
                label=spec.label,
                sizes=sizes_of(spec, samples),
                driver=driver,
                reuse=reuse,
                retune=job.retune,
                proof=proof,
                sets=tuple({each.sha256 for each in samples if isinstance(each, SampleSet)}),
            )
            try:
                progress.doing("sending the model to the pool")
                async with contextlib.AsyncExitStack() as sent:
                    await self._start(request, link, spec, samples, sent)
                    answer = await self._follow(request, progress)
            except Unusable as fault:
                message = f"The pool did not build {spec.label}: {str(fault).rstrip('.')}."
                self._warnings.note(in_the_pool(spec.key), message)
                raise FleetUnavailable(message) from None
            self._warnings.clear(in_the_pool(spec.key))
            has_cure = {"samples": bool(spec.proof_data), "min_cosine": spec.min_cosine is not None}
            if answer.cure and has_cure.get(answer.cure) and proof == Proof():
                raise FleetUnavailable(
                    "The pool could not prove the repair without `verify`. "
                    "To send it that, set pool.send_samples = true."
                )
            if answer.rejection:
                raise Rejected(with_names(answer.rejection, samples), answer.cure)
            yield

    async def recheck(self) -> None:
        with contextlib.suppress(FleetUnavailable), self._noting_trouble():
            if self._config().pool:
                await (await self._server()).connect()

    async def _start(
        self,
        request: PoolBuildRequest,
        link: RemoteClient,
        spec: BuildSpec,
        samples: list[SourceFile],
        sent: contextlib.AsyncExitStack,
    ) -> None:
        """The samples stay in the remote as long as `sent`."""
        server, jobs_dir = await self._server(), self._layout.jobs
        if samples and not server.pool.send_samples:
            raise FleetUnavailable(
                "Its calibration samples may not leave this host. "
                "To let the pool build it, set pool.send_samples = true."
            )
        with self._noting_trouble():
            await server.connect()  # First, so that no upload is wasted on a pool with no builder.
        try:
            async with asyncio.timeout(self._timeout()), self._sending:
                await send_model(link, spec, jobs_dir)
                if samples:
                    await delete_abandoned(link, jobs_dir)  # For `trtd build`, with no daemon.
                    place = sent_copy(link, request.samples_folder, jobs_dir)
                    copy = await sent.enter_async_context(place)
                    await send_samples(link, spec, samples, jobs_dir, copy)
        except TimeoutError:
            raise Unusable("its upload took longer than pool.fallback_after") from None
        with self._noting_trouble():
            await server.start(request)

    async def _follow(self, request: PoolBuildRequest, progress: RemoteProgress) -> PoolBuildResult:
        began = attended_at = time.monotonic()
        while True:
            server = await self._server()  # A reload may have changed or removed it.
            news = None
            # A builder works on without Temporal, which may soon be back.
            with contextlib.suppress(FleetUnavailable), self._noting_trouble():
                news = await server.look(request)
            now, timeout = time.monotonic(), self._timeout()
            if isinstance(news, PoolBuildResult):
                return news
            if isinstance(news, Heartbeat):
                attended_at = now
                progress.doing(f"{news.phase} on {news.builder}", news.fraction)
            elif timeout is not None and now - attended_at > timeout:
                raise Unusable(
                    f"no builder took it within {format_duration(timeout)}. "
                    f"Start a `trtd pool-worker` that serves {request.queue}"
                )
            else:
                progress.queued(f"waiting for a builder that serves {request.queue}")
            await asyncio.sleep(min(max((now - began) / 20, SHORTEST_POLL), LONGEST_POLL))

    @contextlib.contextmanager
    def _noting_trouble(self) -> Iterator[None]:
        try:
            yield
        except FleetUnavailable as error:
            self._warnings.note(POOL, str(error))
            raise
        self._warnings.clear(POOL)

    def _timeout(self) -> float | None:
        config = self._config()
        return config.pool.fallback_after if config.pool and config.workers.local_builds else None

    async def _server(self) -> "Temporal":
        # In a thread, since loading temporalio would hold up the loop.
        module = await in_thread(importlib.import_module, "trtd.fleet.pool.temporal")
        if not (pool := self._config().pool):
            raise FleetUnavailable("The pool is no longer configured.")
        if not self._temporal or self._temporal.pool != pool:
            self._temporal = module.Temporal(pool)
        return self._temporal
