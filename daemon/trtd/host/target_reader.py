"""Reads one target: asks its library, tries a GPU that is not listed, and lets "auto" choose."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from trtd.backends import AUTO, backend_named
from trtd.backends.readings import Gpus, Library, Target, Trial
from trtd.backends.targets import ProbeFailed, TargetRecord, assess, eligible
from trtd.compiler.steps import WriteSample
from trtd.config.profiles import Range
from trtd.config.schema import TargetConfig
from trtd.config.units import format_size
from trtd.host import probes
from trtd.launcher.child import Child, Interpreter
from trtd.launcher.errors import Crashed, Rejected, TryLater
from trtd.launcher.folders import job_folder
from trtd.recipes.recipe import Recipe
from trtd.runtime import protocol
from trtd.runtime.selftest import IMAGE, INPUT, MODEL

Reading = tuple[Target, TargetRecord | None]
NEEDS_MEMORY = 1 << 30
_SHAPE = (1, *IMAGE)


@dataclass
class TargetReader:
    """For one probe of the host."""

    jobs_dir: Path
    name: str
    config: TargetConfig
    capabilities: tuple[int, ...]
    before: TargetRecord | None
    gpus: "asyncio.Future[Gpus | ProbeFailed]"
    # Kept from probe to probe, so that a GPU that has refused is left alone.
    failed_trials: dict[object, Trial]

    async def read(self, backends: tuple[str, ...]) -> Reading:
        target, record = await self._with_first_of(backends)
        if self.config.backend == "auto" and _is_unserved(target) and target.library:
            left = target.library.backend
            other, its_record = await self._with_first_of(tuple(b for b in AUTO if b != left))
            if not other.problem:
                note = f'backend "auto" passed over {left}: {target.problem}'
                return structs.replace(other, notes=(*other.notes, note)), its_record
        return target, record

    async def _with_first_of(self, backends: tuple[str, ...]) -> Reading:
        gpu = None
        # A container runner's command line names a GPU even when the job does not use it.
        if self.config.command and isinstance(found := await asyncio.shield(self.gpus), Gpus):
            gpu = next((gpu.id for gpu in eligible(self.config, found)), None)
        library = await probes.read_library(self.jobs_dir, self.config, backends, gpu)
        found = await asyncio.shield(self.gpus)
        target, record = self._assess(library, found)
        if _is_unserved(target) and isinstance(found, Gpus):
            return await self._after_trial(target, found) or (target, record)
        return target, record

    async def _after_trial(self, target: Target, gpus: Gpus) -> Reading | None:
        library, kind = target.library, target.gpu
        assert library
        assert kind
        if not (hosts := backend_named(library.backend).trial_recipes(library, kind)):
            return None
        own = (gpu for gpu in gpus.gpus if gpu.id in target.gpu_ids)
        gpu = max(own, key=lambda gpu: gpu.free_memory or 0)
        subject = (self.name, library.version, library.cuda, kind, target.driver)
        if not (result := self.failed_trials.get(subject)):
            if gpu.free_memory is not None and gpu.free_memory < NEEDS_MEMORY:
                problem = (
                    f"{library.backend} does not list {kind}, so a small model must be tried on "
                    f"it. Free {format_size(NEEDS_MEMORY)} of its memory for that."
                )
                return structs.replace(target, gpu_problem=problem), self.before
            try:
                result = await _try_gpu(self.jobs_dir, self.config, library, gpu.id, hosts)
                if result.error:
                    self.failed_trials[subject] = result
            except TryLater as error:
                result = Trial(error=str(error))
        trials = library.trials | {kind.capability: result}
        return self._assess(structs.replace(library, trials=trials), gpus)

    def _assess(self, library: Library | ProbeFailed, gpus: Gpus | ProbeFailed) -> Reading:
        return assess(self.name, self.config, self.before, library, gpus, self.capabilities)


def _is_unserved(target: Target) -> bool:
    """All that is wrong is that its library cannot run on its GPU."""
    return bool(target.problem) and target.problem == target.incompatibility


async def _try_gpu(
    jobs_dir: Path,
    config: TargetConfig,
    library: Library,
    gpu: str,
    hosts: list[dict[str, str | int]],
) -> Trial:
    """Builds a small model and runs it on a GPU that the library does not list, which may still do.

    Tries a recipe with each of `hosts` in turn. Raises TryLater if that settled nothing.
    """
    errors: list[Exception] = []
    try:
        async with job_folder(jobs_dir) as folder, asyncio.timeout(probes.TIMEOUT * len(hosts)):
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
