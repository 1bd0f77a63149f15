"""The builder's process: it polls the task queues that its targets can serve."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import TypeVar

import msgspec
from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from trtd.builds.outcomes import Rejected, Setback
from trtd.builds.ticket import Ticket
from trtd.concurrency import in_thread
from trtd.config.fleet import Remote
from trtd.config.schema import Config
from trtd.errors import TrtdError
from trtd.fleet.cache import SharedCache
from trtd.fleet.pool.builder import Builder
from trtd.fleet.pool.commission import ACTIVITY, Answer, Commission, Heartbeat, queues_of
from trtd.fleet.pool.temporal import Temporal
from trtd.fleet.pool.workflow import BuildWorkflow
from trtd.fleet.troubles import Unavailable, Unfit
from trtd.fleet.workshop import open_workshop
from trtd.host.survey import Survey
from trtd.logs import log
from trtd.store import scratch
from trtd.store.layout import Layout

T = TypeVar("T")

HEARTBEAT = timedelta(seconds=1)
RECONNECT = 5.0


async def serve(config: Config) -> None:
    remote = config.remote
    assert remote
    assert config.pool
    # A store of its own, so that its eviction cannot touch what a daemon here has published.
    layout = Layout(config.state_dir / "builder", config.state_dir)
    async with open_workshop(config, layout) as workshop:
        for folder in (layout.scratch, layout.jobs):
            scratch.sweep(folder)
        cache = await _once_available(lambda: _open_cache(remote))
        client = await _once_available(Temporal(config.pool).connect)
        while True:
            await _poll_until_the_host_changes(client, Builder(workshop, cache))


async def _open_cache(remote: Remote) -> SharedCache:
    cache = await in_thread(SharedCache, remote)
    await cache.check()
    return cache


async def _once_available(attempt: Callable[[], Awaitable[T]]) -> T:
    while True:
        try:
            return await attempt()
        except Unavailable as error:
            log.warning("will retry", error=str(error))
            await asyncio.sleep(RECONNECT)


async def _poll_until_the_host_changes(client: Client, builder: Builder) -> None:
    survey = builder.workshop.survey
    capacity = _capacity(survey)
    for target in survey.targets.values():
        if target.problem:
            log.warning("target has a problem", target=target.name, problem=target.problem)

    @activity.defn(name=ACTIVITY)
    async def build(commission: str) -> str:
        return msgspec.json.encode(await _answer(builder, commission)).decode()

    async with contextlib.AsyncExitStack() as stack:
        for name, jobs in capacity.items():
            worker = Worker(
                client,
                task_queue=name,
                workflows=[BuildWorkflow],
                activities=[build],
                workflow_runner=UnsandboxedWorkflowRunner(),
                max_cached_workflows=0,  # Or a workflow would first wait for its lost builder.
                max_concurrent_activities=jobs,
                max_heartbeat_throttle_interval=HEARTBEAT,
            )
            await stack.enter_async_context(worker)
        log.info("serving", queues=sorted(capacity))
        # A probe that fails is no reason to end the builds under way.
        while _capacity(survey) in (capacity, {}):
            await asyncio.sleep(survey.config.watch.rescan)
            await survey.probe_if_changed()


def _capacity(survey: Survey) -> dict[str, int]:
    """How many jobs to take from each queue. More would wait here while other builders idle."""
    return {
        name: survey.config.workers.jobs or len(target.gpu_ids) or 1
        for target in survey.targets.values()
        for name in queues_of(target)
    }


async def _answer(builder: Builder, text: str) -> Answer:
    ticket, name = Ticket(), socket.gethostname()
    beating = asyncio.create_task(_beat(name, ticket))
    try:
        await builder.fulfil(msgspec.json.decode(text, type=Commission), ticket)
    except Rejected as rejection:
        log.error("failed", error=str(rejection))
        return Answer(str(rejection))
    except (Setback, TrtdError, OSError, msgspec.DecodeError) as error:
        refuses = isinstance(error, Unfit | msgspec.DecodeError)
        log.warning("refused a job" if refuses else "gave a job back", error=str(error))
        builder.workshop.survey.doubt()
        raise ApplicationError(
            f"the builder {name} {'refused it' if refuses else 'failed'}: {error}",
            non_retryable=refuses,
            category=ApplicationErrorCategory.BENIGN,  # Logged above, without a traceback.
        ) from None
    finally:
        beating.cancel()
    return Answer()


async def _beat(name: str, ticket: Ticket) -> None:
    while True:
        beat = Heartbeat(name, ticket.held_by or ticket.phase, ticket.fraction)
        activity.heartbeat(msgspec.json.encode(beat).decode())
        await asyncio.sleep(HEARTBEAT.total_seconds() / 2)
