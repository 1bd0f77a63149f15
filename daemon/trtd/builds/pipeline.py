"""The kinds of job: build an engine, adopt another host's, check one's accuracy, load one."""

import asyncio
import contextlib
import functools
import shutil
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path

from trtd.base import runtime_cache
from trtd.base.concurrency import in_thread
from trtd.builds import capacity, checked_build, gating, partitioning, repairing, steps
from trtd.builds.capacity import ResourceRequest
from trtd.builds.context import JobContext
from trtd.builds.job_status import JobStatus, Phase
from trtd.builds.queue import Queue
from trtd.builds.spec import BuildSpec
from trtd.builds.steps import Graph
from trtd.builds.timing_cache import TimingCache
from trtd.config.units import format_duration
from trtd.launcher.errors import Crashed, JobError, Rejected, TryLater
from trtd.launcher.folders import job_folder
from trtd.recipes.gates import Gate
from trtd.runtime import protocol
from trtd.store.entries import Entries, Entry, Verdict
from trtd.store.layout import Layout
from trtd.store.manifest import Manifest

# Checking an engine from another host takes no build turn, so it needs a limit of its own.
ADOPTIONS_AT_ONCE = 4


@dataclass(eq=False)
class Job:
    spec: BuildSpec  # Replaced while the job waits, if its model is renamed.
    status: JobStatus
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
        on_start = functools.cache(on_start)  # Called once, though there may be two turns.
        await self._convert_before_gpu(job, on_start)
        async with self._context(job, _resources_to_build(job.spec)) as context:
            on_start()
            if context.spec.recipe.partition:
                return await partitioning.cut(context, self._entries)
            spec, timings = context.spec, None
            if spec.backend.times_tactics:
                compatibility = spec.recipe.settings.hardware_compatibility
                timings = TimingCache(self._layout.tuning, spec.target, compatibility)

            async def compile_engine(graph: Graph) -> Manifest:
                return await steps.compile_engine(context, graph, timings, job.retune)

            checked = functools.partial(checked_build.build, context, self._entries, compile_engine)
            unrepaired = functools.partial(self._unrepaired, context)
            draft, graph = await repairing.build(context, unrepaired, checked)
            draft = await steps.verify(context, draft)
            job.status.report(Phase.STORING, 1.0)
            entry = await in_thread(self._entries.commit, context.folder / protocol.OUT, draft)
            # In the same turn, or it would queue behind other builds. If it cannot finish, the
            # entry has no verdict and gets a job of its own.
            with contextlib.suppress(JobError):
                if spec.gate and (draft.verified != "header" or not spec.runs_here):
                    verdict = await gating.gate(context, entry, graph)
                    await self._keep_runtime_cache(context, entry)
                    await self._save(spec.gate, entry, verdict)
            return entry

    async def adopt(self, job: Job, files: Path, manifest: Manifest) -> Entry:
        """Check and store what another host built. `files` is a folder under the jobs folder."""
        backend = job.spec.backend
        if (manifest.kind, manifest.main) != (backend.kind, backend.main):
            raise Rejected(f"it is not the kind of entry that {backend.name} makes")
        async with self._adopting, self._context(job, ResourceRequest(is_build=False)) as context:
            out = await in_thread(files.rename, context.folder / protocol.OUT)
            await steps.verify(context, manifest)
            job.status.report(Phase.STORING, 1.0)
            return await in_thread(self._entries.commit, out, manifest)

    async def check(self, job: Job, entry: Entry, rebuild: Callable[[], Awaitable[Entry]]) -> Entry:
        """Returns `entry`, or the one that was built to cure what the check found."""
        await self._convert_before_gpu(job, lambda: None)
        async with self._context(job, _resources_to_build(job.spec)) as context:
            verdict = await _run_bounds(context, entry)
            if not verdict.error:
                graph = await self._graph_of(context, entry)
                verdict = await gating.gate_again(context, entry, graph, self._entries)
                await self._keep_runtime_cache(context, entry)
        assert context.spec.gate
        # The failure is saved last, since the slots that see it give up this job.
        better = await rebuild() if verdict.cure else entry
        await self._save(context.spec.gate, entry, verdict)
        return better

    async def save_graph(
        self, job: Job, entry: Entry, name: str, deliver: Callable[[Path], object]
    ) -> None:
        """Call `deliver`, in a thread, with a folder that holds the entry's graph as `name`."""
        async with self._context(job, ResourceRequest(is_build=False)) as context:
            graph = await self._graph_of(context, entry)
            request = protocol.SaveRequest(model=await graph.file(), name=name)
            out = context.empty_folder(protocol.OUT)
            await context.own_child().run("save_graph", request, type(None))
            await in_thread(deliver, out)

    async def load(self, job: Job, entry: Entry) -> Verdict:
        """A verdict with an error means that the engine itself is at fault."""
        spec = job.spec
        resources = ResourceRequest(
            gpus=spec.target.gpu_ids,
            gpu_memory=capacity.gpu_memory(entry.size, workspace=0),
            is_build=False,
            waits_for_memory=False,
        )
        async with self._context(job, resources) as context:
            context.spec = replace(context.spec, recipe=entry.manifest.recipe)
            context.heading("load test")
            if cache := runtime_cache.found(entry.folder, spec.target.gpu_name):
                await in_thread(shutil.copyfile, cache, context.folder / protocol.RUNTIME_CACHE)
            engine = await context.copy_in(entry)
            try:
                found = await context.run_engine(
                    engine, "bounds" if spec.backend.compiles_on_load else "nothing"
                )
            except Rejected as refusal:
                return Verdict(error=str(refusal))
            if not found["had_cache"]:
                await self._keep_runtime_cache(context, entry)
        return Verdict()

    async def _convert_before_gpu(self, job: Job, on_start: Callable[[], None]) -> None:
        """Passes need no GPU, so they get a turn of their own if the build will take one."""
        recipe, resources = job.spec.recipe.conversion(), _resources_to_build(job.spec)
        if job.spec.recipe.settings.dynamic_batch:  # Its passes follow its repair.
            return
        if recipe and resources.gpus and not any(self._entries.good(recipe.key)):
            async with self._context(job, ResourceRequest(resources.memory)) as context:
                on_start()
                try:
                    await self._converted(context)
                except Rejected:  # The build meets it again, and then tries a repair.
                    if not job.spec.recipe.settings.repair or job.spec.backend.parses_everything:
                        raise
            job.status.report("waiting for the GPU")

    async def _unrepaired(self, context: JobContext) -> Graph:
        return Graph.of(context, await self._converted(context))

    async def _graph_of(self, context: JobContext, entry: Entry) -> Graph:
        if entry.manifest.repairs:
            graph = await repairing.repeat(context, entry.manifest)
        else:
            graph = await self._unrepaired(context)
        kept = entry.manifest.kept_fp32, entry.manifest.kept_in_fallback
        return await gating.keeping(context, graph, *kept)

    async def _converted(self, context: JobContext) -> Entry | None:
        if not (recipe := context.spec.recipe.conversion()):
            return None
        context.status.report("waiting for the converted graph")
        async with self._converting.setdefault(recipe.key, asyncio.Lock()):
            return await steps.convert(context, recipe, self._entries)

    async def _keep_runtime_cache(self, context: JobContext, entry: Entry) -> None:
        made, gpu = context.folder / protocol.RUNTIME_CACHE, context.spec.target.gpu_name
        if gpu and made.exists():
            with contextlib.suppress(OSError):  # Without it, only the first load is slower.
                await in_thread(self._entries.save_runtime_cache, entry, gpu, made)

    async def _save(self, gate: Gate, entry: Entry, verdict: Verdict) -> None:
        await in_thread(self._entries.save_verdict, entry.id, gate.id, verdict)

    @contextlib.asynccontextmanager
    async def _context(self, job: Job, resources: ResourceRequest) -> AsyncIterator[JobContext]:
        timeout = self.timeout
        try:
            async with self._queue.allocate(job.status, resources) as gpu:
                timeout = self.timeout  # A reload may have changed it while the job waited.
                async with job_folder(self._layout.jobs) as folder, asyncio.timeout(timeout) as end:
                    log = self._layout.log(job.spec.key)
                    yield JobContext(
                        job.spec, job.status, folder, log, self._queue, gpu, end, timeout
                    )
        except TimeoutError:
            raise Crashed(
                f"the worker was stopped after {format_duration(timeout)}. "
                "Raise workers.timeout if the model needs longer"
            ) from None
        except OSError as error:
            where = f" ({error.filename})" if error.filename else ""
            raise TryLater(f"cannot write the engine: {error.strerror}{where}") from None


async def _run_bounds(context: JobContext, entry: Entry) -> Verdict:
    """A stored engine may have been built on another GPU, or with none."""
    if context.spec.runs_here:
        context.heading("load and run")
        try:
            await context.run_engine(await context.copy_in(entry), "bounds")
        except Rejected as refusal:
            return Verdict(error=str(refusal), does_not_run=True)
    return Verdict()


def _resources_to_build(spec: BuildSpec) -> ResourceRequest:
    size = spec.model.size
    if not spec.backend.times_tactics:
        return ResourceRequest(capacity.host_memory(size))
    on_gpu = capacity.gpu_memory(size, spec.recipe.settings.workspace)
    return ResourceRequest(capacity.host_memory(size), spec.target.gpu_ids, on_gpu)
