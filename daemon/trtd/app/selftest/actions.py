"""What the steps of a self-test do: build the sample model, and load and run its engines."""

import asyncio
import contextlib
import shutil
from collections.abc import Awaitable
from dataclasses import dataclass, replace
from functools import partial

from msgspec import structs

from trtd.backends import backend_named
from trtd.backends.readings import Target
from trtd.base import disk
from trtd.base.errors import TrtdError
from trtd.base.precisions import PRECISIONS, Precision
from trtd.builds import engines
from trtd.builds.capacity import ResourceRequest
from trtd.builds.environment import BuildEnvironment
from trtd.builds.job_status import JobStatus
from trtd.builds.runner import BuildTurn, Job, TargetStep
from trtd.builds.spec import BuildSpec, HostNotReady, Unbuildable, make_spec
from trtd.builds.timing_cache import TimingCache
from trtd.compiler.verify.comparison import UnstableOutputs, compare
from trtd.config.build import BuildConfig, Calibration
from trtd.config.schema import Config
from trtd.models.discovery import ModelFile
from trtd.models.reader import read_model
from trtd.models.results import SourceModel
from trtd.recipes.settings import Settings
from trtd.runtime import protocol
from trtd.runtime.arrays import load_arrays
from trtd.runtime.selftest import CALIBRATION, MODEL
from trtd.store import slots
from trtd.store.entries import Entry
from trtd.store.layout import Layout, Slot

_POLL = 0.1
_SAMPLE = ModelFile(MODEL.removesuffix(".onnx"), MODEL)


class Skipped(Exception):
    """The step could not be tried, which says nothing for or against the target."""


class _Unchecked(BuildSpec):
    """Its build does not load or run the engine, so that those can be steps of their own."""

    @property
    def runs_here(self) -> bool:
        return False


@dataclass(frozen=True)
class Actions:
    config: Config
    builds: BuildEnvironment

    def why_lacking(self, target: Target, precision: Precision) -> str | None:
        """Why the target can have no engine in this precision, whatever the model."""
        if not target.library or target.problem:
            return None
        build = self.config.build.under(target.config.build)
        settings = Settings(
            fallback_precision=PRECISIONS[precision].fallback,
            compute_capabilities=build.compute_capabilities or (),
            hardware_compatibility=build.hardware_compatibility or "none",
        )
        backend = backend_named(target.library.backend)
        why = backend.why_lacking(precision, settings, target.library, target.gpu)
        return why and f"{precision} {why.rpartition('. ')[0]}"  # Less its cure.

    async def spec(self, target: Target, precision: Precision) -> BuildSpec:
        data = Calibration(self.config.models_dir / CALIBRATION)
        calibration = data if PRECISIONS[precision].needs_calibration else None
        build = self.config.build.under(BuildConfig(precision=precision, calibration=calibration))
        reading = read_model(structs.replace(self.config, build=build), _SAMPLE, {})
        model, layers, tools = reading.outcome, reading.layers, self.builds.prober.tools
        if not isinstance(model, SourceModel) or not layers:
            raise TrtdError(f"the sample model cannot be read: {model}")
        work = partial(make_spec, _SAMPLE, model, layers, "default", target, tools)
        spec = await self.builds.analyser.answered(work)
        if not isinstance(spec, BuildSpec):
            assert isinstance(spec, Unbuildable | HostNotReady)
            raise TrtdError(spec.message if isinstance(spec, Unbuildable) else spec.reason)
        return spec

    async def build(self, spec: BuildSpec) -> Entry:
        job = Job(_Unchecked(**vars(replace(spec, gate=None))), JobStatus())
        return await _unless_held(self.builds.pipeline.build(job), job.status)

    def turn(self, spec: BuildSpec) -> contextlib.AbstractAsyncContextManager[BuildTurn]:
        resources = ResourceRequest(gpus=spec.target.gpu_ids, is_build=False)
        return self.builds.runner.turn(Job(spec, JobStatus()), resources)

    async def load(self, spec: BuildSpec, entry: Entry) -> None:
        async with self.turn(spec) as turn:
            await engines.run(turn, turn.stored(entry.main), "nothing")

    async def run(self, spec: BuildSpec, entry: Entry, bound: str) -> str:
        async with self.turn(spec) as turn:
            self._offer(turn, bound)
            await engines.run(turn, turn.stored(entry.main), "samples")
            return self._compared(turn, bound)

    async def reuse_timings(self, spec: BuildSpec) -> int:
        """The size of the saved timings, once the library has read them back and merged them."""
        compatibility = spec.recipe.settings.hardware_compatibility
        cache = TimingCache(self.builds.layout.tuning, spec.target, compatibility)
        if cache.path.with_suffix(".damaged").exists():
            raise TrtdError("TensorRT refused the timings that an earlier build had saved")
        if not (saved := await cache.read()):
            raise TrtdError("the builds saved no timings")
        async with self.turn(spec) as turn:
            await cache.merge(turn.target_child(), saved)
        return len(saved)

    async def run_session(self, spec: BuildSpec, entry: Entry, bound: str) -> str:
        """A container sees only the job's folder, so the client and its engine go there."""
        async with self.turn(spec) as turn:
            layout = Layout(turn.folder / "engines", turn.folder / "state")
            layout.prepare()
            disk.make_folder((layout.entries / entry.id).parent)
            disk.copy_folder(entry.folder, layout.entries / entry.id)
            slots.publish(layout, Slot(spec.target.name, _SAMPLE.name, "default"), entry.id)
            self._offer(turn, bound)
            request = protocol.SessionRequest(engines="engines", model=_SAMPLE.name)
            await turn.run_in_target(TargetStep("run_session", request, object))
            return self._compared(turn, bound)

    def _offer(self, turn: BuildTurn, bound: str) -> None:
        inputs = self.config.models_dir / f"{bound}.inputs.npz"
        shutil.copy(inputs, turn.empty_folder(protocol.SAMPLES))

    def _compared(self, turn: BuildTurn, bound: str) -> str:
        expected = load_arrays(self.config.models_dir / f"{bound}.expected.npz")
        actual = load_arrays(turn.folder / protocol.SAMPLES / f"{bound}.actual.npz")
        least = PRECISIONS[turn.spec.recipe.settings.precision].min_cosine
        found = compare([expected], [actual], least, UnstableOutputs())
        if found.fault:
            raise TrtdError(f"it differs from ONNX Runtime: {found.fault}")
        return f"cosine {found.cosine:.6f} against ONNX Runtime"


async def _unless_held(build: Awaitable[Entry], status: JobStatus) -> Entry:
    """The daemon would wait for free GPU memory, for as long as it takes."""
    task = asyncio.ensure_future(build)
    try:
        while not (await asyncio.wait([task], timeout=_POLL))[0]:
            if status.held_by:
                raise Skipped(f"a build would be {status.held_by}")
        return task.result()
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
