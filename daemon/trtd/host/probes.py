"""Runs the short-lived children that read the driver, the GPUs and a target's library."""

import asyncio
import importlib.metadata
from pathlib import Path
from typing import TypeVar

from trtd.backends.readings import Gpus, Library
from trtd.backends.targets import ProbeFailed
from trtd.config.schema import TargetConfig
from trtd.launcher.child import Child, Interpreter
from trtd.launcher.errors import Crashed, JobError
from trtd.launcher.folders import probe_folder
from trtd.recipes import passes
from trtd.runtime import protocol

T = TypeVar("T")

# Long enough for a container runner to start cold.
TIMEOUT = 120.0


async def read_library(
    jobs_dir: Path, config: TargetConfig, backends: tuple[str, ...], gpu: str | None
) -> Library | ProbeFailed:
    request = protocol.LibraryRequest(backends=list(backends))
    return await _probe(jobs_dir, Interpreter.of(config), "read_library", request, Library, gpu)


async def read_gpus(jobs_dir: Path, configs: list[TargetConfig]) -> Gpus | ProbeFailed:
    # On Jetson only the consumer's interpreter may have PyCUDA, and nothing has NVML.
    others = (Interpreter.of(config) for config in configs if not config.command)
    for interpreter in dict.fromkeys([Interpreter(), *others]):
        found = await _probe(jobs_dir, interpreter, "read_gpus", {}, Gpus, None)
        if isinstance(found, Gpus) and found.source != "none":
            return found
        if isinstance(found, ProbeFailed) and interpreter == Interpreter():
            return found
    return Gpus()


def converter_versions() -> dict[str, str]:
    """Of the libraries that passes use, which run in trtd's own interpreter."""
    versions = dict[str, str]()
    for name in (*passes.LIBRARIES, "onnxruntime-gpu"):
        for package in importlib.metadata.distributions(name=name):
            versions.setdefault(name.removesuffix("-gpu"), package.version)
    return versions


async def _probe(
    jobs_dir: Path,
    interpreter: Interpreter,
    task: protocol.Task,
    request: object,
    answer: type[T],
    gpu: str | None,
) -> T | ProbeFailed:
    try:
        async with probe_folder(jobs_dir) as folder, asyncio.timeout(TIMEOUT):
            return await Child(folder, interpreter, gpu).run(task, request, answer)
    except Crashed as crash:
        return ProbeFailed(f"The probe in {interpreter} failed: {crash}. Try it by hand.")
    except JobError as error:
        return ProbeFailed(str(error))
    except TimeoutError:
        return ProbeFailed(f"{interpreter} gave no answer in {TIMEOUT:.0f}s. Try it by hand.")
    except OSError as error:
        return ProbeFailed(f"Cannot write in {jobs_dir}: {error.strerror}. Make room there.")
