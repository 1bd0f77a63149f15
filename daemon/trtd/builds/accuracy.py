"""The accuracy gate, and converting again with the nodes that it finds need a higher precision."""

import contextlib
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from trtd.base.accuracy import Criteria, lowest
from trtd.base.concurrency import in_thread
from trtd.base.precisions import PRECISIONS
from trtd.builds import engines, graphs
from trtd.builds.graphs import Graph
from trtd.builds.runner import BuildTurn
from trtd.compiler.steps import Check, CheckOutputs, Finding, Search
from trtd.launcher.errors import Rejected
from trtd.recipes import gates
from trtd.runtime import protocol
from trtd.runtime.protocol import ProfileRanges
from trtd.store.entries import Entries, Entry, Verdict

# A check stops at its first cure, and a later sample may need another.
_CURE_ROUNDS = 3
_EVERY_NODE = ("*",)


def may_need_cure(turn: BuildTurn, graph: Graph) -> bool:
    has_halves = not {"fp16", "bf16"}.isdisjoint(turn.spec.recipe.settings.precisions().values())
    return graph.is_converted and (has_halves or _may_search(turn))


async def cured(turn: BuildTurn, graph: Graph) -> Graph:
    """The graph to build in place of `graph`."""
    better, fault = await _with_nodes_kept(turn, graph)
    if not fault or not graphs.may_drop_fallback(turn, graph):
        return better
    plain = await graphs.without_fallback(turn, graph.source, fault)
    if not plain.is_converted:
        return plain
    plain, fault = await _with_nodes_kept(turn, plain)
    return better if fault else plain


async def _with_nodes_kept(turn: BuildTurn, graph: Graph) -> tuple[Graph, str | None]:
    """And the error that is left, unless a search has blamed the quantised layers for it."""
    notes: list[str] = []
    fault = None
    for profile in reversed(graphs.profiles_of(turn.spec.recipe)):
        found = await try_check(turn, graph, profile, headroom=True)
        for rounds_left in reversed(range(_CURE_ROUNDS)):
            if not found.cure:
                break
            graph = await _keeping(turn, graph, found.cure, ())
            count = "1 node was" if len(found.cure) == 1 else f"{len(found.cure)} nodes were"
            notes.append(f"{count} kept in fp32, since {found.error}".rstrip("."))
            found = await try_check(turn, graph, profile, headroom=rounds_left > 0)
        error = found.error
        if found.is_inaccurate and _may_search(turn):
            await engines.try_parser(turn, graph.path)
            found = await _search(turn, graph, profile)
            error = error if found.is_inaccurate else None
            if found.cure:
                is_quantised = PRECISIONS[turn.spec.recipe.settings.precision].is_quantised
                lists = ((), found.cure) if is_quantised else (found.cure, ())
                seconds = (graph.search_seconds or 0) + (found.seconds or 0)
                graph = replace(await _keeping(turn, graph, *lists), search_seconds=seconds)
                notes += found.notes
            else:
                graph = replace(graph, search_error=found.error)
        fault = fault or error
    return replace(graph, notes=(*graph.notes, *notes)), fault


async def gate(turn: BuildTurn, entry: Entry, graph: Graph) -> Verdict:
    """Compare the converted graph, and the engine where it can run, with the graph's source.

    Each profile has kernels of its own, so each must pass.
    """
    findings = []
    for index, profile in enumerate(graphs.profiles_of(turn.spec.recipe)):
        try:
            findings += await _compare(turn, entry, graph, profile)
        except Rejected as refusal:
            findings.append(Finding(error=str(refusal)))
        if error := findings[-1].error:
            where = f'in the profile "{profile["name"]}", ' if index else ""
            findings[-1] = structs.replace(findings[-1], error=f"{where}{error}")
            break
    notes = tuple(dict.fromkeys(note for each in findings for note in each.notes))
    cosine = min((each.cosine for each in findings if each.cosine is not None), default=None)
    last, accuracy = findings[-1], lowest(each.accuracy for each in findings)
    error = last.error
    if last.is_inaccurate and graph.search_error:
        error = f"{error} {graph.search_error}"
    return Verdict(
        error, notes, cosine, last.cure, last.is_inaccurate, last.fails_here, accuracy=accuracy
    )


async def with_search(turn: BuildTurn, graph: Graph, verdict: Verdict) -> Verdict:
    """For an entry that was built for another gate. A `cure` means that a new build would pass."""
    if verdict.is_inaccurate and _may_search(turn):
        found = Finding()
        for profile in reversed(graphs.profiles_of(turn.spec.recipe)):  # In the order of `cured`.
            if (found := await _search(turn, replace(graph, kept_in_fallback=()), profile)).cure:
                break
        error = " ".join(filter(None, (verdict.error, found.error)))
        verdict = structs.replace(verdict, error=error, cure=found.cure)
        if not found.is_inaccurate:
            return verdict
    if verdict.error and not verdict.cure and graphs.may_drop_fallback(turn, graph):
        with contextlib.suppress(Rejected):
            kept = graph.kept_in_fallback
            plain = await graphs.converted(turn, graph.source, (), kept, rest_in_fp32=True)
            if await _passes(turn, plain):
                return structs.replace(verdict, cure=_EVERY_NODE)
    return verdict


