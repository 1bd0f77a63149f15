"""The graphs that a build makes from its model, by conversion and by repair."""

import contextlib
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
from msgspec import structs

from trtd.base import disk
from trtd.builds import refusals
from trtd.builds.runner import BuildTurn, key_of
from trtd.compiler.steps import GRAPH, Convert, Prove, ReviewFloat64, Rewrite, Rewriting, Settings
from trtd.launcher.errors import Crashed, Faulted, GraphRejected, JobError, Rejected
from trtd.models.info import ModelInfo
from trtd.recipes import passes
from trtd.recipes.recipe import CONVERTER, Recipe
from trtd.runtime import protocol
from trtd.shapes.axes import dynamic_axes
from trtd.store.entries import Entries, Entry
from trtd.store.manifest import Manifest, Repair, draft_of

# A parser stops at the first node that it cannot import, so each repair may reveal another.
MOST_REPAIRS = 4
# Nearly any graph gets these, so they are no sign that anything was wrong with it.
_ROUTINE = ("opset", "constants")
_SLICING = {"Loop", "Slice"}  # As in EmbeddingBag. A loop of known length is then written out.
_CLOSE = 0.999  # A repair with a lower cosine is not called exact.
_REWRITING = "repair.json"


@dataclass(frozen=True)
class Source:
    """The model or its repair, before any change of precision. The gate compares with this."""

    path: str
    keep_fp32: tuple[str, ...]
    rewriting: Rewriting | None = None
    repairs: tuple[Repair, ...] = ()
    notes: tuple[str, ...] = ()
    awaits_proof: bool = False  # What is built from it may not be stored. See `Repairs.proved`.


@dataclass(frozen=True)
class Graph:
    """What the builder is given."""

    path: str
    source: Source
    notes: tuple[str, ...] = ()
    kept_fp32: tuple[str, ...] = ()  # As in the manifest, as are the next three.
    kept_in_fallback: tuple[str, ...] = ()
    rest_in_fp32: bool = False
    search_seconds: float | None = None
    search_error: str | None = None  # Why a search found nothing to keep.

    @property
    def is_converted(self) -> bool:
        return self.path != self.source.path

    @property
    def keep_fp32(self) -> tuple[str, ...]:
        return (*self.source.keep_fp32, *self.kept_fp32)


def original(turn: BuildTurn) -> Source:
    return Source(turn.source, turn.spec.recipe.settings.keep_fp32)


async def converted(
    turn: BuildTurn,
    source: Source,
    in_fp32: Sequence[str] = (),
    in_fallback: Sequence[str] = (),
    *,
    rest_in_fp32: bool = False,
) -> Graph:
    """After the recipe's passes, with these nodes too in a higher precision."""
    recipe = turn.spec.recipe
    graph = Graph(source.path, source, (), tuple(in_fp32), tuple(in_fallback), rest_in_fp32)
    # A repair has had all the passes but its precision's.
    had = dict(recipe.passes) if source.repairs else {}
    if rest_in_fp32 and not recipe.settings.io_precision:
        had["fp32"] = 0  # It would have nothing to do.
    if not (names := [name for name in passes.revisions_in(recipe) if name not in had]):
        return graph
    step, storage = _convert(turn, source.path, names, settings_for(turn, graph)), None
    is_first = not (source.repairs or in_fp32 or in_fallback)
    if is_first and not rest_in_fp32 and (conversion := recipe.conversion()):
        storage = _StoredConversion(turn.runner.entries, conversion)
    try:
        notes = await turn.run(step, storage)
    except Rejected as error:
        # The pass for a precision does not know fused operators, but may know their repair.
        is_curable = is_first and recipe.settings.precision in names
        raise Rejected(str(error), "repair" if is_curable else None) from None
    return replace(graph, path=turn.graph_of(step), notes=notes)


async def prepared(turn: BuildTurn) -> str:
    """The model after the passes that change what it means, which precede its precision's."""
    recipe = turn.spec.recipe
    if not recipe.passes:
        return turn.source
    names = [name for name, _ in recipe.passes]
    step = _convert(turn, turn.source, names, structs.asdict(recipe.settings.for_conversion()))
    await turn.run(step)
    return turn.graph_of(step)


async def built_from(turn: BuildTurn, manifest: Manifest) -> Graph:
    source = original(turn)
    if manifest.repairs:
        source = await repaired(turn, manifest.refused_operators)
        if not source.repairs:
            error = source.rewriting and source.rewriting.error
            raise Rejected(error or "its repair could not be repeated. Rebuild it.")
    kept = manifest.kept_fp32, manifest.kept_in_fallback
    return await converted(turn, source, *kept, rest_in_fp32=manifest.rest_in_fp32)


