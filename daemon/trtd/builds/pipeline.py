"""The kinds of job: build an engine, adopt another host's, check one's accuracy, load one."""

import asyncio
import contextlib
import functools
import shutil
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import Literal

from msgspec import structs

from trtd.base import runtime_cache
from trtd.base.concurrency import in_thread, stop_task
from trtd.builds import accuracy, capacity, engines, graphs, partitions, weights
from trtd.builds.capacity import ResourceRequest
from trtd.builds.graphs import Graph, Repairs, Source
from trtd.builds.job_status import Phase
from trtd.builds.runner import BuildTurn, Job, Runner
from trtd.builds.spec import BuildSpec, host_check
from trtd.compiler.steps import Save
from trtd.launcher.errors import Crashed, Faulted, JobError, Rejected
from trtd.recipes.settings import came_quantised
from trtd.runtime import protocol
from trtd.store.entries import Entry, Verdict
from trtd.store.manifest import Manifest

# Checking an engine from another host takes no build turn, so it needs a limit of its own.
ADOPTIONS_AT_ONCE = 4
# How far a load test goes. Only an entry of the job's own model can be compared.
Depth = Literal["load", "run", "compare"]
_NO_BUILD = ResourceRequest(is_build=False)


class Pipeline:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._entries = runner.entries
        self._adopting = asyncio.Semaphore(ADOPTIONS_AT_ONCE)

    async def build(self, job: Job, on_start: Callable[[], None] = lambda: None) -> Entry:
        on_start = functools.cache(on_start)  # Called once, though there may be two turns.
        await self._convert_before_gpu(job, on_start)
        async with self._runner.turn(job, _resources_to_build(job.spec)) as turn:
            on_start()
            spec, began = turn.spec, time.monotonic()
            if spec.recipe.partition:
                await weights.check(turn)
                return await partitions.cut(turn)

            async with weights.checked(turn):
                repairs = Repairs(turn)
                source = await repairs.first()
                while True:
                    try:
                        draft, graph = await _compile_source(turn, source, job.retune)
                    except (Rejected, Faulted) as failure:
                        source = await repairs.after(failure)
                        continue
                    if source.awaits_proof:
                        source = await repairs.proved()
                    if source.path == graph.source.path:
                        graph = replace(graph, source=source)
                        break
            if source.repairs:
                draft = structs.replace(draft, build_seconds=round(time.monotonic() - began, 3))

            entry, verdict = await self._store(turn, draft, graph)
            better = entry
            if verdict and verdict.error and await accuracy.blames_fallback(turn, graph):
                plain = await graphs.without_fallback(turn, graph.source, verdict.error)
                better, of_better = await self._store(
                    turn, *await _compile_cured(turn, plain, False)
                )
                if of_better:
                    await self._save(spec, better, of_better)
            if verdict:  # A failure is saved last, since the slots that see it give up this job.
                await self._save(spec, entry, verdict)
            return better

    async def _store(
        self, turn: BuildTurn, draft: Manifest, graph: Graph
    ) -> tuple[Entry, Verdict | None]:
        """Commits the engine that was just compiled, and puts it to the gate."""
        draft = await engines.verify(turn, engines.described(turn, draft, graph))
        turn.status.report(Phase.STORING, 1.0)
        entry = await in_thread(self._entries.commit, turn.folder / protocol.OUT, draft)
        # In the same turn, or it would queue behind other builds. If it cannot finish, the
        # entry has no verdict and gets a job of its own.
        if turn.spec.gate and (draft.verified != "header" or not turn.spec.runs_here):
            with contextlib.suppress(JobError):
                verdict = await accuracy.gate(turn, entry, graph)
                await engines.keep_runtime_cache(turn, entry)
                return entry, verdict
        return entry, None

    async def adopt(self, job: Job, files: Path, manifest: Manifest) -> Entry:
        """Check and store what another host built. `files` is a folder under the jobs folder."""
        backend = job.spec.backend
        if (manifest.kind, manifest.main) != (backend.kind, backend.main):
            raise Rejected(f"it is not the kind of entry that {backend.name} makes")
        async with self._adopting, self._runner.turn(job, _NO_BUILD) as turn:
            out = await in_thread(files.rename, turn.folder / protocol.OUT)
            await engines.verify(turn, manifest)
            job.status.report(Phase.STORING, 1.0)
            return await in_thread(self._entries.commit, out, manifest)

    async def check(self, job: Job, entry: Entry, rebuild: Callable[[], Awaitable[Entry]]) -> Entry:
        """Returns `entry`, or the one that was built to cure what the check found."""
        await self._convert_before_gpu(job, lambda: None)
        async with self._runner.turn(job, _resources_to_build(job.spec)) as turn:
            if not (verdict := await _failure_to_run(turn, entry)):
                graph = await graphs.built_from(turn, entry.manifest)
                verdict = await accuracy.gate(turn, entry, graph)
                verdict = await accuracy.with_search(turn, graph, verdict)
                await engines.keep_runtime_cache(turn, entry)
        # The failure is saved last, since the slots that see it give up this job.
        better = await rebuild() if verdict.cure else entry
        await self._save(turn.spec, entry, verdict)
        return better

    async def save_graph(
        self, job: Job, entry: Entry, name: str, deliver: Callable[[Path], object]
    ) -> None:
        """Call `deliver`, in a thread, with a folder that holds the entry's graph as `name`."""
        async with self._runner.turn(job, _NO_BUILD) as turn:
            graph = await graphs.built_from(turn, entry.manifest)
            await turn.take(Save(model=graph.path, name=name), out := turn.folder / protocol.OUT)
            await in_thread(deliver, out)

    async def load(self, job: Job, entry: Entry, depth: Depth) -> Verdict:
        """A verdict with an error means that the engine itself is at fault."""
        spec = replace(job.spec, recipe=entry.manifest.recipe)
        resources = ResourceRequest(
            gpus=spec.target.gpu_ids,
            gpu_memory=capacity.gpu_memory(entry.size, workspace=0),
            is_build=False,
            waits_for_memory=False,
        )
        async with self._runner.turn(Job(spec, job.status), resources) as turn:
            turn.heading("load test")
            if cache := runtime_cache.found(entry.folder, spec.target.gpu_name):
                await in_thread(shutil.copyfile, cache, turn.folder / protocol.RUNTIME_CACHE)
            runs = depth != "load" or spec.backend.compiles_on_load
            engine = turn.stored(entry.main)
            try:
                found = await engines.run(turn, engine, "bounds" if runs else "nothing")
            except Rejected as refusal:
                return Verdict(error=str(refusal))
            if depth == "compare" and (verdict := await self._found_wrong(turn, entry)):
                return verdict
            if not found["had_cache"]:
                await engines.keep_runtime_cache(turn, entry)
        return Verdict()

    async def _found_wrong(self, turn: BuildTurn, entry: Entry) -> Verdict | None:
        if not (gate := turn.spec.gate) or not self._entries.verdict(entry.id, gate.id):
            return None  # The gate comes next anyway.
        try:
            graph = await graphs.built_from(turn, entry.manifest)
            verdict = await accuracy.gate(turn, entry, graph)
        except Rejected:  # A fault of the model's is the gate's to report.
            return None
        return verdict if verdict.fails_here else None

    async def _convert_before_gpu(self, job: Job, on_start: Callable[[], None]) -> None:
        """Passes need no GPU, so they get a turn of their own if the build will take one."""
        recipe, resources = job.spec.recipe.conversion(), _resources_to_build(job.spec)
        if job.spec.recipe.settings.dynamic_batch:  # Its passes follow its repair.
            return
        if recipe and resources.gpus and not any(self._entries.good(recipe.key)):
            async with self._runner.turn(job, ResourceRequest(resources.memory)) as turn:
                on_start()
                with contextlib.suppress(Rejected):  # The build meets it again, and answers it.
                    await graphs.converted(turn, graphs.original(turn))
            job.status.report("waiting for the GPU")

    async def _save(self, spec: BuildSpec, entry: Entry, verdict: Verdict) -> None:
        assert spec.gate
        save = functools.partial(self._entries.save_verdict, entry.id)
        if spec.gate.gpu:  # This one outlasts the model and its settings.
            of_host = Verdict(verdict.error, fails_here=True) if verdict.fails_here else Verdict()
            await in_thread(save, host_check(spec.target), of_host)
        await in_thread(save, spec.gate.id, structs.replace(verdict, without_gpu=not spec.gate.gpu))


