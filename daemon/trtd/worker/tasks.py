"""One function for each task. Each imports what it needs, since no interpreter has it all."""

from __future__ import annotations

import dataclasses
import importlib
from pathlib import Path
from typing import Any, cast

from . import libraries, protocol, tether
from .failures import Unavailable
from .partition import Piece

_OUT, _SAMPLES = Path(protocol.OUT), Path(protocol.SAMPLES)


def read_library(request: protocol.LibraryRequest) -> dict[str, Any]:
    return libraries.read(libraries.first_installed(request["backends"]))


def read_gpus(request: object) -> dict[str, Any]:
    from . import gpus

    return gpus.read()


def build(request: protocol.BuildRequest) -> protocol.Made:
    recipe = request["recipe"]
    tether.report("loading the library")
    libraries.require(recipe["backend"], recipe["library"])
    backend = libraries.backend(recipe["backend"])
    tether.await_files()
    return backend.build(request)


def merge_timings(request: protocol.MergeRequest) -> protocol.Merged:
    libraries.require("tensorrt", request["library"])
    from .backends import timings

    return timings.merge(request["hardware_compatibility"])


def exercise(request: protocol.ExerciseRequest) -> protocol.Exercised:
    from . import exercising

    name = request["recipe"]["backend"]
    libraries.require(name, request["library"])
    tether.report("loading the engine")
    return exercising.exercise(libraries.backend(name).load(request), request)


def convert(request: protocol.ConvertRequest) -> list[str]:
    from .precision.convert import convert

    _require_converters(request["recipe"])
    settings = request["recipe"]["settings"]
    return convert(
        Path(request["model"]),
        _OUT,
        precision=settings["precision"],
        keep_fp32=settings["keep_fp32"],
        calibration=_path(request["calibration"]),
        method=settings["calibration_method"] or "minmax",
    )


def partition(request: protocol.PartitionRequest) -> list[Piece]:
    from .partition.cut import partition

    recipe = request["recipe"]
    assert recipe["partition"]
    tether.report("cutting the model into pieces")
    return partition(
        Path(request["model"]),
        _OUT,
        cpu_nodes=recipe["partition"]["cpu_nodes"],
        unparsable=request["unparsable"],
        data=_path(request["data"]),
        shapes=recipe["shapes"],
        values=recipe["values"],
    )


def parse(request: protocol.ParseRequest) -> list[str]:
    libraries.require(request["recipe"]["backend"], request["recipe"]["library"])
    from .backends.parsing import refused_nodes
    from .backends.plugins import load_plugins

    tether.report("parsing the pieces")
    load_plugins(request["plugins"])
    return [name for model in request["models"] for name in refused_nodes(Path(model))]


def check_graph(request: protocol.GateRequest) -> protocol.Finding:
    from .accuracy.gate import check_graph

    recipe = request["recipe"]
    finding = check_graph(
        Path(request["model"]),
        _path(request["converted"]),
        _SAMPLES,
        precision=recipe["settings"]["precision"] if request["converted"] else request["precision"],
        data=_path(request["data"]),
        min_cosine=request["min_cosine"],
        shapes=recipe["shapes"],
        values=recipe["values"],
    )
    return cast(protocol.Finding, dataclasses.asdict(finding))


def check_outputs(request: protocol.GateRequest) -> protocol.Finding:
    from .accuracy.samples import check_outputs

    finding = check_outputs(
        _SAMPLES, precision=request["precision"], min_cosine=request["min_cosine"]
    )
    return cast(protocol.Finding, dataclasses.asdict(finding))


def _require_converters(recipe: protocol.Recipe) -> None:
    for name in ("onnx", "onnxruntime"):
        version = importlib.import_module(name).__version__
        if version != recipe["converters"].get(name, version):
            raise Unavailable(f"{name} changed to {version} while the build was queued")


def _path(name: str | None) -> Path | None:
    return Path(name) if name else None
