"""One file through the daemon's own pipeline and cache, with no daemon and no slot."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

from trtd.builds.outcomes import Setback
from trtd.builds.pipeline import Job, Pipeline
from trtd.builds.queue import Queue
from trtd.builds.ticket import Ticket
from trtd.concurrency import in_thread
from trtd.config.layering import Layers
from trtd.config.profiles import Profile
from trtd.config.schema import Config
from trtd.errors import TrtdError, quoted
from trtd.fleet.extra import require_extra
from trtd.fleet.fetching import Request
from trtd.fleet.supply import Supply
from trtd.fleet.troubles import Unavailable
from trtd.host.survey import Survey
from trtd.models.finding import Found
from trtd.models.outline import Outline
from trtd.models.reader import read_model
from trtd.models.reading import Invalid, Model
from trtd.recipes.orders import Order, Tools, Unbuildable, Unknown, make_order
from trtd.recipes.overlay import under_flags
from trtd.store import scratch
from trtd.store.entries import Entries, Entry
from trtd.store.layout import Layout
from trtd.store.records import Records


@dataclass(frozen=True)
class Built:
    entry: Entry
    was_cached: bool
    notes: tuple[str, ...]


async def build_single(
    config: Config,
    found: Found,
    flags: Callable[[Outline], Profile | None],
    only: str | None,
    tickets: dict[str, Ticket],
) -> dict[str, Built]:
    """Build each profile, or `only` one, for the one target. `tickets` is filled in for display."""
    require_extra(config)
    layout = Layout.of(config)
    layout.prepare()
    scratch.sweep(layout.jobs)
    survey = Survey(config, layout.jobs, Records(layout))
    (model, layers), _ = await asyncio.gather(in_thread(_read, config, found), survey.probe())
    if flagged := flags(model.outline):
        layers = under_flags(layers, flagged, model.outline.inputs)
    orders = _orders(found, model, layers, only, survey)

    queue, entries = Queue(config.workers.jobs, survey.read_gpus), Entries(layout)
    pipeline = Pipeline(layout, entries, queue, config.workers.timeout)
    supply = Supply(lambda: config, layout, entries, pipeline)
    maker = _Maker(layout, entries, pipeline, supply)
    by_key = {order.key: (name, order) for name, order in orders.items()}
    tickets.update({name: Ticket() for name, _ in by_key.values()})
    granting = asyncio.create_task(queue.run())
    try:
        jobs = (maker.obtain(Job(order, tickets[name])) for name, order in by_key.values())
        built = dict(zip(by_key, await asyncio.gather(*jobs), strict=True))
    finally:
        granting.cancel()
    return {name: built[order.key] for name, order in orders.items()}


def _read(config: Config, found: Found) -> tuple[Model, Layers]:
    reading = read_model(config, found, {})
    match reading.outcome:
        case Model() as model:
            assert reading.layers
            return model, reading.layers
        case Invalid(message):
            raise TrtdError(message)
        case unready:
            cause = unready.reason.replace("waiting for", "it needs")
            raise TrtdError(f"{found.file}: {cause}. Try again once its files are whole.")


def _orders(
    found: Found, model: Model, layers: Layers, only: str | None, survey: Survey
) -> dict[str, Order]:
    if only and only not in layers.profiles:
        raise TrtdError(f'{found.file} has no profile "{only}". It has {quoted(layers.profiles)}.')
    (target,) = survey.targets.values()
    tools, orders = Tools(survey.plugins, survey.converters), {}
    for name in [only] if only else layers.profiles:
        match make_order(found, model, layers, name, target, tools):
            case Unbuildable(message) | Unknown(message):
                raise TrtdError(message)
            case order:
                orders[name] = order
    if any(order.recipe.partition for order in orders.values()):
        raise TrtdError(
            f"{found.file} has partition = true, and its pieces do not fit in one file. "
            "Put it in models_dir, and use `trtd run --once`."
        )
    if target.problem:
        raise TrtdError(target.problem)
    return orders


@dataclass
class _Maker:
    layout: Layout
    entries: Entries
    pipeline: Pipeline
    supply: Supply
    built_here: set[str] = field(default_factory=set)

    async def obtain(self, job: Job) -> Built:
        order, entries = job.order, self.entries
        entry = await in_thread(entries.newest_intact, order.key)
        try:
            entry = entry or await self.supply.obtain(Request(job, lambda: self._build(job)))
            if order.gate and not entries.verdict(entry.id, order.gate.id):
                await self.pipeline.check(job, entry)
        except Setback as setback:
            log = self.layout.log(order.key)
            raise TrtdError(f"{order.label}: {setback}\nThe log is {log}") from None
        verdict = entries.verdict(entry.id, order.gate.id) if order.gate else None
        if verdict and verdict.error:
            raise TrtdError(f"{order.label}: {verdict.error}")
        if (link := self.supply.link()) and link.is_owed(entry):
            job.ticket.report("uploading")
            with contextlib.suppress(Unavailable):  # It is logged, and the engine is good.
                await link.share(entry)
        job.ticket.report("done", 1.0)
        notes = (*order.target.notes, *order.slot_notes, *entry.manifest.notes)
        was_cached = entry.id not in self.built_here
        return Built(entry, was_cached, (*notes, *(verdict.notes if verdict else ())))

    async def _build(self, job: Job) -> Entry:
        entry = await self.pipeline.build(job)
        self.built_here.add(entry.id)
        return entry
