"""Creates the daemon's parts, and holds them for the loops that work on them."""

import asyncio

from trtd.builds.pipeline import Pipeline
from trtd.builds.queue import Queue
from trtd.concurrency import Bell
from trtd.config.schema import Config
from trtd.host.survey import Survey
from trtd.logs import log
from trtd.models.catalogue import Catalogue
from trtd.recipes.orders import Tools
from trtd.service.board import Board
from trtd.service.failures import Failures
from trtd.service.journal import Journal
from trtd.service.load_tests import LoadTests
from trtd.service.wants import Want, wants_of
from trtd.store.entries import Damaged, Entries
from trtd.store.history import History
from trtd.store.layout import Layout, Slot
from trtd.store.learned import LearnedProfiles
from trtd.store.names import owner_of
from trtd.store.records import Records


class Dirty:
    """The models to look at again, in the order they were marked. A piece marks its model."""

    def __init__(self) -> None:
        self.models: dict[str, None] = {}
        self.bell = Bell()

    def mark(self, name: str) -> None:
        self.models[owner_of(name)] = None
        self.bell.ring()

    def take(self) -> str:
        name = next(iter(self.models))
        del self.models[name]
        return name


class Parts:
    def __init__(self, config: Config, history: History, tasks: asyncio.TaskGroup) -> None:
        self.config = config
        self.history = history
        self.dirty = Dirty()
        self.rescan_bell = Bell()
        self.host_bell = Bell()
        self.report_bell = Bell()
        self.layout = Layout.of(config)
        self.entries = Entries(self.layout)
        self.records = Records(self.layout)
        self.board = Board(self.layout, self.entries, self.records)
        self.learned = LearnedProfiles(self.records)
        self.failures = Failures(history)
        self.failures.allow(config.workers.timeout)
        self.journal = Journal(history)
        self.catalogue = Catalogue(config, history, tasks, self.mark)
        self.survey = Survey(config, self.layout.jobs, self.records, self._host_changed)
        self.queue = Queue(config.workers.jobs, self.survey.read_gpus, self.report_bell.ring)
        self.pipeline = Pipeline(self.layout, self.entries, self.queue, config.workers.timeout)
        self.load_tests = LoadTests(self.entries, self.pipeline)

    @property
    def tools(self) -> Tools:
        return Tools(self.survey.plugins, self.survey.converters)

    def wants(self, name: str) -> dict[Slot, Want]:
        states = self.board.of_model(name).items()
        occupied = [slot for slot, state in states if state.published or state.record.pin]
        return wants_of(
            name, self.catalogue, occupied, self.survey.targets, self.tools, self.learned
        )

    def mark(self, name: str | None = None) -> None:
        """With no name, every model."""
        for model in [name] if name else [*self.board.models(), *self.catalogue.models]:
            self.dirty.mark(model)
        self.report_bell.ring()

    def mark_damaged(self, damaged: Damaged) -> None:
        for state in self.board.everything():
            if state.entry and state.entry.id == damaged.id:
                log.warning("stale", slot=str(state.slot), reason=damaged.reason)
                state.published = damaged
                self.mark(state.slot.model)

    def reconfigure(self, config: Config) -> None:
        self.config = self.survey.config = config
        self.queue.jobs, self.pipeline.timeout = config.workers.jobs, config.workers.timeout
        self.failures.allow(config.workers.timeout)
        self.queue.reconsider()
        self.catalogue.reconfigure(config)

    def _host_changed(self) -> None:
        self.journal.surveyed(self.survey.targets)
        self.survey.update_records()
        self.failures.forget_delays()
        if any(target.problem for target in self.survey.targets.values()):
            self.host_bell.ring()  # Whoever found the problem, it is probed again until it clears.
        self.mark()
