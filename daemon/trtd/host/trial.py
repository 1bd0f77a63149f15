"""Builds a small model and runs it on a GPU that the library does not list, which may still do."""

import asyncio
from pathlib import Path

from trtd.backends.readings import Library, Trial
from trtd.compiler.steps import WriteSample
from trtd.config.profiles import Range
from trtd.config.schema import TargetConfig
from trtd.host.probes import TIMEOUT
from trtd.launcher.child import Child, Interpreter
from trtd.launcher.errors import Crashed, Rejected, TryLater
from trtd.launcher.folders import job_folder
from trtd.recipes.recipe import Recipe
from trtd.runtime import protocol
from trtd.runtime.selftest import IMAGE, INPUT, MODEL

NEEDS_MEMORY = 1 << 30
_SHAPE = (1, *IMAGE)


async def try_gpu(
    jobs_dir: Path,
    config: TargetConfig,
    library: Library,
    gpu: str,
    hosts: list[dict[str, str | int]],
) -> Trial:
    """Tries a recipe with each of `hosts` in turn. Raises TryLater if that settled nothing."""
    errors: list[Exception] = []
    try:
        async with job_folder(jobs_dir) as folder, asyncio.timeout(TIMEOUT * len(hosts)):
            (folder / protocol.OUT).mkdir()
            await Child(folder, Interpreter()).perform(WriteSample())
            for host in hosts:
                try:
                    await _build_and_run(Child(folder, Interpreter.of(config), gpu), library, host)
                except (Rejected, Crashed, TryLater) as error:
                    errors.append(error)
                else:
                    return Trial(capabilities=str(host["capabilities"]))
    except (TimeoutError, OSError, Rejected, Crashed) as error:
        raise TryLater(f"it did not finish: {error or 'no answer in time'}") from None
    if unsettled := next((error for error in errors if isinstance(error, TryLater)), None):
        raise unsettled
    return Trial(error=str(errors[0]).replace(protocol.SEE_LOGS, "").strip())


async def _build_and_run(child: Child, library: Library, host: dict[str, str | int]) -> None:
    recipe = Recipe(
        format=0,
        model="",
        shapes={INPUT: Range(_SHAPE, _SHAPE, _SHAPE)},
        backend=library.backend,
        library=library.version,
        host=host,
    )
    request = {"recipe": recipe.with_defaults(), "plugins": []}
    await child.run("build", request | {"model": f"{protocol.OUT}/{MODEL}"}, object)
    run = {"engine": f"{protocol.OUT}/model.engine", "run": "bounds", "runtime_cache": None}
    await child.run("run_engine", request | run | {"library": library.version}, object)
