"""Tries a new version before it is published: its drift, and the operator's `before_publish`."""

import asyncio
import hashlib
from dataclasses import dataclass
from typing import NamedTuple

from trtd.base.concurrency import in_thread
from trtd.base.logs import log
from trtd.builds.capacity import ResourceRequest
from trtd.builds.runner import Job, Runner
from trtd.config.schema import CurrentConfig
from trtd.controller.desired import Cause
from trtd.controller.review import Review
from trtd.launcher.errors import TryLater
from trtd.launcher.hook import HookFailed, as_variables, engine_facts, run_hook
from trtd.store.entries import Verdict
from trtd.store.records import Drift


class Findings(NamedTuple):
    causes: tuple[Cause, ...] = ()
    drift: Drift | None = None
    due: str | None = None  # Names the trial that has yet to be run.


@dataclass
class Trials:
    """Their verdicts lie beside the entry, so that none is repeated after a restart."""

    config: CurrentConfig
    runner: Runner

    def __post_init__(self) -> None:
        self._entries = self.runner.entries
        self._calling = asyncio.Lock()  # Like the other hooks, it has one call at a time.

    def findings(self, review: Review) -> Findings:
        causes = list(review.causes())
        if name := self._hook_name(review):
            if not (tested := self._entries.verdict(review.entry.id, name)):
                return Findings(due=name)
            if tested.error:
                causes.append(Cause("hook", f"before_publish failed: {tested.error.rstrip('.')}"))
        return Findings(tuple(causes))

    async def run(self, job: Job, review: Review) -> None:
        if (name := self._hook_name(review)) and not self._entries.verdict(review.entry.id, name):
            await self._save(review, name, await self._call_hook(job, review))

    def _hook_name(self, review: Review) -> str | None:
        hooks = self.config().hooks
        if not hooks.before_publish or not review.is_new:
            return None
        serving = review.serving.id if review.serving else None
        call = (hooks.before_publish, hooks.directory, hooks.timeout, str(review.slot), serving)
        return _named("hook", call)

    async def _call_hook(self, job: Job, review: Review) -> Verdict:
        hooks, entry, serving = self.config().hooks, review.entry, review.serving
        facts = engine_facts(entry.main, entry.folder, entry.manifest.key, is_rollback=False) | {
            "serving_path": serving.main if serving else "",
            "serving_entry": serving.folder if serving else "",
        }
        variables = as_variables(event="before_publish", **review.slot._asdict(), **facts)
        # It runs the engine, which would spoil the timings of a build on the same GPU.
        gpu = ResourceRequest(gpus=job.spec.target.gpu_ids, is_build=False, waits_for_memory=False)
        async with self._calling, self.runner.queue.allocate(job.status, gpu):
            job.status.report("running before_publish")
            try:
                await run_hook(hooks.before_publish, variables, hooks.directory, hooks.timeout)
            except HookFailed as failure:
                return Verdict(error=str(failure))
        log.info("ran a hook", hook="before_publish", slot=str(review.slot))
        return Verdict()

    async def _save(self, review: Review, name: str, verdict: Verdict) -> None:
        try:
            await in_thread(self._entries.save_verdict, review.entry.id, name, verdict)
        except OSError as error:
            raise TryLater(f"cannot write to the store: {error.strerror}") from None


def _named(kind: str, facts: object) -> str:
    return f"{kind}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"
