"""The steps that need the target's library: compiling an engine, and running it."""

import contextlib
import time
from typing import Literal, TypeVar

from msgspec import structs

from trtd.backends import backend_named
from trtd.backends.base import HEADER_BYTES
from trtd.base.concurrency import in_thread
from trtd.base.logs import log
from trtd.builds.capacity import builder_memory
from trtd.builds.graphs import Graph
from trtd.builds.interface_notes import interface_notes
from trtd.builds.runner import BuildTurn, TargetStep
from trtd.builds.timing_cache import TimingCache
from trtd.host.contention import Contention
from trtd.launcher.errors import Crashed, GraphRejected, JobError, TryLater
from trtd.recipes.recipe import Recipe
from trtd.runtime import protocol
from trtd.store.entries import Entry
from trtd.store.manifest import Binding, BuiltWith, Latency, Manifest, Memory, PlanProfile, draft_of

R = TypeVar("R")

CONTENDED = "built while another process used the GPU, so its kernels may not be the fastest"
STARVED = "tactics were skipped for lack of GPU memory, so it may be slower than it could be"
_NARROW = "Leave that shape out of the profile."


async def compile_graph(turn: BuildTurn, graph: Graph, retune: bool) -> Manifest:
    """Leaves the engine in the job's `out` folder."""
    spec, recipe, began = turn.spec, turn.spec.recipe, time.monotonic()
    turn.empty_folder(protocol.OUT)
    timings, saved = None, b""
    if spec.backend.times_tactics:
        compatibility = recipe.settings.hardware_compatibility
        timings = TimingCache(turn.runner.layout.tuning, spec.target, compatibility)
        saved = b"" if retune else await timings.read()
        (turn.folder / protocol.TIMINGS_IN).write_bytes(saved)
    step = _builder_step(turn, "build", graph.path, protocol.BuildResult)
    async with Contention(turn.gpu, turn.runner.queue.read_gpus) as contention:
        made = await turn.run_in_target(step)
    if false_range := made["false_range"]:  # The builder only warns of it.
        cause = f"TensorRT cannot run it at every shape of its profile: {false_range}"
        raise GraphRejected({"cause": cause, "hint": _NARROW, "faults": []})

    draft = _with_memory(draft_of(recipe, spec.backend.kind, spec.backend.main, began), made)
    warnings = [STARVED] * made["starved"] + [CONTENDED] * contention.was_seen
    if timings:
        await _keep_timings(turn, timings, saved, made, retune, trusted=not warnings)
    return structs.replace(
        draft,
        inputs=tuple(_binding(binding, recipe) for binding in made["inputs"]),
        outputs=tuple(_binding(binding, None) for binding in made["outputs"]),
        kernels=made["kernels"],
        fused_attention=made["fused_attention"],
        batchable=made["batchable"],
        metadata=spec.model.info.metadata,
        built_with=BuiltWith(spec.target.driver, spec.target.gpu_name),
        notes=(*warnings, *contention.notes),
        do_not_share=next(iter(warnings), None),
    )


async def try_parser(turn: BuildTurn, graph: str) -> None:
    """Raises what the build would, so that no long work is spent on a graph that needs a repair."""
    if not turn.spec.backend.parses_everything:
        await turn.run_in_target(_builder_step(turn, "try_parser", graph, object))


def _builder_step(
    turn: BuildTurn, task: protocol.Task, graph: str, answer: type[R]
) -> TargetStep[R]:
    spec, recipe = turn.spec, turn.spec.recipe
    request = protocol.BuildRequest(
        recipe=recipe.with_defaults(),
        model=turn.for_target(graph),
        plugins=spec.plugin_files,
        gpu_memory=builder_memory(turn.gpu, spec.model.size, recipe.settings.workspace),
    )
    heading = f"{'build' if task == 'build' else 'parse'} with {recipe.backend} {recipe.library}"
    may_share = spec.backend.builds_without_gpu(recipe) and not recipe.plugins
    return TargetStep(task, request, answer, heading, may_share_a_worker=may_share, parses=graph)


