"""The one place that creates the daemon's objects, and gives each just what it uses."""

import pkgutil
from asyncio import TaskGroup
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from trtd.app.commands import Commands
from trtd.app.daemon import Daemon
from trtd.app.reloader import LiveConfig, Reloader
from trtd.app.resync import Resync
from trtd.app.schedule import Schedule
from trtd.base.concurrency import Wakeup, spawn
from trtd.builds.environment import BuildEnvironment
from trtd.builds.runner import Job
from trtd.config.loader import Origin
from trtd.config.metrics import Metrics
from trtd.config.schema import Config
from trtd.control.server import ControlServer
from trtd.controller.audit import Auditor
from trtd.controller.dirty import DirtyModels
from trtd.controller.failures import Failures
from trtd.controller.garbage_collector import GarbageCollector
from trtd.controller.holds import Holds
from trtd.controller.jobs import BuildHere, Jobs
from trtd.controller.keeper import Keeper
from trtd.controller.ledger import Ledger
from trtd.controller.load_tests import LoadTests
from trtd.controller.observer import Observer
from trtd.controller.on_demand import OnDemand
from trtd.controller.outcomes import OutcomeHandler
from trtd.controller.pieces import PiecePlanner
from trtd.controller.planner import Planner
from trtd.controller.published import PublishedSlots
from trtd.controller.publisher import Publisher
from trtd.controller.reconciler import Reconciler
from trtd.controller.recorder import EventRecorder
from trtd.controller.reporter import Reporter
from trtd.controller.rollback import Rollback
from trtd.controller.rows import RowBuilder
from trtd.controller.served import ServedVersions
from trtd.controller.shape_jobs import ShapeJobs
from trtd.controller.slot_table import SlotState, SlotTable
from trtd.controller.subscriber import LazySubscriber, Subscriber
from trtd.controller.timings import Timings
from trtd.controller.trials import Trials
from trtd.metrics.endpoint import Endpoint
from trtd.sources.poller import SourcePoller
from trtd.status.report import ExportState, Report
from trtd.store.entries import Entry
from trtd.store.history import History
from trtd.store.layout import Layout
from trtd.store.locks import Locks
from trtd.store.records import LearnedProfiles
from trtd.store.sources import Sources
from trtd.store.versions import VersionRecords
from trtd.watch.catalogue import Catalogue