async def _compile_source(turn: BuildTurn, source: Source, retune: bool) -> tuple[Manifest, Graph]:
    spec = turn.spec
    # Most such models need a repair, which would waste their conversion and its check.
    is_doubtful = spec.recipe.conversion() and came_quantised(spec.model.info)
    if is_doubtful and not source.repairs:
        await engines.try_parser(turn, await graphs.prepared(turn))
    try:
        return await _compile_cured(turn, await graphs.converted(turn, source), retune)
    except (Rejected, Crashed) as failure:
        if not spec.recipe.settings.may_drop_fallback:
            raise
        fault = str(failure)
    await engines.try_parser(turn, source.path if source.repairs else await graphs.prepared(turn))
    return await _compile_cured(turn, await graphs.without_fallback(turn, source, fault), retune)


async def _compile_cured(turn: BuildTurn, graph: Graph, retune: bool) -> tuple[Manifest, Graph]:
    """Compiles the graph, or its cure if the accuracy gate finds that it needs one."""
    turn.raise_if_unparsable(graph.path)
    if accuracy.may_need_cure(turn, graph):
        if draft := await _compile_while_checking(turn, graph, retune):
            return draft, graph
        graph = await accuracy.cured(turn, graph)
    return await engines.compile_graph(turn, graph, retune), graph


async def _compile_while_checking(turn: BuildTurn, graph: Graph, retune: bool) -> Manifest | None:
    """Most graphs pass, so a host with room to spare does not wait for the check to say so."""
    first, *others = graphs.profiles_of(turn.spec.recipe)
    resources = ResourceRequest(capacity.host_memory(turn.model.size))
    compiling = None
    try:
        with turn.runner.queue.spare_turn(turn.status, resources) as has_turn:
            if not has_turn or others:
                return None
            compiling = asyncio.ensure_future(engines.compile_graph(turn, graph, retune))
            compiling.add_done_callback(lambda _: turn.status.report("checking accuracy"))
            found = await accuracy.try_check(turn, graph, first, headroom=True)
        return None if found.error else await compiling
    finally:
        if compiling:
            await stop_task(compiling)


async def _failure_to_run(turn: BuildTurn, entry: Entry) -> Verdict | None:
    """A stored engine may have been built on another GPU, or with none."""
    if turn.spec.runs_here:
        turn.heading("load and run")
        try:
            await engines.run(turn, turn.stored(entry.main), "bounds")
        except Rejected as refusal:
            return Verdict(error=str(refusal), fails_here=True)
    return None


def _resources_to_build(spec: BuildSpec) -> ResourceRequest:
    size = spec.model.size
    if not spec.backend.times_tactics:
        return ResourceRequest(capacity.host_memory(size))
    on_gpu = capacity.gpu_memory(size, spec.recipe.settings.workspace)
    return ResourceRequest(capacity.host_memory(size), spec.target.gpu_ids, on_gpu)