def described(turn: BuildTurn, draft: Manifest, graph: Graph) -> Manifest:
    """With what was done to its graph. A consumer reads nothing but the manifest."""
    spec, source = turn.spec, graph.source
    notes = (*spec.engine_notes, *source.notes, *graph.notes, *draft.notes)
    draft = structs.replace(
        draft,
        repairs=source.repairs,
        refused_operators=tuple(source.rewriting.refused) if source.rewriting else (),
        kept_fp32=graph.kept_fp32,
        kept_in_fallback=graph.kept_in_fallback,
        rest_in_fp32=graph.rest_in_fp32,
        search_seconds=graph.search_seconds,
    )
    return structs.replace(draft, notes=(*notes, *interface_notes(spec, draft)))


async def verify(turn: BuildTurn, draft: Manifest) -> Manifest:
    """Check as much of the engine in the job's `out` folder as this host can, just now."""
    spec, engine = turn.spec, f"{protocol.OUT}/{draft.main}"
    with (turn.folder / engine).open("rb") as file:
        header, size = file.read(HEADER_BYTES), file.seek(0, 2)
    if fault := spec.backend.header_fault(header, size, spec.recipe):
        raise Crashed(f"the builder wrote a bad engine: {fault}")
    if not spec.runs_here:
        return draft
    turn.heading("load and run")
    try:
        found = await run(turn, engine, "bounds")
    except TryLater as error:
        # It is too costly to lose. It is stored, and a check must run it before it is published.
        log.warning("the engine was not run yet", model=spec.label, error=str(error))
        return draft
    device = spec.target.gpu_name if spec.backend.uses_gpu else "the CPU"
    draft = _with_latency(draft, found, device or "a GPU")
    return structs.replace(draft, verified=found["verified"], notes=(*draft.notes, *found["notes"]))


async def run(
    turn: BuildTurn, engine: str, on: Literal["nothing", "bounds", "samples"], profile: str = ""
) -> protocol.RunResult:
    """`profile` is the one of a combined plan that the samples are for."""
    spec = turn.spec
    assert spec.target.library
    request = protocol.RunRequest(
        recipe=spec.recipe.for_profile(profile).with_defaults(),
        library=spec.target.library.version,
        engine=engine,
        plugins=spec.plugin_files,
        run=on,
        runtime_cache=protocol.RUNTIME_CACHE,
    )
    step = TargetStep("run_engine", request, protocol.RunResult, needs_gpu=True)
    return await turn.run_in_target(step)


async def keep_runtime_cache(turn: BuildTurn, entry: Entry) -> None:
    made, gpu = turn.folder / protocol.RUNTIME_CACHE, turn.spec.target.gpu_name
    if gpu and made.exists():
        with contextlib.suppress(OSError):  # Without it, only the first load is slower.
            await in_thread(turn.runner.entries.save_runtime_cache, entry, gpu, made)


async def _keep_timings(
    turn: BuildTurn,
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
            fresh = await in_thread((turn.folder / protocol.TIMINGS_OUT).read_bytes)
            await timings.merge(turn.target_child(), fresh, grown_from=saved, prefer=retune)
    except (JobError, OSError) as error:  # The engine is good, and too costly to lose over this.
        log.warning("timings were not saved", path=str(timings.path), error=str(error))


def _binding(binding: protocol.Binding, recipe: Recipe | None) -> Binding:
    name = binding["name"]
    is_plan = recipe and not backend_named(recipe.backend).parses_everything
    is_free = is_plan and not binding["is_shape_tensor"]
    return Binding(
        name,
        binding["dtype"],
        tuple(binding["shape"]),
        binding["is_shape_tensor"],
        recipe.shapes.get(name) if recipe else None,
        recipe.values.get(name) if recipe and not is_free else None,
    )


def _with_memory(draft: Manifest, made: protocol.BuildResult) -> Manifest:
    weights, activations, ranges = made["weights"], made["activations"], draft.recipe.profiles
    # The log names no profile, so its figures can be told apart only by their order.
    each = activations if len(activations) == len(ranges) else [None] * len(ranges)
    profiles = (
        PlanProfile(profile.name, index, profile.shapes, profile.values, each[index])
        for index, profile in enumerate(ranges)
    )
    memory = Memory(weights, max(activations, default=None))
    return structs.replace(draft, memory=memory, profiles=tuple(profiles))


def _with_latency(draft: Manifest, found: protocol.RunResult, device: str) -> Manifest:
    if not (latencies := [Latency(each, device) for each in found["milliseconds"]]):
        return draft
    profiles = (structs.replace(each, latency=latencies[each.index]) for each in draft.profiles)
    return structs.replace(draft, latency=latencies[0], profiles=tuple(profiles))
