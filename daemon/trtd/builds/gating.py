"""The accuracy gate, and converting again with the nodes that it finds need a higher precision."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from msgspec import structs

from trtd.base.concurrency import in_thread
from trtd.base.precisions import PRECISIONS
from trtd.builds import steps
from trtd.builds.context import JobContext
from trtd.builds.profile_gates import for_each_profile, in_profile, profile_names
from trtd.builds.steps import Graph
from trtd.launcher.child import Child
from trtd.launcher.errors import Rejected
from trtd.recipes.gates import Search
from trtd.runtime import protocol
from trtd.store.entries import Entries, Entry, Verdict


def may_need_cure(context: JobContext, graph: Graph) -> bool:
    can_overflow = "fp16" in context.spec.recipe.settings.precisions().values()
    return graph.is_converted and (can_overflow or _may_search(context))


async def cured(
    context: JobContext, graph: Graph, entries: Entries, found: Verdict | None = None
) -> Graph:
    """The graph to build in place of `graph`. `found` is from `try_check`, if that has run."""
    notes: list[str] = []
    # The first profile comes last, since the gate takes up its verdict and its cases.
    for profile in reversed(profile_names(context)):
        with in_profile(context, profile):
            verdict = found or await try_check(context, graph, headroom=True)
            graph = await _cured_in_profile(context, graph, verdict, entries, notes)
    return replace(graph, notes=(*graph.notes, *notes))


async def _cured_in_profile(
    context: JobContext, graph: Graph, verdict: Verdict | None, entries: Entries, notes: list[str]
) -> Graph:
    if verdict and verdict.cure:
        graph = await keeping(context, graph, verdict.cure, ())
        count = "1 node was" if len(verdict.cure) == 1 else f"{len(verdict.cure)} nodes were"
        notes.append(f"{count} kept in fp32, since {verdict.error}".rstrip("."))
        verdict = await try_check(context, graph, headroom=False) if _may_search(context) else None
    if verdict and verdict.is_inaccurate and _may_search(context):
        found = await _search(context, graph, entries)
        if found.cure:
            is_quantised = PRECISIONS[context.spec.recipe.settings.precision].is_quantised
            lists = ((), found.cure) if is_quantised else (found.cure, ())
            seconds = (graph.search_seconds or 0) + (found.seconds or 0)
            graph = replace(await keeping(context, graph, *lists), search_seconds=seconds)
            notes += found.notes
        verdict = None if found.cure else _explained(verdict, found)
    return replace(graph, verdict=verdict)


async def keeping(
    context: JobContext, graph: Graph, in_fp32: Sequence[str], in_fallback: Sequence[str]
) -> Graph:
    """Converts again, with these nodes too in a higher precision."""
    if not in_fp32 and not in_fallback:
        return graph
    kept = replace(
        graph,
        kept_fp32=(*graph.kept_fp32, *in_fp32),
        kept_in_fallback=(*graph.kept_in_fallback, *in_fallback),
    )
    return await steps.convert_in_job(context, kept, (*_keep_fp32(context, graph), *in_fp32))


async def gate_again(context: JobContext, entry: Entry, graph: Graph, entries: Entries) -> Verdict:
    """For an entry that was built for another gate. A `cure` means that a new build would pass."""
    verdict = await gate(context, entry, graph)
    if not verdict.is_inaccurate or not _may_search(context):
        return verdict
    found = Verdict()
    for profile in reversed(
        profile_names(context)
    ):  # As a build would, which then finds it stored.
        with in_profile(context, profile):
            found = await _search(context, replace(graph, kept_in_fallback=()), entries)
        if found.cure:
            break
    return _explained(verdict, found)


@for_each_profile
async def gate(context: JobContext, entry: Entry, graph: Graph) -> Verdict:
    """Compare the converted graph, and the engine where it can run, with the original.

    A repaired graph has been proved against the original, and stands in for it.
    """
    spec = context.spec
    assert spec.gate
    try:
        of_graph = graph.verdict or await _check_graph(context, graph, headroom=False)
        has_cases = any((context.folder / protocol.SAMPLES).iterdir())
        if of_graph.error or not spec.runs_here or not has_cases:
            return of_graph
        of_engine = await _check_engine(context, entry)
    except Rejected as refusal:
        return Verdict(error=str(refusal))
    cosines = [cosine for cosine in (of_graph.cosine, of_engine.cosine) if cosine is not None]
    notes = tuple(dict.fromkeys(of_graph.notes + of_engine.notes))
    return Verdict(of_engine.error, notes, min(cosines, default=None))


def _may_search(context: JobContext) -> bool:
    """A pool's builder has no gate. Its host searches, and builds again, if it must."""
    settings = context.spec.recipe.settings
    return bool(context.spec.gate) and settings.precision_search and settings.precision != "fp32"


