"""Tries stored engines on today's driver and library, and keeps what came of it."""

import contextlib
import re

from trtd.builds.pipeline import Pipeline
from trtd.builds.runner import Job
from trtd.builds.spec import BuildSpec, runs_on
from trtd.launcher.errors import Killed, TryLater
from trtd.runtime.protocol import SEE_LOGS
from trtd.store.entries import Damaged, Entries, Entry, Verdict


class LoadTests:
    def __init__(self, entries: Entries, pipeline: Pipeline) -> None:
        self._entries = entries
        self._pipeline = pipeline
        self._untested: dict[tuple[str, str], str] = {}
        self._passed: set[tuple[str, str]] = set()  # Also in memory, in case the disk is full.

    def has_passed(self, entry: Entry, spec: BuildSpec) -> bool:
        test = (entry.id, _name(spec))
        return test in self._passed or self._entries.verdict(*test) is not None

    def why_untested(self, entry: Entry, spec: BuildSpec) -> str | None:
        if not runs_on(entry.manifest.recipe, spec.target):
            return "this host has no GPU that runs it"
        return spec.target.problem or self._untested.get((entry.id, _name(spec)))

    def try_untested_again(self) -> None:
        self._untested.clear()

    async def run(self, job: Job, entry: Entry) -> Entry | Damaged:
        test = (entry.id, _name(job.spec))
        try:
            verdict = await self._pipeline.load(job, entry)
        except Killed:  # It may have been the engine's doing, so it is tried again.
            raise
        except TryLater as error:  # CUDA failing to start says nothing about an engine.
            self._untested[test] = str(error)
            return entry
        if verdict.error:
            cause = verdict.error.removesuffix(SEE_LOGS).rstrip(". ")
            return self._entries.mark_damaged(entry.id, f"with {_setting(job.spec)}, {cause}")
        self._passed.add(test)
        with contextlib.suppress(OSError):
            self._entries.save_verdict(*test, Verdict())
        return entry


def _setting(spec: BuildSpec) -> str:
    library = f"{spec.recipe.backend} {spec.recipe.library}"
    return f"{library} and driver {spec.target.driver}" if spec.target.driver else library


def _name(spec: BuildSpec) -> str:
    return re.sub(r"[^\w.]+", "-", f"load {spec.target.driver} {spec.recipe.library}")
