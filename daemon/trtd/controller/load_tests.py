"""Tries stored engines on today's GPU, driver and library, and keeps what came of it."""

import contextlib

from trtd.backends.readings import Target
from trtd.builds.pipeline import Depth, Pipeline
from trtd.builds.runner import Job
from trtd.builds.spec import BuildSpec, host_check, runs_on
from trtd.launcher.errors import Killed, TryLater
from trtd.runtime.protocol import SEE_LOGS
from trtd.store.entries import Damaged, Entries, Entry, Verdict


class LoadTests:
    def __init__(self, entries: Entries, pipeline: Pipeline) -> None:
        self._entries = entries
        self._pipeline = pipeline
        self._untested: dict[tuple[str, str], str] = {}
        self._found: dict[tuple[str, str], Verdict] = {}  # What a full disk could not take.

    def verdict(self, entry: Entry, target: Target) -> Verdict | None:
        """Of a load test, or of the accuracy gate's run of the engine."""
        test = (entry.id, host_check(target))
        return self._entries.verdict(*test) or self._found.get(test)

    def fault(self, entry: Entry, target: Target) -> str | None:
        """What it did wrong on this GPU, driver and library, if it is known to have."""
        return (self.verdict(entry, target) or Verdict()).error

    def why_untested(self, entry: Entry, spec: BuildSpec) -> str | None:
        if not runs_on(entry.manifest.recipe, spec.target):
            return "this host has no GPU that runs it"
        return spec.target.problem or self._untested.get((entry.id, host_check(spec.target)))

    def try_untested_again(self) -> None:
        self._untested.clear()

    async def run(
        self, job: Job, entry: Entry, depth: Depth, may_wait: bool = False
    ) -> Entry | Damaged:
        """Marks an engine that fails as damaged, so that it is built again."""
        verdict = await self.try_out(job, entry, depth, may_wait)
        if verdict and verdict.error:
            return self._entries.mark_damaged(entry.id, verdict.error)
        return entry

    async def try_out(
        self, job: Job, entry: Entry, depth: Depth, may_wait: bool = False
    ) -> Verdict | None:
        """If the host cannot try it now, gives None, or with `may_wait` raises `TryLater`."""
        test = (entry.id, host_check(job.spec.target))
        if (known := self.verdict(entry, job.spec.target)) and known.error:
            return known  # It may be of wrong outputs, which a bare run would not show.
        try:
            verdict = await self._pipeline.load(job, entry, depth)
        except Killed:  # It may have been the engine's doing, so it is tried again.
            raise
        except TryLater as error:  # CUDA failing to start says nothing about an engine.
            if may_wait:
                raise
            self._untested[test] = str(error)
            return None
        if verdict.error:
            cause = verdict.error.removesuffix(SEE_LOGS).rstrip(". ")
            verdict = Verdict(f"with {_setting(job.spec)}, {cause}", fails_here=True)
        if depth != "load":
            self._found[test] = verdict
            with contextlib.suppress(OSError):
                self._entries.save_verdict(*test, verdict)
        return verdict


def _setting(spec: BuildSpec) -> str:
    library = f"{spec.recipe.backend} {spec.recipe.library}"
    return f"{library} and driver {spec.target.driver}" if spec.target.driver else library
