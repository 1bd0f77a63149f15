"""The steps for one target, in order, and why any of them is skipped."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from trtd.app.selftest.actions import Actions, Skipped
from trtd.app.selftest.report import Outcome, Step
from trtd.backends import backend_named
from trtd.backends.readings import Target
from trtd.base.errors import TrtdError
from trtd.base.precisions import PRECISIONS, Precision
from trtd.builds.spec import BuildSpec
from trtd.config.units import format_size
from trtd.launcher.errors import JobError
from trtd.runtime import protocol
from trtd.runtime.selftest import BATCHES
from trtd.store.entries import Entry

_LOG_LINES = 30


@dataclass
class TargetSteps:
    actions: Actions
    target: Target
    on_step: Callable[[Step], None]
    _specs: dict[Precision, BuildSpec] = field(default_factory=dict)
    _entries: dict[Precision, Entry] = field(default_factory=dict)

    async def run(self) -> None:
        unprobed = await self._step("probe", None, self._probe)
        unrunnable: dict[Precision, str | None] = {}
        for precision in PRECISIONS:
            if lack := self.actions.why_lacking(self.target, precision):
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

    async def _build(self, precision: Precision) -> str:
        spec = self._specs[precision] = await self.actions.spec(self.target, precision)
        entry = self._entries[precision] = await self.actions.build(spec)
        return "; ".join(filter(None, [format_size(entry.size), entry.manifest.do_not_share]))

    async def _load(self, precision: Precision) -> str:
        spec, target = self._specs[precision], self.target
        if not spec.runs_here:
            if target.gpu:
                raise Skipped(f"the engine is built for other GPUs than {target.gpu}")
            raise Skipped(
                "the target has gpus = []" if target.config.gpus == () else "no GPU was found"
            )
        await self.actions.load(spec, self._entries[precision])
        return f"on {target.gpu or 'the CPU'}"

    async def _run(self, precision: Precision, bound: str) -> str:
        found = await self.actions.run(self._specs[precision], self._entries[precision], bound)
        return f"batch {BATCHES[bound]}, {found}"

    async def _timings(self) -> str:
        if not self._entries:
            raise Skipped("no engine was built")
        precision, entry = min(
            self._entries.items(), key=lambda e: bool(e[1].manifest.do_not_share)
        )
        if why := entry.manifest.do_not_share:
            raise Skipped(f"timings are not saved from such a build: {why}")
        size = await self.actions.reuse_timings(self._specs[precision])
        return f"{format_size(size)}, saved and read back"

    async def _session(self, precision: Precision) -> str:
        found = await self.actions.run_session(
            self._specs[precision], self._entries[precision], "opt"
        )
        return f"{precision}, {found}"

    def _log(self, precision: Precision | None) -> tuple[str, ...]:
        spec = self._specs.get(precision) if precision else None
        if not spec or not (path := self.actions.builds.layout.log(spec.key)).exists():
            return ()
        return tuple(path.read_text(errors="replace").splitlines()[-_LOG_LINES:])