def may_drop_fallback(turn: BuildTurn, graph: Graph) -> bool:
    return turn.spec.recipe.settings.may_drop_fallback and not graph.rest_in_fp32


async def without_fallback(turn: BuildTurn, source: Source, fault: str) -> Graph:
    """`fault` is the error of the graph in fp16."""
    graph = await converted(turn, source, rest_in_fp32=True)
    cause = fault.partition(". ")[0].splitlines()[0].rstrip(".")  # Less its cure.
    note = f"what is not quantised stays in fp32, since with fp16 {cause}"
    return replace(graph, notes=(*graph.notes, note))


def settings_for(turn: BuildTurn, graph: Graph) -> Settings:
    given = turn.spec.recipe.settings.for_conversion()
    settings = structs.asdict(given)
    settings |= {"keep_fp32": graph.keep_fp32, "kept_in_fallback": graph.kept_in_fallback}
    if given.may_drop_fallback:  # Then an overflow costs no more than fp32 throughout would.
        settings["not_quantised"] = graph.source.keep_fp32
    return settings | ({"fallback_precision": None} if graph.rest_in_fp32 else {})


def profiles_of(recipe: Recipe) -> list[protocol.ProfileRanges]:
    return protocol.profiles_of(recipe.with_defaults())


async def repaired(
    turn: BuildTurn,
    refused: Collection[str] = (),
    suspected: Collection[str] = (),
    last: Rewriting | None = None,
    *,
    may_defer: bool = False,
) -> Source:
    """It has `repairs` only if they are proved, and differ from the `last` that was refused.

    A close and fast one is tried first. With `may_defer`, one that the builder is expected to
    refuse is not proved yet, since a proof can take minutes.
    """
    settings, partition = turn.spec.recipe.settings, turn.spec.recipe.partition
    profiles = profiles_of(turn.spec.recipe)
    settles_branches = "If" in turn.spec.model.info.operators and not partition
    step = Rewrite(
        model=await prepared(turn),
        refused=sorted(refused),
        suspected=sorted(suspected),
        may_approximate=True,
        frees_batch=settings.dynamic_batch,
        keep_fp32=settings.keep_fp32,
        cpu_nodes=partition.cpu_nodes if partition else None,
        ranges=tuple(each["shapes"] for each in profiles if settles_branches),
        ones=() if partition else _axes_of_one(turn.spec.model.info, profiles),
    )
    source = await _proved(turn, step, last, may_defer)
    assert source.rewriting
    if last and source.rewriting.origins == last.origins:
        return source
    if not source.repairs and not all(each["exact"] for each in source.rewriting.repairs):
        exact = await _proved(turn, structs.replace(step, may_approximate=False))
        return exact if exact.repairs else source
    return source


def _axes_of_one(
    info: ModelInfo, profiles: list[protocol.ProfileRanges]
) -> tuple[tuple[str, int], ...]:
    """The dynamic axes that are always 1 in this plan, which a Squeeze with no axes would drop."""
    places = ((each.input, each.position) for each in dynamic_axes(info.inputs))
    return tuple(
        (name, axis)
        for name, axis in (places if "Squeeze" in info.operators else ())
        if all(
            (own := p["shapes"].get(name)) and own["min"][axis] == own["max"][axis] == 1
            for p in profiles
        )
    )


def replaces_nodes(source: Source) -> bool:
    return any(repair.name not in _ROUTINE for repair in source.repairs)


def _was_judged(source: Source) -> bool:
    """ONNX Runtime lacks many operators for float64, which is no fault of a model's."""
    found = source.rewriting
    assert found
    was_run = found.repairs and found.runs and found.cure != "samples"
    return bool(source.repairs or found.lossy or was_run)


