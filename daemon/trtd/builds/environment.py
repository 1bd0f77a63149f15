"""What it takes to build, check and store entries, with or without a daemon."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from trtd.base.concurrency import stop_task
from trtd.builds.pipeline import Pipeline
from trtd.builds.queue import Queue
from trtd.builds.runner import Runner
from trtd.builds.shape_analysis import ShapeAnalyser
from trtd.config.schema import Config
from trtd.host.prober import HostProber
from trtd.store.entries import Entries
from trtd.store.layout import Layout
from trtd.store.records import Records


class BuildEnvironment:
    def __init__(
        self, config: Config, layout: Layout, on_queue_change: Callable[[], None] = lambda: None
    ) -> None:
        self.layout = layout
        self.entries = Entries(layout)
        self.records = Records(layout)
        self.prober = HostProber(config, layout.jobs, self.records)
        self.queue = Queue(config.workers.jobs, self.prober.read_gpus, on_queue_change)
        self.runner = Runner(layout, self.entries, self.queue, config.workers.timeout, self.prober)
        self.analyser = ShapeAnalyser(self.runner, self.records)
        self.pipeline = Pipeline(self.runner)

    def reconfigure(self, config: Config) -> None:
        self.queue.jobs, self.runner.timeout = config.workers.jobs, config.workers.timeout
        self.queue.reconsider()


@contextlib.asynccontextmanager
async def open_environment(config: Config, layout: Layout) -> AsyncIterator[BuildEnvironment]:
    """For a command with no daemon: its folders exist, and its runner runs."""
    layout.prepare()
    environment = BuildEnvironment(config, layout)
    running = asyncio.create_task(environment.runner.run())
    try:
        yield environment
    finally:
        await stop_task(running)
