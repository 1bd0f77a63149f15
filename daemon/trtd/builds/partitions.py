"""Cuts a model into pieces and stores their graphs. Their engines are builds of their own."""

import contextlib
import time
from pathlib import Path

import msgspec
from msgspec import structs

from trtd.base.concurrency import in_thread
from trtd.base.errors import ModelError
from trtd.builds import graphs
from trtd.builds.graphs import Source
from trtd.builds.job_status import Phase
from trtd.builds.runner import BuildTurn, TargetStep
from trtd.compiler.steps import Cut
from trtd.launcher.errors import Rejected
from trtd.models.info import ModelInfo, Tensor, read_info
from trtd.recipes.recipe import Recipe
from trtd.runtime import protocol
from trtd.store.entries import Entry
from trtd.store.manifest import PARTITIONED, Binding, BuiltWith, Piece, draft_of

PIECES_FILE = "pieces.json"
# A parser stops at a node that it refuses, so each cut may reveal more. A piece that is still
# refused after the last one fails to build, and stays on ONNX Runtime.
MOST_CUTS = 6


class PieceInfos(msgspec.Struct, frozen=True):
    """The entry's main file."""

    by_graph: dict[str, ModelInfo]
    format: int = 1


async def cut(turn: BuildTurn) -> Entry:
    spec, recipe, began = turn.spec, turn.spec.recipe, time.monotonic()
    (made, source), out = await _cut_with_repairs(turn), turn.folder / protocol.OUT
    infos = await in_thread(_write_infos, out, made, frozenset(recipe.settings.keep_fp32))
    weights = sum(piece["weight_bytes"] for piece in made)
    info = spec.model.info
    draft = structs.replace(
        draft_of(recipe, PARTITIONED, PIECES_FILE, began),
        inputs=tuple(_binding(tensor, recipe) for tensor in info.inputs),
        outputs=tuple(_binding(tensor, None) for tensor in info.outputs),
        metadata=info.metadata,
        built_with=BuiltWith(spec.target.driver, spec.target.gpu_name),
        notes=spec.engine_notes,
        repairs=source.repairs,
        pieces=tuple(_piece(piece, infos[piece["file"]], weights) for piece in made),
    )
    turn.status.report(Phase.STORING)
    return await in_thread(turn.runner.entries.commit, out, draft)


async def _cut_with_repairs(turn: BuildTurn) -> tuple[list[protocol.Piece], Source]:
    """What the parser refuses is left to ONNX Runtime only if no repair gives it to an engine."""
    original = graphs.original(turn)
    made, refused = await _cut_until_parsed(turn, original, protocol.OUT)
    if refused and turn.spec.recipe.settings.repair:
        with contextlib.suppress(Rejected):
            if graphs.replaces_nodes(source := await graphs.repaired(turn)):
                again, still_refused = await _cut_until_parsed(turn, source, "repaired")
                if len(still_refused) < len(refused):
                    (turn.folder / "repaired").replace(turn.empty_folder(protocol.OUT))
                    return again, source
    return made, original


async def _cut_until_parsed(
    turn: BuildTurn, source: Source, folder: str
) -> tuple[list[protocol.Piece], set[str]]:
    """Leaves the pieces in that folder of the job's. Also returns the nodes that were refused."""
    spec, recipe, unparsable = turn.spec, turn.spec.recipe, set[str]()
    assert recipe.partition
    for _ in range(MOST_CUTS):
        step = Cut(
            model=source.path,
            cpu_nodes=recipe.partition.cpu_nodes,
            unparsable=sorted(unparsable),
            profile=graphs.profiles_of(recipe)[0],
            data=turn.samples(spec.trace_data),
        )
        made = await turn.take(step, turn.folder / folder)
        models = [f"{folder}/{piece['file']}" for piece in made if piece["engine"]]
        if not models or spec.backend.parses_everything:
            break
        request = protocol.ParseRequest(
            recipe=recipe.with_defaults(), models=models, plugins=spec.plugin_files
        )
        heading = f"parse the pieces with {recipe.backend}"
        refused = await turn.run_in_target(TargetStep("parse", request, set[str], heading))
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
