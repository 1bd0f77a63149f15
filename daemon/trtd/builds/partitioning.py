"""Cuts a model into pieces and stores their graphs. Their engines are builds of their own."""

import contextlib
import time
from pathlib import Path

import msgspec

from trtd.base.concurrency import in_thread
from trtd.base.errors import ModelError
from trtd.base.text import timestamp
from trtd.builds import repairing
from trtd.builds.context import JobContext
from trtd.builds.job_status import Phase
from trtd.builds.steps import Graph
from trtd.launcher.errors import Rejected
from trtd.models.info import ModelInfo, Tensor, read_info
from trtd.recipes.recipe import Recipe
from trtd.runtime import protocol
from trtd.store.entries import Entries, Entry
from trtd.store.manifest import PARTITIONED, Binding, BuiltWith, Manifest, Piece

PIECES_FILE = "pieces.json"
# A parser stops at a node that it refuses, so each cut may reveal more. A piece that is still
# refused after the last one fails to build, and stays on ONNX Runtime.
MOST_CUTS = 6


class PieceInfos(msgspec.Struct, frozen=True):
    """The entry's main file."""

    by_graph: dict[str, ModelInfo]
    format: int = 1


async def cut(context: JobContext, entries: Entries) -> Entry:
    spec, recipe, began = context.spec, context.spec.recipe, time.monotonic()
    (made, graph), out = await _cut_with_repairs(context), context.folder / protocol.OUT
    infos = await in_thread(_write_infos, out, made, frozenset(recipe.settings.keep_fp32))
    weights = sum(piece["weight_bytes"] for piece in made)
    info = spec.model.info
    draft = Manifest(
        key=recipe.key,
        recipe=recipe,
        kind=PARTITIONED,
        main=PIECES_FILE,
        inputs=tuple(_binding(tensor, recipe) for tensor in info.inputs),
        outputs=tuple(_binding(tensor, None) for tensor in info.outputs),
        metadata=info.metadata,
        built_at=timestamp(),
        build_seconds=round(time.monotonic() - began, 3),
        built_with=BuiltWith(spec.target.driver, spec.target.gpu_name),
        notes=(*spec.engine_notes, *graph.notes),
        repairs=graph.repairs,
        pieces=tuple(_piece(piece, infos[piece["file"]], weights) for piece in made),
    )
    context.status.report(Phase.STORING)
    return await in_thread(entries.commit, out, draft)


async def _cut_with_repairs(context: JobContext) -> tuple[list[protocol.Piece], Graph]:
    """What the parser refuses is left to ONNX Runtime only if no repair gives it to an engine."""
    original = Graph(await context.snapshot())
    made, refused = await _cut_until_parsed(context, original.path)
    if not refused or not context.spec.recipe.settings.repair:
        return made, original
    kept = context.keep_output("unrepaired")
    if graph := await repairing.before_cutting(context):
        with contextlib.suppress(Rejected):
            again, still_refused = await _cut_until_parsed(context, graph.path)
            if len(still_refused) < len(refused):
                return again, graph
    (context.folder / kept).replace(context.empty_folder(protocol.OUT))
    return made, original


async def _cut_until_parsed(
    context: JobContext, model: str
) -> tuple[list[protocol.Piece], set[str]]:
    """Also returns the names of the nodes that the parser refused."""
    spec = context.spec
    recipe, unparsable = spec.recipe.with_defaults(), set[str]()
    data = await context.snapshot_data(spec.trace_data)
    for _ in range(MOST_CUTS):
        context.empty_folder(protocol.OUT)
        context.heading("cut into pieces")
        cutting = {"recipe": recipe, "model": model, "data": data, "unparsable": sorted(unparsable)}
        made = await context.own_child().run("partition", cutting, list[protocol.Piece])
        graphs = [f"{protocol.OUT}/{piece['file']}" for piece in made if piece["engine"]]
        if not graphs or spec.backend.parses_everything:
            break
        context.heading(f"parse the pieces with {spec.recipe.backend}")
        parsing = {"recipe": recipe, "models": graphs, "plugins": context.plugins()}
        refused = await context.target_child().run("parse", parsing, set[str])
        if refused <= unparsable:
            break
        unparsable |= refused
    return made, unparsable


def _write_infos(
    out: Path, made: list[protocol.Piece], node_patterns: frozenset[str]
) -> dict[str, ModelInfo]:
    """Kept in the entry, so that the daemon's loop never has to read a graph."""
    infos = {}
    for name in (piece["file"] for piece in made):
        with (out / name).open("rb") as file:
            try:
                infos[name] = read_info(file, node_patterns)
            except ModelError as error:
                raise Rejected(f"{name}: {error}") from None
    (out / PIECES_FILE).write_bytes(msgspec.json.encode(PieceInfos(infos)))
    return infos


def _piece(made: protocol.Piece, info: ModelInfo, all_weights: int) -> Piece:
    fields = {
        "files": [made["file"], *sorted(info.external)],
        "runs_on": "engine" if made["engine"] else "onnxruntime",
        "weight_share": round(made["weight_bytes"] / (all_weights or 1), 4),
    }
    return msgspec.convert({**made, **fields}, Piece)


def _binding(tensor: Tensor, recipe: Recipe | None) -> Binding:
    shape = tuple(axis if isinstance(axis, int) else -1 for axis in tensor.shape or ())
    if not recipe:
        return Binding(tensor.name, tensor.dtype, shape)
    shapes, values = recipe.shapes.get(tensor.name), recipe.values.get(tensor.name)
    return Binding(tensor.name, tensor.dtype, shape, values is not None, shapes, values)
