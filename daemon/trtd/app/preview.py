"""What a run would do, worked out without changing anything."""

import asyncio
import contextlib
import sqlite3
import tempfile
from pathlib import Path

from trtd.base.concurrency import Wakeup
from trtd.builds.environment import BuildEnvironment
from trtd.config.schema import Config
from trtd.controller.decide import Action, NoOp, decide
from trtd.controller.desired import Idle, Outgoing, Removed
from trtd.controller.failures import Failures
from trtd.controller.holds import Holds
from trtd.controller.load_tests import LoadTests
from trtd.controller.observer import Observer
from trtd.controller.planner import Planner
from trtd.controller.slot_table import SlotTable
from trtd.controller.trials import Trials
from trtd.store.history import History
from trtd.store.layout import Layout, Slot
from trtd.store.records import LearnedProfiles
from trtd.watch.catalogue import Catalogue


async def preview(config: Config) -> dict[Slot, tuple[Action, str | None]]:
    """Each slot's next step, and why its published entry will not do."""
    with tempfile.TemporaryDirectory(prefix="trtd-") as name:
        folder, real = Path(name), Layout.of(config)
        _copy_history(real.history, folder / "history")
        builds = BuildEnvironment(config, Layout(config.engines_dir, folder))
        builds.analyser.is_read_only = True
        builds.layout.jobs.mkdir()
        with contextlib.closing(History(folder / "history")) as history:
            catalogue, _ = await asyncio.gather(
                _read_models(config, history), builds.prober.probe()
            )
            failures = Failures(history, config.workers.timeout)
        table = SlotTable(builds.layout, builds.entries, builds.records, lambda _: None)
        table.merge(table.read_disk(), {})
        learned = LearnedProfiles(builds.records)
        planner = Planner(catalogue, table, builds.prober, learned, failures)
        names = {*table.models(), *catalogue.models}
        plans = await builds.analyser.answered(lambda ask: [planner.plan(n, ask) for n in names])
    load_tests = LoadTests(builds.entries, builds.pipeline)
    observer = Observer(
        lambda: config, builds.entries, builds.prober, load_tests, failures, heeds_window=False
    )
    holds = Holds(table, Trials(lambda: config, builds.runner))
    steps: dict[Slot, tuple[Action, str | None]] = {}
    for plan in plans:
        for slot, desired in plan.items():
            table.state(slot).desired = desired
        actions, stale = {}, {}
        for state in map(table.state, plan):
            assessment = observer.look(state, settles_at=0.0, is_building=False)
            if isinstance(state.desired, Idle | Outgoing):
                steps[state.slot] = (NoOp(), None)
            elif not isinstance(state.desired, Removed):
                obstacle = holds.standing(state, assessment.observed.candidate).obstacle
                actions[state] = decide(state.desired, assessment.observed, 1.0, obstacle=obstacle)
                stale[state] = assessment.stale
        steps |= {s.slot: (action, stale[s]) for s, action in holds.together(actions).items()}
    return steps


async def _read_models(config: Config, history: History) -> Catalogue:
    async with asyncio.TaskGroup() as tasks:
        read = Wakeup()
        catalogue = Catalogue(config, history, tasks, lambda _: read.set())
        await catalogue.scan()
        while catalogue.is_catching_up:
            await read.wait()
        catalogue.stop()
    return catalogue


def _copy_history(source: Path, destination: Path) -> None:
    """It holds the failures that a run would not retry, and digests that save reading models."""
    with (
        contextlib.suppress(sqlite3.Error),
        contextlib.closing(sqlite3.connect(f"{source.as_uri()}?mode=ro", uri=True)) as original,
        contextlib.closing(sqlite3.connect(destination)) as copy,
    ):
        original.backup(copy)
