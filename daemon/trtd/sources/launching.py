"""Runs the child for one poll. It is the only child that is given credentials."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from subprocess import DEVNULL, PIPE

import msgspec

from trtd.config.sources import Source
from trtd.config.units import format_duration
from trtd.sources.messages import SCRATCH, Finished, Message, Request, Working

LONGEST_SILENCE = 600.0  # Hashing and syncing a very large file report nothing.
_LONGEST_LINE = 1 << 24


async def poll_in_child(
    source: Source, folder: Path, on_progress: Callable[[Working], None]
) -> Finished:
    # A service's user may have no home for the hub's caches.
    own = {"HF_XET_CACHE": str(folder / SCRATCH / "xet"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    # The hub's client trusts this host with a token, and renews a saved login there.
    endpoint = {"HF_ENDPOINT": source.endpoint} if source.endpoint else {}
    try:
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "trtd.sources.child"),
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,  # Libraries log URLs and headers there.
            env=own | os.environ | endpoint,
            start_new_session=True,
            limit=_LONGEST_LINE,
        )
    except OSError as error:
        return Finished(f"its download cannot start: {error.strerror}. Check the host's limits.")
    assert child.stdin
    assert child.stdout
    try:
        child.stdin.write(msgspec.json.encode(Request(source, str(folder))) + b"\n")
        while (line := await _next_line(child.stdout)).endswith(b"\n"):
            message: Message = msgspec.json.decode(line, type=Message)
            if isinstance(message, Finished):
                return message
            on_progress(message)
        status = await child.wait()
        return Finished(f"its download ended with status {status}. Check the host's memory.")
    except TimeoutError:
        silence = format_duration(LONGEST_SILENCE)
        return Finished(f"its download made no progress in {silence}. Check the network.")
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
        child.stdin.close()
        await child.wait()


async def _next_line(stream: asyncio.StreamReader) -> bytes:
    async with asyncio.timeout(LONGEST_SILENCE):
        return await stream.readline()
