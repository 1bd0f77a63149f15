"""The steps for one target, in order, and why any of them is skipped."""

import asyncio
import contextlib
import shutil
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import partial

from msgspec import structs

from trtd.app.selftest.report import Outcome, Step
from trtd.backends import backend_named
from trtd.backends.readings import Target
from trtd.base import disk
from trtd.base.accuracy import Limits
from trtd.base.concurrency import stop_task
from trtd.base.errors import TrtdError
from trtd.base.precisions import PRECISIONS, Precision
from trtd.builds import engines
from trtd.builds.capacity import ResourceRequest
from trtd.builds.environment import BuildEnvironment
from trtd.builds.job_status import JobStatus
from trtd.builds.runner import BuildTurn, Job, TargetStep
from trtd.builds.spec import BuildSpec, HostNotReady, Unbuildable, make_spec
from trtd.builds.timing_cache import TimingCache
from trtd.compiler.verify.comparison import Answers, compare
from trtd.compiler.verify.measures import Purpose
from trtd.config.build import BuildConfig, Calibration
from trtd.config.schema import Config
from trtd.config.units import format_size
from trtd.launcher.errors import JobError
from trtd.models.discovery import ModelFile
from trtd.models.reader import read_model
from trtd.models.results import SourceModel
from trtd.recipes.settings import Settings
from trtd.runtime import protocol
from trtd.runtime.arrays import load_arrays
from trtd.runtime.selftest import BATCHES, CALIBRATION, MODEL
from trtd.store import slots
from trtd.store.entries import Entry
from trtd.store.layout import Layout, Slot

_LOG_LINES = 30
_POLL = 0.1
_SAMPLE = ModelFile(MODEL.removesuffix(".onnx"), MODEL)


class Skipped(Exception):
    """The step could not be tried, which says nothing for or against the target."""


class _Unchecked(BuildSpec):
    """Its build does not load or run the engine, so that those can be steps of their own."""

    @property
    def runs_here(self) -> bool:
        return False


