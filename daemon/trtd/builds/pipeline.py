"""The kinds of job: build an engine, adopt another host's, check one's accuracy, load one."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from pathlib import Path

from trtd.builds import capacity, partitioning, steps
from trtd.builds.bench import Bench
from trtd.builds.capacity import Need
from trtd.builds.folders import job_folder
from trtd.builds.outcomes import Crashed, Rejected, Setback, TryLater
from trtd.builds.queue import Queue
from trtd.builds.ticket import Ticket
from trtd.builds.tuning import TimingCache
from trtd.concurrency import in_thread
from trtd.config.units import format_duration
from trtd.recipes.orders import Order
from trtd.store.entries import Entries, Entry, Verdict
from trtd.store.layout import Layout
from trtd.store.manifest import Manifest
from trtd.worker import protocol

# Checking an engine from another host takes no build turn, so it needs a limit of its own.
ADOPTIONS_AT_ONCE = 4


@dataclass(eq=False)
class Job:
    order: Order  # Replaced while the job waits, if its model is renamed.
    ticket: Ticket
    retune: bool = False
    afresh: bool = False  # A rebuild was asked for, so no engine that exists will do.


class Pipeline:
    def __init__(self, layout: Layout, entries: Entries, queue: Queue, timeout: float) -> None:
        self.timeout = timeout
        self._layout = layout
        self._entries = entries
        self._queue = queue
        self._adopting = asyncio.Semaphore(ADOPTIONS_AT_ONCE)
        self._converting: weakref.WeakValueDictionary[str, asyncio.Lock] = (
            weakref.WeakValueDictionary()
        )

    async def build(self, job: Job, on_start: Callable[[], None] = lambda: None) -> Entry:
        async with self._bench(job, _need_to_build(job.order)) as bench:
            on_start()
            if bench.order.recipe.partition:
                return await partitioning.cut(bench, self._entries)
            order, timings = bench.order, None
            if order.backend.times_tactics:
                compatibility = order.recipe.settings.hardware_compatibility
                timings = TimingCache(self._layout.tuning, order.target, compatibility)
            converted = await self._converted(bench)
            draft = await steps.compile_engine(bench, converted, timings, job.retune)
            draft = await steps.verify(bench, draft)
            job.ticket.report("storing", 1.0)
            entry = await in_thread(self._entries.commit, bench.folder / protocol.OUT, draft)
            # In the same turn, or it would queue behind other builds. If it cannot finish, the
            # entry has no verdict and gets a job of its own.
            with contextlib.suppress(Setback):
                await self._gate(bench, entry, converted)
            return entry

    async def adopt(self, job: Job, files: Path, manifest: Manifest) -> Entry:
        """Check and store what another host built. `files` is a folder under the jobs folder."""
        backend = job.order.backend
        if (manifest.kind, manifest.main) != (backend.kind, backend.main):
            raise Rejected(f"it is not the kind of entry that {backend.name} makes")
        async with self._adopting, self._bench(job, Need(is_build=False)) as bench:
            out = await in_thread(files.rename, bench.folder / protocol.OUT)
            await steps.verify(bench, manifest)
            job.ticket.report("storing", 1.0)
            return await in_thread(self._entries.commit, out, manifest)

    async def check(self, job: Job, entry: Entry) -> None:
        async with self._bench(job, _need_to_build(job.order)) as bench:
            await self._gate(bench, entry, await self._converted(bench))

    async def load(self, job: Job, entry: Entry) -> Verdict:
        """A verdict with an error means that the engine itself is at fault."""
        order = job.order
        need = Need(
            gpus=order.target.gpu_ids,
            gpu_memory=capacity.gpu_memory(entry.size, workspace=0),
            is_build=False,
            waits_for_memory=False,
        )
        async with self._bench(job, need) as bench:
            bench.order = replace(bench.order, recipe=entry.manifest.recipe)
            bench.heading("load test")
            try:
                await bench.exercise(await bench.bring(entry), "nothing")
            except Rejected as refusal:
                return Verdict(error=str(refusal))
        return Verdict()

    async def _converted(self, bench: Bench) -> Entry | None:
        if not (recipe := bench.order.recipe.conversion()):
            return None
        bench.ticket.report("waiting for the converted graph")
        async with self._converting.setdefault(recipe.key, asyncio.Lock()):
            return await steps.convert(bench, recipe, self._entries)

    async def _gate(self, bench: Bench, entry: Entry, converted: Entry | None) -> None:
        if gate := bench.order.gate:
            verdict = await steps.gate(bench, entry, converted)
            await in_thread(self._entries.save_verdict, entry.id, gate.id, verdict)

    @contextlib.asynccontextmanager
    async def _bench(self, job: Job, need: Need) -> AsyncIterator[Bench]:
        timeout = self.timeout
        try:
            async with self._queue.turn(job.ticket, need) as gpu:
                timeout = self.timeout  # A reload may have changed it while the job waited.
                async with job_folder(self._layout.jobs) as folder, asyncio.timeout(timeout) as end:
                    log = self._layout.log(job.order.key)
                    yield Bench(job.order, job.ticket, folder, log, self._queue, gpu, end)
        except TimeoutError:
            raise Crashed(
                f"the worker was stopped after {format_duration(timeout)}. "
                "Raise workers.timeout if the model needs longer"
            ) from None
        except OSError as error:
            where = f" ({error.filename})" if error.filename else ""
            raise TryLater(f"cannot write the engine: {error.strerror}{where}") from None


def _need_to_build(order: Order) -> Need:
    size = order.model.size
    if not order.backend.times_tactics:
        return Need(capacity.host_memory(size))
    on_gpu = capacity.gpu_memory(size, order.recipe.settings.workspace)
    return Need(capacity.host_memory(size), order.target.gpu_ids, on_gpu)