def wire_daemon(
    origin: Origin, initial: Config, history: History, locks: Locks, tasks: TaskGroup, once: bool
) -> Daemon:
    config, layout = LiveConfig(initial), Layout.of(initial)
    report_due, rescan_due, probe_due = Wakeup(), Wakeup(), Wakeup()

    # What is known: of the store, the host, the models and the slots.
    builds = BuildEnvironment(initial, layout, report_due.set)
    records = builds.records
    entries, prober, queue, pipeline = builds.entries, builds.prober, builds.queue, builds.pipeline
    queue.paused = layout.paused.exists() and not once
    dirty: DirtyModels = DirtyModels(lambda: [*table.models(), *catalogue.models], report_due.set)
    table = SlotTable(layout, entries, records, dirty.mark)
    catalogue = Catalogue(initial, history, tasks, dirty.mark)
    catalogue.spool = builds.runner.workspaces.spool
    learned, recorder = LearnedProfiles(records), EventRecorder(history)
    failures, load_tests = Failures(history, initial.workers.timeout), LoadTests(entries, pipeline)
    kept = Sources(layout)
    builds.runner.workspaces.sources = kept
    ledger = Ledger(config, table, entries, history, VersionRecords(layout).all())
    keeper = Keeper(layout, ledger, kept, table, catalogue, locks, dirty.mark)

    def host_changed() -> None:
        recorder.probed(prober.targets)
        prober.update_records()
        failures.forget_delays()
        if prober.has_problem:
            probe_due.set()  # Probe again until it clears.
        dirty.mark()

    def host_failed_a_job() -> None:
        prober.invalidate()
        rescan_due.set()

    def room_made() -> None:
        failures.forget_delays()
        dirty.mark()

    def rescanned() -> None:
        collector.notify()
        report_due.set()  # The stored report may have been deleted, or had no room.

    prober.on_change = host_changed

    def report() -> Report:
        return reporter.report()

    # Subscribers. None is imported until the configuration needs it.
    view = (config, PublishedSlots(table, recorder, builds.runner), layout, report_due.set)
    fleet = _lazily(
        lambda: config().uses_fleet, "trtd.fleet.subscriber:FleetSubscriber",
        config, builds, table, catalogue, report_due.set,
    )  # fmt: skip
    exports = _lazily(lambda: config().exports, "trtd.exports.group:ExportGroup", *view)
    sources = SourcePoller(config, catalogue, tasks, report_due.set, once)
    subscribers: list[Subscriber] = [
        sources,
        keeper,
        exports,
        _lazily(lambda: config().hooks.on_publish, "trtd.exports.hooks.hook:PublishHook", *view),
        _lazily(lambda: config().hooks.on_failure, "trtd.exports.hooks.hook:FailureHook", *view),
        fleet,
        _lazily(
            lambda: (remote := config().remote) and remote.report,
            "trtd.fleet.reporter:HostReporter", config, report, report_due.set,
        ),
    ]  # fmt: skip

    def obtain(job: Job, states: Collection[SlotState], build: BuildHere) -> Awaitable[Entry]:
        return others.obtain(job, states, build) if (others := fleet.get()) else build()

    # The reconcile loop.
    observer = Observer(config, entries, prober, load_tests, failures, heeds_window=not once)
    pieces = PiecePlanner(table, prober, learned, entries, observer)
    outcomes = OutcomeHandler(dirty, table, catalogue, pieces, keeper, tasks, host_failed_a_job)
    on_end = outcomes.step_ended
    trials = Trials(config, builds.runner)
    jobs = Jobs(pipeline, queue, load_tests, trials, failures, recorder, tasks, on_end, obtain)
    planner, rows = Planner(catalogue, table, prober, learned, failures), RowBuilder(layout, prober)
    publisher = Publisher(
        layout, entries, table, prober, failures, recorder, tasks, on_end, locks, keeper
    )
    shape_jobs = ShapeJobs(builds.analyser, planner, failures, dirty, tasks)
    holds = Holds(table, trials, ledger)
    served = ServedVersions(config, table, ledger, kept, entries, prober, observer, queue)
    reconciler = Reconciler(
        dirty, table, catalogue, planner, pieces, observer, holds, ledger, served, rows, jobs,
        shape_jobs, publisher, failures, recorder, Timings(config, layout),
        scope=() if once else None,
    )  # fmt: skip

    # What runs beside it.
    auditor = Auditor(
        reconciler,
        dirty,
        table,
        catalogue,
        prober,
        entries,
        load_tests,
        history,
        keeper,
        report_due.set,
    )
    collector = GarbageCollector(
        config, layout, entries, records, dirty, table, catalogue, learned, recorder, locks,
        keeper, room_made,
    )  # fmt: skip
    reporter = Reporter(
        config, layout, table, catalogue, prober, queue, jobs, recorder, auditor, collector, locks
    )
    metrics = Endpoint(
        lambda: Metrics() if once else config().metrics,
        reporter.report,
        table,
        ledger.by_model,
        lambda: (collector.store_bytes, config().store.max_size),
        reconciler.check_liveness,
        report_due.set,
    )
    control = ControlServer(layout.state_dir, lambda request: commands.handle(request))
    resync = Resync(
        config, layout, history, locks, control, dirty, table, catalogue, prober, learned, auditor,
        rescan_due, probe_due, rescanned,
    )  # fmt: skip
    schedule = Schedule(lambda: spawn(tasks, auditor.scheduled(), "audit failed"))
    reloader = Reloader(
        origin, config, builds, failures, dirty, catalogue, schedule, metrics, resync, subscribers,
        report_due.set,
    )  # fmt: skip
    rollback = Rollback(table, entries, history, prober, learned, load_tests, ledger, kept)
    on_demand = OnDemand(dirty, table, catalogue, prober, learned)
    commands: Commands = Commands(
        layout, entries, queue, dirty, table, catalogue, failures, learned, reconciler, auditor,
        collector, reporter, rollback, on_demand, sources, reloader.reload,
    )  # fmt: skip

    recorder.listeners.append(metrics.counters.count)
    reconciler.on_pass += [report_due.set, collector.notify, *(s.notify for s in subscribers)]
    reconciler.on_pass.append(builds.runner.workspaces.tidy_soon)
    metrics.before_readiness.append(resync.notice_losses)
    reporter.sources = sources.statuses
    reporter.problem_sources += [reloader.problems, metrics.problems, rollback.problems]
    reporter.problem_sources.append(resync.problems)
    reporter.problem_sources += [subscriber.problems for subscriber in subscribers]
    reporter.export_state = lambda slot, entry: (
        group.state_of(slot, entry) if (group := exports.get()) else ExportState()
    )
    reporter.note_sources += [resync.notes, *(subscriber.notes for subscriber in subscribers)]
    loops = [
        reconciler.run,
        builds.runner.run,
        collector.run,
        metrics.run,
        resync.rescan,
        resync.reprobe,
    ]
    loops += [catalogue.scan_on_request, catalogue.admit_arrivals, *(s.run for s in subscribers)]
    loops += [lambda: report_due.run_debounced(reporter.save)]
    return Daemon(
        config, catalogue, failures, reconciler, auditor, collector, reporter, commands, control,
        resync, schedule, metrics, subscribers, loops, tasks, once,
    )  # fmt: skip


def _lazily(is_needed: Callable[[], object], name: str, *arguments: object) -> LazySubscriber[Any]:
    return LazySubscriber(is_needed, lambda: pkgutil.resolve_name(name)(*arguments))
