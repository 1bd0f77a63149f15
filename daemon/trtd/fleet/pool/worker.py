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

from trtd.base import scratch
from trtd.base.concurrency import in_thread
from trtd.base.errors import TrtdError
from trtd.base.logs import log
from trtd.builds.environment import open_environment
from trtd.builds.job_status import JobStatus
from trtd.config.fleet import Remote
from trtd.config.schema import Config
from trtd.fleet.cache import SharedCache
from trtd.fleet.errors import FleetUnavailable, Unusable
from trtd.fleet.pool.builder import Builder
from trtd.fleet.pool.messages import (
    ACTIVITY,
    Heartbeat,
    PoolBuildRequest,
    PoolBuildResult,
    queues_of,
)
from trtd.fleet.pool.temporal import BuildWorkflow, Temporal
from trtd.fleet.signatures import Keyring
from trtd.host.prober import HostProber
from trtd.launcher.errors import JobError, Rejected
from trtd.store.layout import Layout

T = TypeVar("T")

HEARTBEAT = timedelta(seconds=1)
RECONNECT = 5.0


async def serve(config: Config) -> None:
    remote = config.remote
    assert remote
    assert config.pool
    if not Keyring(remote).may_replace:
        log.warning("hosts will refuse this builder's engines", cure="Set remote.signing_key.")
    # A store of its own, so that its eviction cannot touch what a daemon here has published.
    layout = Layout(config.state_dir / "builder", config.state_dir)
    async with open_environment(config, layout) as environment:
        for folder in (layout.scratch, layout.jobs):
            scratch.sweep(folder)
        await environment.prober.probe()
        cache = await _once_available(lambda: _open_cache(remote))
        client = await _once_available(Temporal(config.pool).connect)
        while True:
            await _poll_until_the_host_changes(client, Builder(environment, cache))


async def _open_cache(remote: Remote) -> SharedCache:
    cache = await in_thread(SharedCache, remote)
    await cache.check()
    return cache


async def _once_available(attempt: Callable[[], Awaitable[T]]) -> T:
    while True:
        try:
            return await attempt()
        except FleetUnavailable as error:
            log.warning("will retry", error=str(error))
            await asyncio.sleep(RECONNECT)


async def _poll_until_the_host_changes(client: Client, builder: Builder) -> None:
    prober = builder.environment.prober
    capacity = _capacity(prober)
    for target in prober.targets.values():
        if target.problem:
            log.warning("target has a problem", target=target.name, problem=target.problem)

    @activity.defn(name=ACTIVITY)
    async def build(request: str) -> str:
        return msgspec.json.encode(await _answer(builder, request)).decode()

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
        while _capacity(prober) in (capacity, {}):
            await asyncio.sleep(prober.config.watch.rescan)
            await prober.probe_if_changed()


def _capacity(prober: HostProber) -> dict[str, int]:
    """How many jobs to take from each queue. More would wait here while other builders idle."""
    return {
        name: prober.config.workers.jobs or len(target.gpu_ids) or 1
        for target in prober.targets.values()
        for name in queues_of(target)
    }


async def _answer(builder: Builder, text: str) -> PoolBuildResult:
    status, name = JobStatus(), socket.gethostname()
    heartbeats = asyncio.create_task(_send_heartbeats(name, status))
    try:
        await builder.handle(PoolBuildRequest.decode(text), status)
    except Rejected as rejection:
        log.error("failed", error=str(rejection))
        return PoolBuildResult(str(rejection), rejection.cure)
    except (JobError, TrtdError, OSError) as error:
        refuses = isinstance(error, Unusable)
        log.warning("refused a job" if refuses else "gave a job back", error=str(error))
        builder.environment.prober.invalidate()
        raise ApplicationError(
            f"the builder {name} {'refused it' if refuses else 'failed'}: {error}",
            type=type(error).__name__,
            non_retryable=refuses,
            category=ApplicationErrorCategory.BENIGN,  # Logged above, without a traceback.
        ) from None
    finally:
        heartbeats.cancel()
    return PoolBuildResult()


async def _send_heartbeats(name: str, status: JobStatus) -> None:
    while True:
        beat = Heartbeat(name, status.held_by or status.phase, status.fraction)
        activity.heartbeat(msgspec.json.encode(beat).decode())
        await asyncio.sleep(HEARTBEAT.total_seconds() / 2)
