"""The steps of a build: convert, compile, verify."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from msgspec import structs

from trtd.backends.base import HEADER_BYTES
from trtd.base.concurrency import in_thread
from trtd.base.logs import log
from trtd.base.text import timestamp
from trtd.builds.capacity import builder_memory
from trtd.builds.context import JobContext
from trtd.builds.figures import with_latency, with_memory
from trtd.builds.interface_notes import interface_notes
from trtd.builds.timing_cache import TimingCache
from trtd.host.contention import Contention
from trtd.launcher.child import Copy
from trtd.launcher.errors import Crashed, GraphRejected, JobError, TryLater
from trtd.recipes import passes
from trtd.recipes.recipe import Recipe
from trtd.runtime import protocol
from trtd.store.entries import Entries, Entry, Verdict
from trtd.store.manifest import Binding, BuiltWith, Manifest, Repair

CONTENDED = "built while another process used the GPU, so its kernels may not be the fastest"
STARVED = "tactics were skipped for lack of GPU memory, so it may be slower than it could be"
_NARROW = "Leave that shape out of the profile."


@dataclass(frozen=True)
class Graph:
    """What the builder is given."""

    path: str
    copy_in: Copy | None = None  # Unless it is in the job's folder already.
    is_converted: bool = False
    repaired: str | None = None  # The graph after its repair, before any change of precision.
    notes: tuple[str, ...] = ()
    repair_notes: tuple[str, ...] = ()
    repairs: tuple[Repair, ...] = ()
    refused_operators: tuple[str, ...] = ()
    keep_fp32: tuple[str, ...] | None = None  # What it was converted with, if not the recipe's.
    kept_fp32: tuple[str, ...] = ()  # As in the manifest, as are the next two.
    kept_in_fallback: tuple[str, ...] = ()
    search_seconds: float | None = None
    verdict: Verdict | None = None  # If it has been checked against the original already.

    @classmethod
    def of(cls, context: JobContext, converted: Entry | None) -> "Graph":
        if not converted:
            return cls(context.snapshot_path, context.snapshot)
        copy_in = partial(context.copy_in, converted)
        return cls(context.path_of(converted), copy_in, True, notes=converted.manifest.notes)

    async def file(self) -> str:
        if self.copy_in:
            await self.copy_in()
        return self.path


async def convert(context: JobContext, recipe: Recipe, entries: Entries) -> Entry:
    """The converted graph is an entry with a key of its own, so that it is made only once."""
    if stored := await in_thread(entries.newest_intact, recipe.key):
        return stored
    began, names = time.monotonic(), list(passes.revisions_in(recipe))
    notes = await run_passes(context, recipe, names, context.snapshot_path)
    draft = structs.replace(_draft(recipe, "onnx", "model.onnx", began), notes=tuple(notes))
    return await in_thread(entries.commit, context.folder / protocol.OUT, draft)


async def convert_in_job(context: JobContext, graph: Graph, keep_fp32: Sequence[str]) -> Graph:
    """For a graph that only this job has: a repaired one, or one with nodes kept higher."""
    recipe = context.spec.recipe
    names = list(passes.revisions_in(recipe))
    names = names[-1:] if graph.repaired else names  # A repair follows all but the precision's.
    settings = structs.replace(recipe.settings, keep_fp32=tuple(keep_fp32))
    source = graph.repaired or await context.snapshot()
    recipe = structs.replace(recipe, settings=settings)
    notes = await run_passes(context, recipe, names, source, graph.kept_in_fallback)
    return replace(
        graph,
        path=context.keep_output("converted") + "/model.onnx",
        copy_in=None,
        is_converted=True,
        notes=tuple(notes),
        keep_fp32=tuple(keep_fp32),
    )


async def run_passes(
    context: JobContext,
    recipe: Recipe,
    names: list[str],
    model: str,
    kept_in_fallback: Sequence[str] = (),
) -> list[str]:
    """Leaves the graph in the job's `out` folder, and returns notes on it."""
    request = {
        "recipe": recipe.with_defaults(),
        "passes": names,
        "model": model,
        "calibration": await context.snapshot_data(context.spec.calibration),
        "kept_in_fallback": kept_in_fallback,
    }
    context.empty_folder(protocol.OUT)
    context.heading(f"convert to {recipe.settings.precision}, with the passes {', '.join(names)}")
    return await context.own_child().run("convert", request, list[str], meanwhile=context.snapshot)


