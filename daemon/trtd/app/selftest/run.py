"""Sets up the temporary store and the sample model, and tests each target in turn."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from msgspec import structs

from trtd.app.selftest.report import Redactor, Report, Step
from trtd.app.selftest.steps import TargetSteps
from trtd.base.errors import TrtdError
from trtd.builds.environment import open_environment
from trtd.compiler.steps import WriteSample
from trtd.config.build import BuildConfig
from trtd.config.profiles import Profile, Span
from trtd.config.schema import Config, Workers
from trtd.launcher.child import Child, Interpreter
from trtd.launcher.errors import JobError
from trtd.launcher.folders import job_folder
from trtd.runtime import protocol
from trtd.runtime.selftest import BATCHES
from trtd.store.layout import Layout

LONGEST_STEP = 600.0
# The settings that are about the builder. The others are about the operator's own models.
_KEPT = (
    "workspace", "tune", "optimization_level", "tf32", "sparse_weights", "tactic_sources",
    "compute_capabilities", "hardware_compatibility", "version_compatible", "plugins",
)  # fmt: skip


async def self_test(config: Config, on_step: Callable[[Step], None]) -> Report:
    """Of `config` it uses only the targets and their builders' settings."""
    steps: list[Step] = []
    with tempfile.TemporaryDirectory(prefix="trtd-selftest-") as name:
        folder = Path(name)
        redact = Redactor((t.command for t in config.targets.values()), os.environ, folder)

        def note(step: Step) -> None:
            log = tuple(map(redact, step.log))
            steps.append(structs.replace(step, detail=redact(step.detail), log=log))
            on_step(steps[-1])

        config = _isolated(config, folder)
        async with open_environment(config, Layout.of(config)) as builds:
            await _write_sample(builds.layout.jobs, config.models_dir)
            await builds.prober.probe()
            for target in builds.prober.targets.values():
                await TargetSteps(config, builds, target, note).run()
    return Report.of(builds.prober, steps)


def _isolated(config: Config, folder: Path) -> Config:
    def kept(build: BuildConfig) -> BuildConfig:
        return BuildConfig(**{name: getattr(build, name) for name in _KEPT})

    return Config(
        folder / "models",
        folder / "engines",
        folder / "state",
        workers=Workers(timeout=min(config.workers.timeout, LONGEST_STEP)),
        targets={n: structs.replace(t, build=kept(t.build)) for n, t in config.targets.items()},
        build=kept(config.build),
        profiles={"default": Profile(batch=Span(**BATCHES))},
    )


async def _write_sample(jobs_dir: Path, models_dir: Path) -> None:
    async with job_folder(jobs_dir) as folder:
        (folder / protocol.OUT).mkdir()
        try:
            await Child(folder, Interpreter()).perform(WriteSample())
        except JobError as error:
            raise TrtdError(f"Cannot make the sample model: {error}. Reinstall trtd.") from None
        shutil.move(folder / protocol.OUT, models_dir)