async def blames_fallback(turn: BuildTurn, graph: Graph) -> bool:
    """Of an engine that failed the gate: its graph passes, so its fp16 kernels may be at fault."""
    if not turn.spec.runs_here or not graphs.may_drop_fallback(turn, graph):
        return False
    return await _passes(turn, graph)


async def _passes(turn: BuildTurn, graph: Graph) -> bool:
    for profile in graphs.profiles_of(turn.spec.recipe):
        if (await try_check(turn, graph, profile)).error:
            return False
    return True


async def try_check(
    turn: BuildTurn, graph: Graph, profile: ProfileRanges, headroom: bool = False
) -> Finding:
    try:
        return await turn.run(_check(turn, graph, profile, headroom))
    except Rejected as refusal:  # The gate meets it again, and reports it.
        return Finding(error=str(refusal))


def _check(turn: BuildTurn, graph: Graph, profile: ProfileRanges, headroom: bool = False) -> Check:
    spec, settings = turn.spec, turn.spec.recipe.settings
    # A pool's builder has no gate of its own.
    criteria = spec.gate.criteria if spec.gate else Criteria(settings.precision)
    if graph.is_converted:
        rest = settings.fallback_precision if settings.precision == "fp32" else None
        criteria = structs.replace(criteria, precision=rest or settings.precision)
    step = Check(
        original=graph.source.path,
        fixed=settings.fixed,
        profile=profile,
        data=turn.samples(spec.gate_data),
        criteria=criteria,
        converted=graph.path if graph.is_converted else None,
        headroom=True,
        engine_runs=spec.runs_here,
    )
    # Where the stricter check found nothing to cure, the other would find the same.
    is_settled = (known := turn.known(step)) and not known.cure
    return step if headroom or is_settled else structs.replace(step, headroom=False)


async def _compare(
    turn: BuildTurn, entry: Entry, graph: Graph, profile: ProfileRanges
) -> list[Finding]:
    spec = turn.spec
    assert spec.gate
    if not (graph.is_converted or spec.runs_here or spec.gate_data):
        return [Finding()]
    of_graph = await turn.run(check := _check(turn, graph, profile))
    if of_graph.error or not spec.runs_here or not any(turn.out_of(check).iterdir()):
        return [of_graph]
    cases = turn.empty_folder(protocol.SAMPLES)
    await in_thread(shutil.copytree, turn.out_of(check), cases, dirs_exist_ok=True)
    ran = await engines.run(turn, turn.stored(entry.main), "samples", profile["name"])
    if ran["verified"] != "outputs":
        return [of_graph, Finding(notes=tuple(ran["notes"]))]
    outputs = CheckOutputs(cases=str(cases), criteria=spec.gate.criteria)
    return [of_graph, await turn.take(outputs, turn.folder / "compared")]


async def _keeping(
    turn: BuildTurn, graph: Graph, in_fp32: tuple[str, ...], in_fallback: tuple[str, ...]
) -> Graph:
    kept = (*graph.kept_fp32, *in_fp32), (*graph.kept_in_fallback, *in_fallback)
    again = await graphs.converted(turn, graph.source, *kept, rest_in_fp32=graph.rest_in_fp32)
    return replace(again, search_seconds=graph.search_seconds)


def _may_search(turn: BuildTurn) -> bool:
    """A pool's builder has no gate. Its host searches, and builds again, if it must."""
    settings = turn.spec.recipe.settings
    return bool(turn.spec.gate) and settings.precision_search and settings.precision != "fp32"


async def _search(turn: BuildTurn, graph: Graph, profile: ProfileRanges) -> Finding:
    spec, source = turn.spec, graph.source
    assert spec.gate
    step = Search(
        model=source.path if source.repairs else await graphs.prepared(turn),
        settings=graphs.settings_for(turn, graph),
        calibration=turn.samples(spec.calibration),
        profile=profile,
        data=turn.samples(spec.gate_data),
        criteria=structs.replace(spec.gate.criteria, precision=spec.recipe.settings.precision),
        seconds=spec.gate.search_seconds,
        engine_runs=spec.runs_here,
    )
    own, conversion = spec.recipe.for_profile(profile["name"]), spec.recipe.conversion()
    repairs = tuple(f"{each.name} {each.revision} {each.count}" for each in source.repairs)
    kept = _EVERY_NODE if graph.rest_in_fp32 else graph.keep_fp32, graph.kept_in_fallback
    name = gates.Search(spec.gate.without_gpu, own.shapes, own.values, *kept, repairs).id
    entries = turn.runner.entries
    holder = next(entries.good(conversion.key), None) if conversion else None
    try:
        return await turn.run(step, _StoredSearch(entries, holder.id, name) if holder else None)
    except Rejected as error:
        return Finding(error=f"The search for layers to keep in a higher precision failed: {error}")


@dataclass(frozen=True)
class _StoredSearch:
    """A cure lies beside the converted graph, for other targets and for later builds."""

    entries: Entries
    holder: str
    name: str

    def recall(self, out: Path) -> Finding | None:
        if not (stored := self.entries.verdict(self.holder, self.name)):
            return None
        return Finding(notes=stored.notes, cure=stored.cure, seconds=stored.seconds)

    def keep(self, result: Finding, out: Path) -> None:
        if result.cure:
            with contextlib.suppress(OSError):  # It can be found again.
                self.entries.save_verdict(self.holder, self.name, Verdict(**structs.asdict(result)))