class Repairs:
    """Answers each of the builder's refusals with another repair, until there is none to try."""

    def __init__(self, turn: BuildTurn) -> None:
        self._turn = turn
        self._tried: list[Rewriting] = []
        self._refusal: protocol.GraphRefusal | None = None
        self._suspected: set[str] = set()
        self._refused: Collection[str] = ()  # As the latest repair was asked for.

    async def first(self) -> Source:
        """A model is first tried as it is, unless it has a batch to free or float64 to narrow."""
        turn, recipe = self._turn, self._turn.spec.recipe
        if recipe.settings.dynamic_batch:
            return await self._next(())
        if not recipe.float64:
            return original(turn)
        try:
            is_harmless, notes = await turn.run(ReviewFloat64(model=await prepared(turn)))
        except Rejected:  # The repair's inference takes more graphs, and it reviews them too.
            is_harmless, notes = False, ()
        if not recipe.settings.repair:
            if not is_harmless:
                raise Rejected(refusals.FLOAT64_WITH_REPAIR_OFF)
        elif not is_harmless or _was_judged(await repaired(turn)):
            return await self._next(())
        return replace(original(turn), notes=notes)

    async def after(self, failure: JobError) -> Source:
        """Raises the failure to report, if no other repair can help."""
        spec = self._turn.spec
        if not isinstance(failure, GraphRejected):
            return await self._on_suspicion(failure)
        if not spec.recipe.settings.repair:
            raise Rejected(refusals.with_repair_off(failure.refusal, spec.model.info))
        if not self._tried:
            self._refusal = failure.refusal
            self._suspected = refusals.operators_of(self._refusal)
            return await self._next(())
        last = self._tried[-1]
        self._refusal = refusals.in_original_names(failure.refusal, last)
        more = refusals.operators_of(self._refusal)
        if more <= set(last.refused) or len(self._tried) == MOST_REPAIRS:
            raise self._giving_up(last)
        return await self._next(more.union(last.refused))

    async def proved(self) -> Source:
        """The latest repair, now that the builder has taken it, or else an exact one."""
        self._tried.pop()
        return await self._next(self._refused, may_defer=False)

    async def _on_suspicion(self, failure: JobError) -> Source:
        """A crash or a failed conversion is the graph's fault only if it has nodes to replace."""
        spec, is_crash = self._turn.spec, isinstance(failure, Faulted)
        may_repair = spec.recipe.settings.repair and not spec.backend.parses_everything
        if may_repair and failure.cure == "repair" and (source := await self._without_sizes()):
            return source
        if may_repair and not self._tried and (is_crash or failure.cure == "repair"):
            with contextlib.suppress(Rejected):
                if replaces_nodes(await repaired(self._turn)):
                    if is_crash:
                        cause, hint = str(failure), protocol.SEE_LOGS
                        self._refusal = {"cause": cause, "hint": hint, "faults": []}
                    return await self._next(())
        raise failure

    async def _without_sizes(self) -> Source | None:
        """An input that only says where to slice needs no range, if the slices can be padded."""
        spec, suspected = self._turn.spec, self._suspected | _SLICING
        if (
            spec.recipe.values
            or suspected == self._suspected
            or "Slice" not in spec.model.info.operators
        ):
            return None
        refused = self._tried[-1].refused if self._tried else ()
        with contextlib.suppress(Rejected):
            source = await repaired(self._turn, refused, suspected)
            if any(repair.name == "padding" for repair in source.repairs):
                self._suspected = suspected
                return await self._next(refused)
        return None

    async def _next(self, refused: Collection[str], *, may_defer: bool = True) -> Source:
        self._refused, last = refused, self._tried[-1] if self._tried else None
        try:
            source = await repaired(self._turn, refused, self._suspected, last, may_defer=may_defer)
        except Crashed as crash:
            if not self._refusal:
                raise
            cause = f"{refusals.cause_of(self._refusal)} While it was repaired, {crash}"
            raise type(crash)(cause) from None
        rewriting = source.rewriting
        assert rewriting
        if not source.repairs or (self._tried and rewriting.origins == self._tried[-1].origins):
            # If the proof waited, the builder has taken the nodes that it was expected to refuse.
            raise self._giving_up(rewriting if may_defer else structs.replace(rewriting, faults=[]))
        self._tried.append(rewriting)
        return source

    def _giving_up(self, last: Rewriting) -> Rejected:
        settings = self._turn.spec.recipe.settings
        # The inputs that trtd fixed for a mode stand in the way of no other setting.
        mode, read = self._turn.spec.recipe.mode, self._turn.spec.recipe.fixed_inputs.read
        settings = structs.replace(settings, fixed={n: read[n] for n in read if n not in mode})
        return Rejected(refusals.explain(self._refusal, last, settings), last.cure)


def _convert(turn: BuildTurn, model: str, names: list[str], settings: Settings) -> Convert:
    spec = turn.spec
    return Convert(
        model=model,
        passes=tuple(names),
        settings=settings,
        calibration=turn.samples(spec.calibration),
        libraries={k: v for k, v in spec.recipe.converters.items() if k in passes.LIBRARIES},
    )


