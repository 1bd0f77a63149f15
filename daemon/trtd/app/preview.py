"""What a run would do, worked out without changing anything."""

import asyncio
import contextlib
import sqlite3
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from trtd.base.concurrency import Wakeup
from trtd.builds.environment import BuildEnvironment
from trtd.config.schema import Config
from trtd.config.units import format_duration
from trtd.controller.absences import Absences
from trtd.controller.decide import Action, Fail, NoOp, Wait, decide
from trtd.controller.desired import Idle, Outgoing, Removed
from trtd.controller.failures import Failures
from trtd.controller.holds import Holds
from trtd.controller.ledger import Ledger
from trtd.controller.load_tests import LoadTests
from trtd.controller.observer import Observer
from trtd.controller.planner import Planner
from trtd.controller.served import ServedVersions
from trtd.controller.slot_table import SlotState, SlotTable
from trtd.controller.trials import Trials
from trtd.store.history import History
from trtd.store.layout import Layout, Slot
from trtd.store.records import LearnedProfiles
from trtd.store.sources import Sources
from trtd.store.versions import VersionRecords, Versions
from trtd.watch.catalogue import Catalogue


class Step(NamedTuple):
    slot: Slot
    action: Action | Removed
    why: str | None  # Its published entry will not do.


async def preview(config: Config) -> list[Step]:
    """Each slot's next step. One that is pinned, held or failed may have a second before it."""
    with tempfile.TemporaryDirectory(prefix="trtd-") as scratch:
        folder, real = Path(scratch), Layout.of(config)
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
            table.merge(table.read_disk({}), {})
            ledger = Ledger(lambda: config, table, builds.entries, history, _versions(real))
            for model in table.models():
                tracked = catalogue.models.get(model)
                ledger.note_served(model, tracked.reading if tracked else None)
        learned = LearnedProfiles(builds.records)
        planner = Planner(catalogue, table, builds.prober, learned, failures)
        names = {*table.models(), *catalogue.models}
        plans = await builds.analyser.answered(lambda ask: [planner.plan(n, ask) for n in names])
    load_tests = LoadTests(builds.entries, builds.pipeline)
    observer = Observer(
        lambda: config, builds.entries, builds.prober, load_tests, failures, heeds_window=False
    )
    holds = Holds(table, Trials(lambda: config, builds.runner), ledger)
    served = ServedVersions(
        lambda: config, table, ledger, Sources(real), builds.entries, builds.prober, observer,
        builds.queue,
    )  # fmt: skip
    absences = Absences(lambda: config, builds.records, catalogue)
    steps: list[Step] = []
    for name, plan in zip(names, plans, strict=True):
        for slot, desired in plan.items():
            table.state(slot).desired = desired
        for state, entry, key in served.inherit(name):
            state.record = structs.replace(state.record, pin=entry, pinned_key=key)
        actions, stale = {}, {}
        for state in map(table.state, plan):
            assessment = observer.look(state, settles_at=0.0, is_building=False)
            reviewed = None if served.is_pinned(state) else assessment.observed.candidate
            obstacle = holds.standing(state, reviewed).obstacle
            action = decide(state.desired, assessment.observed, 1.0, obstacle=obstacle)
            actions[state], stale[state] = served.own_step(state, action), assessment.stale
        for state, state.action in holds.together(actions).items():
            own = _own_step(state, stale[state], absences, config)
            owed = _owed_step(state, served)
            is_idle = owed and isinstance(own.action, NoOp)
            steps += filter(None, (owed, None if is_idle else own))
    return steps


def _own_step(state: SlotState, stale: str | None, absences: Absences, config: Config) -> Step:
    if state.is_retiring and isinstance(removal := state.desired, Removed):
        if not removal.at_once and (why := absences.why_kept(state)):
            return Step(state.slot, NoOp(), f"{removal.reason}, but {why}")
        waited = time.time() - (state.record.removed_at or time.time())
        left = 0 if removal.at_once else config.watch.retire_after - waited
        when = f"; it retires in {format_duration(left)}" if left > 0 else ""
        return Step(state.slot, removal, f"{removal.reason}{when}")
    if isinstance(state.desired, Idle | Outgoing) or isinstance(state.action, NoOp):
        return Step(state.slot, NoOp(), None)
    return Step(state.slot, state.action, stale)


def _owed_step(state: SlotState, served: ServedVersions) -> Step | None:
    """For the version that the slot must go on serving."""
    if not served.is_needed(state):
        return None
    served.plan(state)
    assessment, action = served.decide(state, 1.0, is_building=False)
    if isinstance(action, NoOp) or (action == state.action and isinstance(action, Fail | Wait)):
        return None
    version = served.ledger.owed_version(state)
    which = f"the {'pinned' if state.record.pin else 'served'} version"
    which += f" {version.id}" if version else ""
    if isinstance(action, Fail):
        action = Fail(f"{which}: {action.message}")
    return Step(state.slot, action, ": ".join(filter(None, (which, assessment.stale))))


def _versions(layout: Layout) -> dict[str, Versions]:
    try:
        return VersionRecords(layout).all()
    except OSError:  # They are private to trtd's user.
        return {}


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
