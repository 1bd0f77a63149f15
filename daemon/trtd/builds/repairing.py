"""Builds a graph as it is and, if the builder refuses it, as repaired and proved."""

import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress

import msgspec
from msgspec import structs

from trtd.builds import refusals, steps
from trtd.builds.context import JobContext
from trtd.builds.steps import Graph
from trtd.launcher.errors import Crashed, Faulted, GraphRejected, Rejected
from trtd.recipes import passes
from trtd.runtime import protocol
from trtd.store.manifest import Manifest, Repair

# Also returns the graph that the builder was given in the end.
Compile = Callable[[Graph], Awaitable[tuple[Manifest, Graph]]]

# A parser stops at the first node that it cannot import, so each repair may reveal another.
MOST_REPAIRS = 4
# Nearly any graph gets these, so they are no sign that anything was wrong with it.
_ROUTINE = ("opset", "constants")


async def build(
    context: JobContext, unrepaired: Callable[[], Awaitable[Graph]], compile_engine: Compile
) -> tuple[Manifest, Graph]:
    """Leaves the engine in the job's `out` folder."""
    spec, began = context.spec, time.monotonic()
    settings = spec.recipe.settings
    if settings.dynamic_batch:
        return await _build_repaired(context, compile_engine, None, began)
    first = None
    try:
        graph = await unrepaired()
    except Rejected:
        # The pass for a precision does not know fused operators, but may know their repair.
        converts = settings.precision in passes.revisions_in(spec.recipe)
        if settings.repair and converts and not spec.backend.parses_everything:
            with suppress(Rejected):
                first = await _repair(context)
        if not first or not _replaces_nodes(first):
            raise
        return await _build_repaired(context, compile_engine, None, began, first)
    try:
        return await compile_engine(graph)
    except GraphRejected as rejection:
        refusal = rejection.refusal
        if not settings.repair:
            raise Rejected(refusals.with_repair_off(refusal, spec.model.info)) from None
    except Faulted as crash:
        # With nothing in the graph to suspect, the crash may not happen again.
        if not settings.repair or spec.backend.parses_everything:
            raise
        if not _replaces_nodes(first := await _repair(context)):
            raise
        refusal = protocol.GraphRefusal(cause=str(crash), hint=protocol.SEE_LOGS, faults=[])
    return await _build_repaired(context, compile_engine, refusal, began, first)


async def before_cutting(context: JobContext) -> Graph | None:
    """The repaired graph of a partitioned model, if there is one that is proved."""
    with suppress(Rejected):
        if _replaces_nodes(result := await _repair(context)):
            return await _converted(context, result)
    return None


async def repeat(context: JobContext, manifest: Manifest) -> Graph:
    """The graph that a repaired entry was built from."""
    result = await _repair(context, manifest.refused_operators)
    if not result["repairs"]:
        raise Rejected(result["error"] or "its repair could not be repeated. Rebuild it.")
    return await _converted(context, result)


async def _build_repaired(
    context: JobContext,
    compile_engine: Compile,
    refusal: protocol.GraphRefusal | None,
    began: float,
    first: protocol.RepairResult | None = None,
) -> tuple[Manifest, Graph]:
    suspected, refused, tried = refusals.operators_of(refusal), set[str](), None
    for _ in range(MOST_REPAIRS):
        try:
            result, first = first or await _repair(context, refused, suspected), None
        except Crashed as crash:
            if not refusal:
                raise
            cause = f"{refusals.cause_of(refusal)} While it was repaired, {crash}"
            raise type(crash)(cause) from None
        if not result["repairs"] or result["origins"] == tried:
            break
        graph, tried = await _converted(context, result), result["origins"]
        try:
            draft, graph = await compile_engine(graph)
        except GraphRejected as rejection:
            refusal = refusals.in_original_names(rejection.refusal, result)
        else:
            return structs.replace(draft, build_seconds=round(time.monotonic() - began, 3)), graph
        if (more := refusals.operators_of(refusal)) <= set(result["refused"]):
            break
        refused = more.union(result["refused"])
    raise Rejected(refusals.explain(refusal, result, context.spec.recipe.settings))


def _replaces_nodes(result: protocol.RepairResult) -> bool:
    return any(repair["name"] not in _ROUTINE for repair in result["repairs"])


async def _repair(
    context: JobContext, refused: Collection[str] = (), suspected: Collection[str] = ()
) -> protocol.RepairResult:
    """After the passes that change what a graph means, and before the one for its precision."""
    spec, model = context.spec, await context.snapshot()
    if names := [name for name, _ in spec.recipe.passes]:
        if not (context.folder / "prepared").exists():
            await steps.run_passes(context, spec.recipe, names, model)
            context.keep_output("prepared")
        model = "prepared/model.onnx"
    request = {
        "recipe": spec.recipe.with_defaults(),
        "model": model,
        "original": context.snapshot_path,
        "refused": sorted(refused),
        "suspected": sorted(suspected),
        "data": await context.snapshot_data(spec.proof_data),
        "min_cosine": spec.min_cosine,
    }
    context.empty_folder(protocol.OUT)
    context.heading("repair the graph")
    return await context.own_child().run("repair", request, protocol.RepairResult)


async def _converted(context: JobContext, result: protocol.RepairResult) -> Graph:
    recipe, path = context.spec.recipe, context.keep_output("repaired") + "/model.onnx"
    stamped = [{**repair, "revision": passes.REPAIR_REVISION} for repair in result["repairs"]]
    graph = Graph(
        path,
        repaired=path,
        repair_notes=tuple(dict.fromkeys(result["notes"])),
        repairs=msgspec.convert(stamped, tuple[Repair, ...]),
        refused_operators=tuple(result["refused"]),
    )
    if recipe.settings.precision not in passes.revisions_in(recipe):
        return graph
    return await steps.convert_in_job(context, graph, result["keep_fp32"])
