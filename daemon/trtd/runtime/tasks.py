"""The tasks of a target's interpreter. Each imports what it needs, since none has it all."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from trtd.runtime import libraries, parent_link, protocol


def read_library(request: protocol.LibraryRequest) -> dict[str, Any]:
    return libraries.read(libraries.first_installed(request["backends"]))


def read_gpus(request: object) -> dict[str, Any]:
    from trtd.runtime import gpus

    return gpus.read()


def build(request: protocol.BuildRequest) -> protocol.BuildResult:
    recipe = request["recipe"]
    parent_link.report("loading the library")
    libraries.require(recipe["backend"], recipe["library"])
    backend = libraries.backend(recipe["backend"])
    parent_link.await_files()
    return backend.build(request)


def try_parser(request: protocol.BuildRequest) -> None:
    """Is refused as `build` would be, before it compiles anything."""
    libraries.require(request["recipe"]["backend"], request["recipe"]["library"])
    from trtd.runtime.plans import parsed

    parent_link.await_files()
    parsed(request)


def merge_timings(request: protocol.MergeRequest) -> protocol.MergeResult:
    libraries.require("tensorrt", request["library"])
    from trtd.runtime import builder

    return builder.merge_timings(request["hardware_compatibility"])


def run_engine(request: protocol.RunRequest) -> protocol.RunResult:
    from trtd.runtime import checks

    name = request["recipe"]["backend"]
    libraries.require(name, request["library"])
    parent_link.report("loading the engine")
    backend = libraries.backend(name)
    parent_link.await_files()
    return checks.run_engine(backend.load(request), request)


def run_session(request: protocol.SessionRequest) -> None:
    from trtd.runtime.selftest import run_session

    run_session(request)


def parse(request: protocol.ParseRequest) -> list[str]:
    libraries.require(request["recipe"]["backend"], request["recipe"]["library"])
    from trtd.runtime.plans import refused_nodes
    from trtd.runtime.plugins import load_plugins

    parent_link.report("parsing the pieces")
    load_plugins(request["plugins"])
    return [name for model in request["models"] for name in refused_nodes(Path(model))]