async def _proved(
    turn: BuildTurn, step: Rewrite, last: Rewriting | None = None, may_defer: bool = False
) -> Source:
    spec = turn.spec
    rewriting = await turn.run(step, _StoredRepair.of(turn, step))
    source = Source(turn.graph_of(step), tuple(rewriting.keep_fp32), rewriting)
    if not rewriting.repairs or (last and rewriting.origins == last.origins):
        return source
    if rewriting.lossy and not spec.proof_data:  # Made-up inputs cannot say how large they get.
        error = refusals.needing_float64(rewriting, spec.recipe.settings)
        return replace(source, rewriting=structs.replace(rewriting, error=error, cure="samples"))
    if may_defer and rewriting.faults:
        return replace(source, repairs=_stamped(rewriting, None), awaits_proof=True)
    proofs = []
    for profile in profiles_of(spec.recipe):
        proof = Prove(
            original=turn.source,
            fixed=spec.recipe.settings.fixed,
            profile=profile,
            data=turn.samples(spec.proof_data),
            min_cosine=spec.min_cosine,
            repaired=source.path,
            tolerance=rewriting.tolerance,
        )
        try:
            proofs.append(await turn.run(proof))
        except Rejected as error:
            unproved = structs.replace(rewriting, error=str(error), cure=error.cure)
            return replace(source, rewriting=unproved)
    worst = min(proofs, key=lambda proof: 1 if proof.cosine is None else proof.cosine)
    notes = [*worst.notes, *rewriting.notes]
    if not all(each["exact"] for each in rewriting.repairs) or (worst.cosine or 1) < _CLOSE:
        cosine = f", with cosine {worst.cosine:.4f}" if worst.cosine is not None else ""
        notes.append(f"the repaired graph is close to the original, not exact{cosine}")
    repairs = _stamped(rewriting, worst.cosine)
    return replace(source, repairs=repairs, notes=tuple(dict.fromkeys(notes)))


def _stamped(rewriting: Rewriting, cosine: float | None) -> tuple[Repair, ...]:
    stamp = {"revision": passes.REPAIR_REVISION, "cosine": cosine}
    return msgspec.convert([{**each, **stamp} for each in rewriting.repairs], tuple[Repair, ...])


class _StoredGraph:
    """A graph is stored as an entry with a key of its own, which is evicted like any other."""

    def __init__(self, entries: Entries, recipe: Recipe) -> None:
        self._entries, self._recipe, self._began = entries, recipe, time.monotonic()

    def _recall(self, out: Path) -> Entry | None:
        if entry := self._entries.newest_intact(self._recipe.key):
            _copy_out(entry, out)
        return entry

    def _keep(self, out: Path, notes: tuple[str, ...] = ()) -> None:
        draft = structs.replace(draft_of(self._recipe, "onnx", GRAPH, self._began), notes=notes)
        _copy_out(self._entries.commit(out, draft), out)


class _StoredConversion(_StoredGraph):
    def recall(self, out: Path) -> tuple[str, ...] | None:
        return entry.manifest.notes if (entry := self._recall(out)) else None

    def keep(self, result: tuple[str, ...], out: Path) -> None:
        self._keep(out, result)


class _StoredRepair(_StoredGraph):
    @classmethod
    def of(cls, turn: BuildTurn, step: Rewrite) -> "_StoredRepair":
        built = turn.spec.recipe
        recipe = Recipe(
            format=built.format,
            model=built.model,
            external=built.external,
            passes=(*built.passes, (key_of(step), passes.REPAIR_REVISION)),
            converters=turn.runner.prober.converters,
            backend=CONVERTER,
            library="",
        )
        return cls(turn.runner.entries, recipe)

    def recall(self, out: Path) -> Rewriting | None:
        if not self._recall(out):
            return None
        return msgspec.json.decode((out / _REWRITING).read_bytes(), type=Rewriting)

    def keep(self, result: Rewriting, out: Path) -> None:
        if result.repairs:
            (out / _REWRITING).write_bytes(msgspec.json.encode(result))
            self._keep(out)


def _copy_out(entry: Entry, out: Path) -> None:
    """A copy, since the entry may be evicted while a later step reads the graph."""
    for name in entry.manifest.files:
        with (entry.folder / name).open("rb") as stored, (out / name).open("wb") as copy:
            disk.copy(stored, copy)