@dataclass
class TargetSteps:
    config: Config
    builds: BuildEnvironment
    target: Target
    on_step: Callable[[Step], None]
    _specs: dict[Precision, BuildSpec] = field(default_factory=dict)
    _entries: dict[Precision, Entry] = field(default_factory=dict)

    async def run(self) -> None:
        unprobed = await self._step("probe", None, self._probe)
        unrunnable: dict[Precision, str | None] = {}
        for precision in PRECISIONS:
            if lack := self._why_lacking(precision):
                self.on_step(
                    Step(self.target.name, f"build {precision}", "skipped", lack, applies=False)
                )
                continue
            build, load = partial(self._build, precision), partial(self._load, precision)
            obstacle = await self._step(f"build {precision}", unprobed, build, precision)
            obstacle = await self._step(f"load {precision}", obstacle, load, precision)
            unrunnable[precision] = obstacle
            for bound in BATCHES:
                run = partial(self._run, precision, bound)
                await self._step(f"run {precision} at {bound}", obstacle, run, precision)

        library, name = self.target.library, self.target.name
        if library and not backend_named(library.backend).times_tactics:
            why = f"{library.backend} keeps no timings"
            self.on_step(Step(name, "saved timings", "skipped", why, applies=False))
        else:
            await self._step("saved timings", unprobed, self._timings)
        best = min(unrunnable, key=lambda precision: bool(unrunnable[precision]))
        await self._step("client session", unrunnable[best], partial(self._session, best), best)

    async def _step(
        self,
        name: str,
        obstacle: str | None,
        work: Callable[[], Awaitable[str]],
        precision: Precision | None = None,
    ) -> str | None:
        """Returns why the steps that need this one must be skipped, if they must."""
        began = time.monotonic()
        outcome: Outcome
        outcome, detail = ("skipped", obstacle) if obstacle else await self._attempt(work)
        seconds = round(time.monotonic() - began, 3)
        log = self._log(precision) if outcome == "failed" else ()
        self.on_step(Step(self.target.name, name, outcome, detail, seconds=seconds, log=log))
        return {"passed": None, "failed": f'"{name}" failed', "skipped": detail}[outcome]

    async def _attempt(self, work: Callable[[], Awaitable[str]]) -> tuple[Outcome, str]:
        try:
            return "passed", await work()
        except Skipped as why:
            return "skipped", str(why)
        except (JobError, TrtdError) as error:
            return "failed", str(error).replace(protocol.SEE_LOGS, "").strip()
        except Exception as error:  # The report is wanted most when trtd itself is at fault.
            return "failed", f"{type(error).__name__}: {error}"

    def _why_lacking(self, precision: Precision) -> str | None:
        """Why the target can have no engine in this precision, whatever the model."""
        target = self.target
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

    async def _probe(self) -> str:
        target, library = self.target, self.target.library
        if target.problem or not library:
            raise TrtdError(target.problem or "its library was not read")
        found = f"{library.backend} {library.version}"
        if not backend_named(library.backend).uses_gpu:
            return f"{found} on the CPU"
        return (
            f"{found} on {target.gpu}, driver {target.driver}" if target.gpu else f"{found}, no GPU"
        )

    async def _spec(self, precision: Precision) -> BuildSpec:
        data = Calibration(self.config.models_dir / CALIBRATION)
        calibration = data if PRECISIONS[precision].needs_calibration else None
        build = self.config.build.under(BuildConfig(precision=precision, calibration=calibration))
        reading = read_model(structs.replace(self.config, build=build), _SAMPLE, {})
        model, layers, tools = reading.outcome, reading.layers, self.builds.prober.tools
        if not isinstance(model, SourceModel) or not layers:
            raise TrtdError(f"the sample model cannot be read: {model}")
        work = partial(make_spec, _SAMPLE, model, layers, "default", self.target, tools)
        spec = await self.builds.analyser.answered(work)
        if not isinstance(spec, BuildSpec):
            assert isinstance(spec, Unbuildable | HostNotReady)
            raise TrtdError(spec.message if isinstance(spec, Unbuildable) else spec.reason)
        return spec

    async def _build(self, precision: Precision) -> str:
        spec = self._specs[precision] = await self._spec(precision)
        job = Job(_Unchecked(**vars(replace(spec, gate=None))), JobStatus())
        entry = await _unless_held(self.builds.pipeline.build(job), job.status)
        self._entries[precision] = entry
        return "; ".join(filter(None, [format_size(entry.size), entry.manifest.do_not_share]))

    async def _load(self, precision: Precision) -> str:
        spec, target = self._specs[precision], self.target
        if not spec.runs_here:
            if target.gpu:
                raise Skipped(f"the engine is built for other GPUs than {target.gpu}")
            raise Skipped(
                "the target has gpus = []" if target.config.gpus == () else "no GPU was found"
            )
        async with self._turn(precision) as turn:
            await engines.run(turn, turn.stored(self._entries[precision].main), "nothing")
        return f"on {target.gpu or 'the CPU'}"

    async def _run(self, precision: Precision, bound: str) -> str:
        async with self._turn(precision) as turn:
            self._offer(turn, bound)
            await engines.run(turn, turn.stored(self._entries[precision].main), "samples")
            return f"batch {BATCHES[bound]}, {self._compared(turn, bound)}"

    async def _timings(self) -> str:
        """The library must read the saved timings back, and merge them."""
        if not self._entries:
            raise Skipped("no engine was built")
        precision, entry = min(
            self._entries.items(), key=lambda e: bool(e[1].manifest.do_not_share)
        )
        if why := entry.manifest.do_not_share:
            raise Skipped(f"timings are not saved from such a build: {why}")
        compatibility = self._specs[precision].recipe.settings.hardware_compatibility
        cache = TimingCache(self.builds.layout.tuning, self.target, compatibility)
        if cache.path.with_suffix(".damaged").exists():
            raise TrtdError("TensorRT refused the timings that an earlier build had saved")
        if not (saved := await cache.read()):
            raise TrtdError("the builds saved no timings")
        async with self._turn(precision) as turn:
            await cache.merge(turn.target_child(), saved)
        return f"{format_size(len(saved))}, saved and read back"

    async def _session(self, precision: Precision) -> str:
        """A container sees only the job's folder, so the client and its engine go there."""
        entry = self._entries[precision]
        async with self._turn(precision) as turn:
            layout = Layout(turn.folder / "engines", turn.folder / "state")
            layout.prepare()
            disk.make_folder((layout.entries / entry.id).parent)
            disk.copy_folder(entry.folder, layout.entries / entry.id)
            slots.publish(layout, Slot(self.target.name, _SAMPLE.name, "default"), entry.id)
            self._offer(turn, "opt")
            request = protocol.SessionRequest(engines="engines", model=_SAMPLE.name)
            await turn.run_in_target(TargetStep("run_session", request, object))
            return f"{precision}, {self._compared(turn, 'opt')}"

    def _turn(self, precision: Precision) -> contextlib.AbstractAsyncContextManager[BuildTurn]:
        resources = ResourceRequest(gpus=self.target.gpu_ids, is_build=False)
        return self.builds.runner.turn(Job(self._specs[precision], JobStatus()), resources)

    def _offer(self, turn: BuildTurn, bound: str) -> None:
        inputs = self.config.models_dir / f"{bound}.inputs.npz"
        shutil.copy(inputs, turn.empty_folder(protocol.SAMPLES))

    def _compared(self, turn: BuildTurn, bound: str) -> str:
        expected = load_arrays(self.config.models_dir / f"{bound}.expected.npz")
        actual = load_arrays(turn.folder / protocol.SAMPLES / f"{bound}.actual.npz")
        least = PRECISIONS[turn.spec.recipe.settings.precision].min_cosine
        found = compare(
            [Answers(expected, actual)], Limits(least), dict.fromkeys(expected, Purpose())
        )
        if found.fault:
            raise TrtdError(f"it differs from ONNX Runtime: {found.fault}")
        return f"cosine {found.cosine:.6f} against ONNX Runtime"

    def _log(self, precision: Precision | None) -> tuple[str, ...]:
        spec = self._specs.get(precision) if precision else None
        if not spec or not (path := self.builds.layout.log(spec.key)).exists():
            return ()
        return tuple(path.read_text(errors="replace").splitlines()[-_LOG_LINES:])


async def _unless_held(build: Awaitable[Entry], status: JobStatus) -> Entry:
    """The daemon would wait for free GPU memory, for as long as it takes."""
    task = asyncio.ensure_future(build)
    try:
        while not (await asyncio.wait([task], timeout=_POLL))[0]:
            if status.held_by:
                raise Skipped(f"a build would be {status.held_by}")
        return task.result()
    finally:
        await stop_task(task)