async def compile_engine(
    context: JobContext, graph: Graph, timings: TimingCache | None, retune: bool
) -> Manifest:
    """Leaves the engine in the job's `out` folder."""
    spec, recipe, began = context.spec, context.spec.recipe, time.monotonic()
    context.empty_folder(protocol.OUT)
    saved = await timings.read() if timings and not retune else b""
    if timings:
        (context.folder / protocol.TIMINGS_IN).write_bytes(saved)
    context.heading(f"build with {recipe.backend} {recipe.library}")
    request = {
        "recipe": recipe.with_defaults(),
        "model": graph.path,
        "plugins": context.plugins(),
        "gpu_memory": builder_memory(context.gpu, spec.model.size, recipe.settings.workspace),
    }
    async with Contention(context.gpu, context.queue.read_gpus) as contention:
        made = await context.target_child().run(
            "build", request, protocol.BuildResult, meanwhile=graph.copy_in
        )
    if false_range := made["false_range"]:  # The builder only warns of it.
        cause = f"TensorRT cannot run it at every shape of its profile: {false_range}"
        raise GraphRejected({"cause": cause, "hint": _NARROW, "faults": []})

    draft = with_memory(_draft(recipe, spec.backend.kind, spec.backend.main, began), made)
    warnings = [STARVED] * made["starved"] + [CONTENDED] * contention.was_seen
    if timings:
        await _keep_timings(context, timings, saved, made, retune, trusted=not warnings)
    manifest = structs.replace(
        draft,
        inputs=tuple(_binding(binding, recipe) for binding in made["inputs"]),
        outputs=tuple(_binding(binding, None) for binding in made["outputs"]),
        batchable=made["batchable"],
        metadata=spec.model.info.metadata,
        built_with=BuiltWith(spec.target.driver, spec.target.gpu_name),
        notes=(*spec.engine_notes, *graph.repair_notes, *graph.notes, *warnings, *contention.notes),
        do_not_share=next(iter(warnings), None),
        repairs=graph.repairs,
        refused_operators=graph.refused_operators,
        kept_fp32=graph.kept_fp32,
        kept_in_fallback=graph.kept_in_fallback,
        search_seconds=graph.search_seconds,
    )
    # In the manifest too, which is all that a consumer reads.
    return structs.replace(manifest, notes=(*manifest.notes, *interface_notes(spec, manifest)))


async def verify(context: JobContext, draft: Manifest) -> Manifest:
    """Check as much of the fresh engine as this host can, just now."""
    spec, engine = context.spec, f"{protocol.OUT}/{draft.main}"
    with (context.folder / engine).open("rb") as file:
        header, size = file.read(HEADER_BYTES), file.seek(0, 2)
    if fault := spec.backend.header_fault(header, size, spec.recipe):
        raise Crashed(f"the builder wrote a bad engine: {fault}")
    if not spec.runs_here:
        return draft
    context.heading("load and run")
    try:
        found = await context.run_engine(engine, "bounds")
    except TryLater as error:
        # It is too costly to lose. It is stored, and a check must run it before it is published.
        log.warning("the engine was not run yet", model=spec.label, error=str(error))
        return draft
    device = spec.target.gpu_name if spec.backend.uses_gpu else "the CPU"
    draft = with_latency(draft, found, device or "a GPU")
    return structs.replace(draft, verified=found["verified"], notes=(*draft.notes, *found["notes"]))


async def _keep_timings(
    context: JobContext,
    timings: TimingCache,
    saved: bytes,
    made: protocol.BuildResult,
    retune: bool,
    trusted: bool,
) -> None:
    try:
        if made["timings_refused"]:
            await timings.set_aside(saved)
            saved = b""
        if trusted:
            fresh = await in_thread((context.folder / protocol.TIMINGS_OUT).read_bytes)
            await timings.merge(context.target_child(), fresh, grown_from=saved, prefer=retune)
    except (JobError, OSError) as error:  # The engine is good, and too costly to lose over this.
        log.warning("timings were not saved", path=str(timings.path), error=str(error))


def _draft(recipe: Recipe, kind: str, main: str, began: float) -> Manifest:
    return Manifest(
        key=recipe.key,
        recipe=recipe,
        kind=kind,
        main=main,
        built_at=timestamp(),
        build_seconds=round(time.monotonic() - began, 3),
    )


def _binding(binding: protocol.Binding, recipe: Recipe | None) -> Binding:
    name = binding["name"]
    return Binding(
        name,
        binding["dtype"],
        tuple(binding["shape"]),
        binding["is_shape_tensor"],
        recipe.shapes.get(name) if recipe else None,
        recipe.values.get(name) if recipe else None,
    )
