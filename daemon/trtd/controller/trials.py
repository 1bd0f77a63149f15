"""Tries a new version before it is published: its drift, and the operator's `before_publish`."""

import asyncio
import hashlib
from collections.abc import Callable
from typing import NamedTuple, Protocol

from trtd.base.concurrency import in_thread
from trtd.base.logs import log
from trtd.builds import drift
from trtd.builds.capacity import ResourceRequest
from trtd.builds.runner import Job, Runner
from trtd.config.schema import CurrentConfig
from trtd.controller.desired import Cause
from trtd.controller.review import Review
from trtd.launcher.errors import TryLater
from trtd.launcher.hook import HookFailed, as_variables, engine_facts, run_hook
from trtd.models.results import SourceModel
from trtd.recipes.recipe import Recipe
from trtd.store.entries import Entry, Verdict
from trtd.store.records import Drift
from trtd.store.sources import Sources


class Findings(NamedTuple):
    causes: tuple[Cause, ...] = ()
    drift: Drift | None = None
    due: str | None = None  # Names the trial that has yet to be run.


class Verdicts(Protocol):
    def verdict(self, id: str, check: str) -> Verdict | None: ...

    def save_verdict(self, id: str, check: str, verdict: Verdict) -> None: ...


class Trials:
    """By default their verdicts lie beside the entry, so that none is repeated after a restart."""

    def __init__(
        self,
        config: CurrentConfig,
        runner: Runner,
        verdicts: Verdicts | None = None,
        source_of: Callable[[Recipe], SourceModel | None] | None = None,
    ) -> None:
        self.config = config
        self._runner = runner
        self._verdicts = verdicts or runner.entries
        self._source_of = source_of or Sources(runner.layout).model_of
        self._calling = asyncio.Lock()  # Like the other hooks, it has one call at a time.

    def findings(self, review: Review) -> Findings:
        causes, found = list(review.causes()), None
        if name := _drift_name(review):
            if not (measured := self._verdicts.verdict(review.entry.id, name)):
                return Findings(due=name)
            found, verify = Drift(measured.drift, *measured.notes), review.spec.admission.verify
            limit = verify.max_drift if verify.limits_drift else None
            if limit is not None and (found.value is None or found.value > limit):
                causes.append(
                    Cause("drift", f"verify.max_drift is {limit:g}, and its drift {found}")
                )
        if name := self._hook_name(review):
            if not (tested := self._verdicts.verdict(review.entry.id, name)):
                return Findings(due=name)
            if tested.error:
                causes.append(Cause("hook", f"before_publish failed: {tested.error.rstrip('.')}"))
        return Findings(tuple(causes), found)

    async def run(self, job: Job, review: Review) -> None:
        """Runs the one that is due."""
        if name := self.findings(review).due:
            trial = self._measure_drift if name == _drift_name(review) else self._call_hook
            verdict = await trial(job, review)
            try:
                await in_thread(self._verdicts.save_verdict, review.entry.id, name, verdict)
            except OSError as error:
                raise TryLater(f"cannot write to the store: {error.strerror}") from None

    async def _measure_drift(self, job: Job, review: Review) -> Verdict:
        assert review.serving
        recipe, samples = review.serving.manifest.recipe, review.spec.admission.samples
        found = Drift(None, "the serving version's source is not in the store")
        if samples and (serving := await in_thread(self._source_of, recipe)):
            found = await drift.measure(self._runner, job, serving, recipe, samples)
        return Verdict(drift=found.value, notes=(found.summary,))

    def _hook_name(self, review: Review) -> str | None:
        hooks = self.config().hooks
        if not hooks.before_publish or not review.is_new:
            return None
        serving = review.replaced.id if review.replaced else None
        call = (hooks.before_publish, hooks.directory, hooks.timeout, str(review.slot), serving)
        return _named("hook", call)

    async def _call_hook(self, job: Job, review: Review) -> Verdict:
        hooks, entry = self.config().hooks, review.entry
        found = review.replaced and self._runner.entries.open(review.replaced.id)
        serving = found if isinstance(found, Entry) else None
        facts = engine_facts(entry.main, entry.folder, entry.manifest.key, is_rollback=False) | {
            "serving_path": serving.main if serving else "",
            "serving_entry": serving.folder if serving else "",
        }
        variables = as_variables(event="before_publish", **review.slot._asdict(), **facts)
        # It runs the engine, which would spoil the timings of a build on the same GPU.
        gpu = ResourceRequest(gpus=job.spec.target.gpu_ids, is_build=False, waits_for_memory=False)
        async with self._calling, self._runner.queue.allocate(job.status, gpu):
            job.status.report("running before_publish")
            try:
                await run_hook(hooks.before_publish, variables, hooks.directory, hooks.timeout)
            except HookFailed as failure:
                return Verdict(error=str(failure))
        log.info("ran a hook", hook="before_publish", slot=str(review.slot))
        return Verdict()


def _drift_name(review: Review) -> str | None:
    admission, serving = review.spec.admission, review.serving
    if not serving or not review.has_new_weights or not admission.samples:
        return None
    return _named("drift", (serving.id, admission.samples.sha256, admission.verify.max_samples))


def _named(kind: str, facts: object) -> str:
    return f"{kind}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"
