"""Tries stored engines on today's driver and library, and keeps what came of it."""

import contextlib
import re

from trtd.builds.outcomes import Setback
from trtd.builds.pipeline import Job, Pipeline
from trtd.recipes.orders import Order, runs_on
from trtd.store.entries import Damaged, Entries, Entry, Verdict
from trtd.worker.protocol import SEE_LOGS


class LoadTests:
    def __init__(self, entries: Entries, pipeline: Pipeline) -> None:
        self._entries = entries
        self._pipeline = pipeline
        self._untested: dict[tuple[str, str], str] = {}
        self._passed: set[tuple[str, str]] = set()  # Also in memory, in case the disk is full.

    def has_passed(self, entry: Entry, order: Order) -> bool:
        test = (entry.id, _name(order))
        return test in self._passed or self._entries.verdict(*test) is not None

    def why_untested(self, entry: Entry, order: Order) -> str | None:
        if not runs_on(entry.manifest.recipe, order.target):
            return "this host has no GPU that runs it"
        return order.target.problem or self._untested.get((entry.id, _name(order)))

    def try_untested_again(self) -> None:
        self._untested.clear()

    async def run(self, job: Job, entry: Entry) -> Entry | Damaged:
        test = (entry.id, _name(job.order))
        try:
            verdict = await self._pipeline.load(job, entry)
        except Setback as setback:  # CUDA failing to start says nothing about an engine.
            self._untested[test] = str(setback)
            return entry
        if verdict.error:
            cause = verdict.error.removesuffix(SEE_LOGS).rstrip(". ")
            return self._entries.condemn(entry.id, f"with {_setting(job.order)}, {cause}")
        self._passed.add(test)
        with contextlib.suppress(OSError):
            self._entries.save_verdict(*test, Verdict())
        return entry


def _setting(order: Order) -> str:
    library = f"{order.recipe.backend} {order.recipe.library}"
    return f"{library} and driver {order.target.driver}" if order.target.driver else library


def _name(order: Order) -> str:
    return re.sub(r"[^\w.]+", "-", f"load {order.target.driver} {order.recipe.library}")
