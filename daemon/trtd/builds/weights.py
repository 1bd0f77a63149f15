"""Fails a build whose weights are not numbers. TensorRT builds those without a word."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from trtd.base.concurrency import in_thread, stop_task
from trtd.base.text import listed
from trtd.builds.runner import Turn
from trtd.compiler.bad_weights import FindBadWeights
from trtd.launcher.errors import Faulted, Rejected
from trtd.models.weights import may_have_bad_weights


async def check(turn: Turn) -> None:
    async def look() -> None:
        if not await in_thread(may_have_bad_weights, await turn.copied(turn.source)):
            return
        try:
            found = await turn.run(FindBadWeights(model=turn.source))
        except Rejected:  # A graph that cannot be read is the build's to report.
            return
        if found:
            raise Rejected(
                f"its weights are not finite: {listed(found)}. "
                "Export it again, from a checkpoint whose weights are."
            )

    await turn.workspace.once("weights", look)


@contextlib.asynccontextmanager
async def checked(turn: Turn) -> AsyncIterator[None]:
    """Checks them while the block runs. They may be why it fails, so their fault comes first."""
    checking = asyncio.ensure_future(check(turn))
    try:
        try:
            yield
        except (Rejected, Faulted):
            await checking
            raise
        await checking
    finally:
        await stop_task(checking)
