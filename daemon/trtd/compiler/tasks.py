"""The tasks of trtd's own interpreter. Each imports what it needs, since imports are slow."""

from __future__ import annotations

import dataclasses
import importlib
from pathlib import Path
from typing import Any

from trtd.runtime import parent_link, protocol
from trtd.runtime.failures import Unavailable
from trtd.runtime.protocol import Piece

_OUT, _SAMPLES = Path(protocol.OUT), Path(protocol.SAMPLES)


def choose_shapes(request: protocol.ShapesRequest) -> protocol.ShapesResult:
    from trtd.compiler.shapes import task

    parent_link.await_files()
    if request.get("dynamic_batch"):
        from trtd.compiler.repair.batch_analysis import with_free_batch

        return with_free_batch(request, task.choose_shapes, _OUT)
    return task.choose_shapes(request)


def prove_batch(request: protocol.BatchRequest) -> bool:
    from trtd.compiler.shapes.batch_proof import prove_batch

    return prove_batch(Path(request["model"]), request["recipe"])


def write_sample(request: object) -> None:
    from trtd.compiler.sample_model import write_sample

    write_sample(_OUT)


def convert(request: protocol.ConvertRequest) -> list[str]:
    from trtd.compiler.passes.pipeline import run_passes

    _require_converters(request["recipe"])
    parent_link.await_files()
    settings = {**request["recipe"]["settings"], "kept_in_fallback": request["kept_in_fallback"]}
    calibration = _path(request["calibration"])
    return run_passes(Path(request["model"]), _OUT, request["passes"], settings, calibration)


def repair(request: protocol.RepairRequest) -> protocol.RepairResult:
    from trtd.compiler.repair.task import repair

    return repair(request, _OUT)


def save_graph(request: protocol.SaveRequest) -> None:
    from trtd.compiler.graph.session import save

    save(Path(request["model"]), _OUT, request["name"])


def partition(request: protocol.PartitionRequest) -> list[Piece]:
    from trtd.compiler.partition.cut import partition

    recipe = request["recipe"]
    assert recipe["partition"]
    parent_link.report("cutting the model into pieces")
    return partition(
        Path(request["model"]),
        _OUT,
        cpu_nodes=recipe["partition"]["cpu_nodes"],
        unparsable=request["unparsable"],
        data=_path(request["data"]),
        shapes=recipe["shapes"],
        values=recipe["values"],
    )


def check_graph(request: protocol.GateRequest) -> dict[str, Any]:
    from trtd.compiler.verify.gate import check_graph

    recipe, job = request["recipe"], Path(request["folder"])
    result = check_graph(
        job / request["model"],
        _path(request["converted"], job),
        job / _SAMPLES,
        precision=recipe["settings"]["precision"] if request["converted"] else request["precision"],
        data=_path(request["data"], job),
        min_cosine=request["min_cosine"],
        shapes=recipe["shapes"],
        values=recipe["values"],
        headroom=request["headroom"],
        engine_runs=request["engine_runs"],
        fixed=recipe["settings"]["fixed"],
    )
    return dataclasses.asdict(result)


def search_graph(request: protocol.SearchRequest) -> dict[str, Any]:
    from trtd.compiler.passes.pipeline import run_passes
    from trtd.compiler.verify.search import search_graph

    parent_link.report("searching for the sensitive layers")
    recipe, model = request["recipe"], Path(request["model"])
    if request["passes"]:
        run_passes(model, Path("searched"), request["passes"], recipe["settings"], None)
        model = Path("searched/model.onnx")
    result = search_graph(
        model,
        settings={**recipe["settings"], "kept_in_fallback": request["kept_in_fallback"]},
        calibration=_path(request["calibration"]),
        data=_path(request["data"]),
        min_cosine=request["min_cosine"],
        shapes=recipe["shapes"],
        values=recipe["values"],
        seconds=request["seconds"],
        engine_runs=request["engine_runs"],
    )
    return dataclasses.asdict(result)


def check_outputs(request: protocol.GateRequest) -> dict[str, Any]:
    from trtd.compiler.verify.verdicts import check_outputs

    result = check_outputs(
        _SAMPLES, precision=request["precision"], min_cosine=request["min_cosine"]
    )
    return dataclasses.asdict(result)


def _require_converters(recipe: protocol.Recipe) -> None:
    for name in recipe["converters"].keys() - {"trtd"}:
        if (version := importlib.import_module(name).__version__) != recipe["converters"][name]:
            raise Unavailable(f"{name} changed to {version} while the build was queued")


def _path(name: str | None, folder: Path = Path()) -> Path | None:
    return folder / name if name else None