def _explained(verdict: Verdict, found: Verdict) -> Verdict:
    error = " ".join(filter(None, (verdict.error, found.error)))
    return structs.replace(verdict, error=error, cure=found.cure)


def _keep_fp32(context: JobContext, graph: Graph) -> tuple[str, ...]:
    return context.spec.recipe.settings.keep_fp32 if graph.keep_fp32 is None else graph.keep_fp32


async def _search(context: JobContext, graph: Graph, entries: Entries) -> Verdict:
    """A cure is stored beside the converted graph, for other targets and for later builds."""
    spec, recipe, keep_fp32 = context.spec, context.spec.recipe, _keep_fp32(context, graph)
    assert spec.gate
    repairs = tuple(f"{repair.name} {repair.revision} {repair.count}" for repair in graph.repairs)
    search = Search(
        spec.gate.without_gpu,
        recipe.shapes,
        recipe.values,
        keep_fp32,
        graph.kept_in_fallback,
        repairs,
    )
    conversion = recipe.conversion()
    holder = next(entries.good(conversion.key), None) if conversion else None
    if holder and (stored := entries.verdict(holder.id, search.id)):
        return stored
    settings = structs.replace(recipe.settings, keep_fp32=keep_fp32)
    request = {
        "recipe": structs.replace(recipe, settings=settings).with_defaults(),
        "passes": [] if graph.repaired else [name for name, _ in recipe.passes],
        "model": graph.repaired or await context.snapshot(),
        "calibration": await context.snapshot_data(spec.calibration),
        "data": await context.snapshot_data(spec.gate_data),
        "kept_in_fallback": graph.kept_in_fallback,
        "min_cosine": spec.gate.min_cosine,
        "seconds": spec.gate.search_seconds,
        "engine_runs": spec.runs_here,
    }
    context.heading("search for the layers to keep in a higher precision")
    began = time.monotonic()
    try:
        found = await context.own_child().run("search_graph", request, Verdict)
    except Rejected as error:
        return Verdict(error=f"The search for layers to keep in a higher precision failed: {error}")
    found = structs.replace(found, seconds=round(time.monotonic() - began, 3))
    if holder and found.cure:
        with suppress(OSError):  # It can be found again.
            await in_thread(entries.save_verdict, holder.id, search.id, found)
    return found


async def try_check(
    context: JobContext, graph: Graph, headroom: bool, child: Child | None = None
) -> Verdict | None:
    with suppress(Rejected):  # The gate meets it again, and reports it.
        return await _check_graph(context, graph, headroom, child)
    return None


async def _check_graph(
    context: JobContext, graph: Graph, headroom: bool, child: Child | None = None
) -> Verdict:
    """Leaves the engine's cases in the job's `samples` folder."""
    request = _tolerance(context) | {
        "recipe": context.spec.recipe.with_defaults(),
        "model": graph.repaired or await context.snapshot(),
        "converted": await graph.file() if graph.is_converted else None,
        "data": await context.snapshot_data(context.spec.gate_data),
        "folder": str(context.folder),
        "headroom": headroom,
        "engine_runs": context.spec.runs_here,
    }
    context.empty_folder(protocol.SAMPLES)
    context.heading("check accuracy")
    return await (child or context.own_child()).run("check_graph", request, Verdict)


async def _check_engine(context: JobContext, entry: Entry) -> Verdict:
    found = await context.run_engine(await context.copy_in(entry), "samples")
    if found["verified"] != "outputs":
        return Verdict(notes=tuple(found["notes"]))
    return await context.own_child().run("check_outputs", _tolerance(context), Verdict)


def _tolerance(context: JobContext) -> dict[str, object]:
    """A pool's builder has no gate of its own."""
    if gate := context.spec.gate:
        return {"min_cosine": gate.min_cosine, "precision": gate.precision}
    return {"min_cosine": None, "precision": context.spec.recipe.settings.precision}
