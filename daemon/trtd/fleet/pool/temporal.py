"""The workflow, and a host's requests to Temporal. A host never cancels one: others may wait."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from datetime import timedelta
from pathlib import Path

import msgspec
from temporalio import workflow
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import (
    Client,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowFailureError,
)
from temporalio.common import RetryPolicy, WorkflowIDConflictPolicy, WorkflowIDReusePolicy
from temporalio.exceptions import ApplicationError, WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode, TLSConfig

from trtd.base.concurrency import in_thread
from trtd.config.fleet import Pool
from trtd.fleet.errors import FleetUnavailable, Unusable
from trtd.fleet.pool.messages import (
    ACTIVITY,
    OTHER_VERSION,
    WORKFLOW,
    Heartbeat,
    PoolBuildRequest,
    PoolBuildResult,
)

ANSWER_TIMEOUT = 5.0
ATTEMPTS = 5
# Builders time their own steps. This only clears away a job that none of them ever takes.
LIFETIME = timedelta(days=1)


class Temporal:
    """Raises `FleetUnavailable` if the server fails us, and `Unusable` if the builders do."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._client: Client | None = None

    async def connect(self) -> Client:
        async with self._request() as client:
            request = DescribeNamespaceRequest(namespace=self.pool.namespace)
            await client.workflow_service.describe_namespace(request)
            return client

    async def start(self, request: PoolBuildRequest) -> None:
        """Start the workflow or join it. Where reuse is allowed, an earlier result is used."""
        policy = WorkflowIDReusePolicy.ALLOW_DUPLICATE
        if request.reuse == "any":
            policy = WorkflowIDReusePolicy.ALLOW_DUPLICATE_FAILED_ONLY
        async with self._request() as client:
            with contextlib.suppress(WorkflowAlreadyStartedError):
                await client.start_workflow(
                    WORKFLOW,
                    args=[request.encode(), self.pool.lost_after],
                    id=request.workflow_id,
                    task_queue=request.queue,
                    execution_timeout=LIFETIME,
                    id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                    id_reuse_policy=policy,
                )

    async def look(self, request: PoolBuildRequest) -> PoolBuildResult | Heartbeat | None:
        """None while no builder has the job."""
        async with self._request() as client:
            try:
                found = await client.get_workflow_handle(request.workflow_id).describe()
            except RPCError as error:
                if error.status == RPCStatusCode.NOT_FOUND:
                    raise Unusable("Temporal no longer has its workflow") from None
                raise
            if found.status == WorkflowExecutionStatus.RUNNING:
                return await _last_heartbeat(client, found)
            return await _answer(client, found)

    @contextlib.asynccontextmanager
    async def _request(self) -> AsyncIterator[Client]:
        pool = self.pool
        try:
            async with asyncio.timeout(ANSWER_TIMEOUT):
                self._client = self._client or await Client.connect(
                    pool.address,
                    namespace=pool.namespace,
                    api_key=os.environ.get("TEMPORAL_API_KEY") if pool.tls else None,
                    tls=await in_thread(_tls, pool),
                )
                yield self._client
        # The client reports a failed connection as a bare RuntimeError.
        except (RPCError, RuntimeError, OSError, ValueError, TypeError) as error:
            cause = "no answer in time" if isinstance(error, TimeoutError) else str(error)[:300]
            raise FleetUnavailable(
                f"The pool at {pool.address} cannot be used ({cause}). Check Temporal and [pool]."
            ) from None


async def _last_heartbeat(client: Client, found: WorkflowExecutionDescription) -> Heartbeat | None:
    for activity in found.raw_description.pending_activities:
        if activity.state == PendingActivityState.PENDING_ACTIVITY_STATE_STARTED:
            beats = await client.data_converter.decode(activity.heartbeat_details.payloads)
            if not beats:
                return Heartbeat("a builder", "starting", None)
            return msgspec.json.decode(beats[0], type=Heartbeat)
    return None


async def _answer(client: Client, found: WorkflowExecutionDescription) -> PoolBuildResult:
    try:
        text = await client.get_workflow_handle(found.id, run_id=found.run_id).result()
    except WorkflowFailureError as failure:
        raise Unusable(_reason(failure)) from None
    return msgspec.json.decode(text, type=PoolBuildResult)


def _tls(pool: Pool) -> TLSConfig | bool:
    def read(key: str, path: Path | None) -> bytes | None:
        try:
            return path.read_bytes() if path else None
        except OSError as error:  # No path is shown: a key may have been pasted in its place.
            raise ValueError(f"pool.{key} cannot be read: {error.strerror}") from None

    return pool.tls and TLSConfig(
        server_root_ca_cert=read("tls_ca", pool.tls_ca),
        domain=pool.tls_server_name,
        client_cert=read("tls_cert", pool.tls_cert),
        client_private_key=read("tls_key", pool.tls_key),
    )


def _reason(failure: BaseException) -> str:
    while failure.__cause__ and not isinstance(failure, ApplicationError):
        failure = failure.__cause__
    if not isinstance(failure, ApplicationError):
        return str(failure)
    # A builder that knows of no versions gives no type, and says only that a field is missing.
    return failure.message if failure.type else f"a builder refused it: {OTHER_VERSION}"


@workflow.defn(name=WORKFLOW)
class BuildWorkflow:
    """One activity, which Temporal gives to another builder if its own is lost.

    It completes for an engine and for a bad model alike, since both are answers that every host
    should get. It fails when the pool could give no answer, so that the next host asks anew.
    """

    @workflow.run
    async def run(self, request: str, lost_after: float) -> str:
        answer: str = await workflow.execute_activity(
            ACTIVITY,
            request,
            result_type=str,
            start_to_close_timeout=LIFETIME,
            heartbeat_timeout=timedelta(seconds=lost_after),
            retry_policy=RetryPolicy(maximum_attempts=ATTEMPTS),
        )
        return answer
