"""What it takes to build or check an entry with no daemon, as `import` and `pool-worker` do."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from trtd.builds.pipeline import Pipeline
from trtd.builds.queue import Queue
from trtd.config.schema import Config
from trtd.host.survey import Survey
from trtd.store.entries import Entries
from trtd.store.layout import Layout
from trtd.store.records import Records


@dataclass(frozen=True)
class Workshop:
    layout: Layout
    entries: Entries
    survey: Survey
    pipeline: Pipeline


@contextlib.asynccontextmanager
async def open_workshop(config: Config, layout: Layout) -> AsyncIterator[Workshop]:
    layout.prepare()
    survey, entries = Survey(config, layout.jobs, Records(layout)), Entries(layout)
    await survey.probe()
    queue = Queue(config.workers.jobs, survey.read_gpus)
    pipeline = Pipeline(layout, entries, queue, config.workers.timeout)
    granting = asyncio.create_task(queue.run())
    try:
        yield Workshop(layout, entries, survey, pipeline)
    finally:
        granting.cancel()
