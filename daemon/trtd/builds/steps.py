"""The steps of a build: convert, compile, verify, commit; and the accuracy gate."""

import time
from functools import partial

from msgspec import structs

from trtd.backends.base import HEADER_BYTES
from trtd.builds.bench import Bench
from trtd.builds.outcomes import Crashed, Rejected, Setback, TryLater
from trtd.builds.tuning import TimingCache
from trtd.concurrency import in_thread
from trtd.host.contention import Contention
from trtd.logs import log
from trtd.recipes.recipe import Recipe
from trtd.store.entries import Entries, Entry, Verdict
from trtd.store.manifest import Binding, BuiltWith, Manifest
from trtd.text import timestamp
from trtd.worker import protocol

CONTENDED = "built while another process used the GPU, so its kernels may not be the fastest"
STARVED = "tactics were skipped for lack of GPU memory, so it may be slower than it could be"


async def convert(bench: Bench, recipe: Recipe, entries: Entries) -> Entry:
    """The converted graph is an entry with a key of its own, so that it is made only once."""
    if stored := await in_thread(entries.newest_intact, recipe.key):
        return stored
    began = time.monotonic()
    request = {
        "recipe": recipe.spelt_out(),
        "model": await bench.snapshot(),
        "calibration": await bench.snapshot_data(bench.order.calibration),
    }
    out = bench.empty_folder(protocol.OUT)
    bench.heading(f"convert to {recipe.settings.precision}")
    notes = await bench.own_child().run("convert", request, list[str])
    draft = structs.replace(_draft(recipe, "onnx", "model.onnx", began), notes=tuple(notes))
    return await in_thread(entries.commit, out, draft)


async def compile_engine(
    bench: Bench, converted: Entry | None, timings: TimingCache | None, retune: bool
) -> Manifest:
    """Leaves the engine in the job's `out` folder."""
    order, recipe, began = bench.order, bench.order.recipe, time.monotonic()
    model = bench.path_of(converted) if converted else bench.snapshot_path
    bench.empty_folder(protocol.OUT)
    saved = await timings.read() if timings and not retune else b""
    if timings:
        (bench.folder / protocol.TIMINGS_IN).write_bytes(saved)
    bench.heading(f"build with {recipe.backend} {recipe.library}")
    request = {"recipe": recipe.spelt_out(), "model": model, "plugins": bench.plugins()}
    async with Contention(bench.gpu, bench.queue.read_gpus) as contention:
        copy_in = partial(bench.bring, converted) if converted else bench.snapshot
        made = await bench.target_child().run("build", request, protocol.Made, meanwhile=copy_in)

    draft = _draft(recipe, order.backend.kind, order.backend.main, began)
    doubts = [STARVED] * made["starved"] + [CONTENDED] * contention.was_seen
    if timings:
        await _keep_timings(bench, timings, saved, made, retune, trusted=not doubts)
    return structs.replace(
        draft,
        inputs=tuple(_binding(binding, recipe) for binding in made["inputs"]),
        outputs=tuple(_binding(binding, None) for binding in made["outputs"]),
        metadata=order.model.outline.metadata,
        built_with=BuiltWith(order.target.driver, order.target.gpu_name),
        notes=(*order.engine_notes, *(converted.manifest.notes if converted else ()), *doubts),
    )


async def verify(bench: Bench, draft: Manifest) -> Manifest:
    """Check as much of the fresh engine as this host can."""
    order, engine = bench.order, f"{protocol.OUT}/{draft.main}"
    with (bench.folder / engine).open("rb") as file:
        header, size = file.read(HEADER_BYTES), file.seek(0, 2)
    if fault := order.backend.header_fault(header, size, order.recipe):
        raise Crashed(f"the builder wrote a bad engine: {fault}")
    if not order.runs_here:
        return draft
    bench.heading("load and run")
    try:
        found = await bench.exercise(engine, "bounds")
    except TryLater as trouble:
        # CUDA failing to start says nothing about an engine that was built without it.
        if order.backend.times_tactics:
            raise
        return structs.replace(draft, notes=(*draft.notes, f"it was not loaded: {trouble}"))
    return structs.replace(draft, verified=found["verified"], notes=(*draft.notes, *found["notes"]))


async def gate(bench: Bench, entry: Entry, converted: Entry | None) -> Verdict:
    """Compare the converted graph, and the engine where it can run, with the original."""
    order = bench.order
    assert order.gate
    assert order.target.library
    obstacle = order.backend.cannot_run(order.target.library)
    was_asked_for = order.gate.data or order.gate.min_cosine is not None
    if obstacle and not converted:  # Nothing to compare, so the reference need not be computed.
        return Verdict(notes=(f"verify has no effect: {obstacle}",) if was_asked_for else ())
    request = {
        "recipe": order.recipe.spelt_out(),
        "model": await bench.snapshot(),
        "converted": await bench.bring(converted) if converted else None,
        "data": await bench.snapshot_data(order.gate_data),
        "min_cosine": order.gate.min_cosine,
        "precision": order.gate.precision,
    }
    samples = bench.empty_folder(protocol.SAMPLES)
    bench.heading("check accuracy")
    try:
        of_graph = await bench.own_child().run("check_graph", request, Verdict)
        if of_graph.error or obstacle or not order.runs_here or not any(samples.iterdir()):
            return of_graph
        of_engine = await _gate_engine(bench, entry, request)
    except Rejected as refusal:
        return Verdict(error=str(refusal))
    cosines = [cosine for cosine in (of_graph.cosine, of_engine.cosine) if cosine is not None]
    notes = tuple(dict.fromkeys(of_graph.notes + of_engine.notes))
    return Verdict(of_engine.error, notes, min(cosines, default=None))


async def _gate_engine(bench: Bench, entry: Entry, request: object) -> Verdict:
    try:
        found = await bench.exercise(await bench.bring(entry), "samples")
    except TryLater as trouble:
        if bench.order.backend.times_tactics:
            raise
        return Verdict(notes=(f"the engine's outputs were not compared: {trouble}",))
    if found["verified"] != "outputs":
        return Verdict(notes=tuple(found["notes"]))
    return await bench.own_child().run("check_outputs", request, Verdict)


async def _keep_timings(
    bench: Bench,
    timings: TimingCache,
    saved: bytes,
    made: protocol.Made,
    retune: bool,
    trusted: bool,
) -> None:
    try:
        if made["timings_refused"]:
            await timings.set_aside(saved)
            saved = b""
        if trusted:
            fresh = await in_thread((bench.folder / protocol.TIMINGS_OUT).read_bytes)
            await timings.absorb(bench.target_child(), fresh, grown_from=saved, prefer=retune)
    except (Setback, OSError) as error:  # The engine is good, and too costly to lose over this.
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
