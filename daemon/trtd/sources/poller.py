"""Polls each source at its interval, and says in `status` how each stands."""

import asyncio
import contextlib
import math
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import DEVNULL, PIPE

import msgspec

from trtd.base.concurrency import Wakeup, in_thread, retry_delay
from trtd.base.errors import TrtdError
from trtd.base.logs import log
from trtd.base.patterns import matches
from trtd.config.schema import Config, CurrentConfig
from trtd.config.sources import Source
from trtd.config.units import format_duration
from trtd.controller.subscriber import Subscriber
from trtd.models.copies import Copy
from trtd.sources.messages import MARK, SCRATCH, Finished, Message, Request, Working
from trtd.status.report import Progress, SourceStatus
from trtd.status.selection import may_be_under
from trtd.watch.catalogue import Catalogue, Poll

CHILDREN_AT_ONCE = 4
FIRST_RETRY = 5.0
# `run --once` has no later poll, so it waits for a rate limit that ends this soon, this often.
LONGEST_WAIT_ONCE, WAITS_ONCE = 60.0, 3
LONGEST_SILENCE = 600.0  # Hashing and syncing a very large file report nothing.
_LONGEST_LINE = 1 << 24


@dataclass
class _Tracked:
    source: Source
    revision: str | None = None
    outcome: Finished | None = None  # None until its first poll has ended.
    working: Working = field(default_factory=Working)
    began: float = 0.0
    due_at: float = math.inf
    limited_until: float = 0.0  # The source has asked not to be polled before this.
    failures: int = 0  # In a row.
    task: asyncio.Task[None] | None = None

    def about(self, text: str) -> str:
        return f'The source "{self.source.name}" ({self.source.url}): {text}'


class SourcePoller(Subscriber):
    def __init__(
        self,
        config: CurrentConfig,
        catalogue: Catalogue,
        tasks: asyncio.TaskGroup,
        on_change: Callable[[], None],
        once: bool,
    ) -> None:
        """With `once`, it polls only when it is asked to."""
        self._config = config
        self._catalogue = catalogue
        self._tasks = tasks
        self._on_change = on_change
        self._once = once
        self._followed: Config | None = None
        self._tracked = {source.name: self._track(source) for source in config().sources}
        self._wakeup = Wakeup()
        self._following = asyncio.Lock()
        self._children = asyncio.Semaphore(CHILDREN_AT_ONCE)
        catalogue.request_poll = self._poll_soon

    def notify(self) -> None:
        if self._followed is not self._config():
            self._wakeup.set()

    async def run(self) -> None:
        while True:
            if not self._once:
                await self._follow()
            for tracked in self._tracked.values():
                if tracked.due_at <= time.monotonic():
                    self._start(tracked)
            due = [tracked.due_at for tracked in self._tracked.values() if not tracked.task]
            first = min(due, default=math.inf)
            await self._wakeup.wait(first - time.monotonic() if first < math.inf else None)

    async def poll_all(self) -> None:
        """A poll that is under way may have listed too early, so another follows it."""
        await self._follow()
        await _until_ended([tracked.task for tracked in self._tracked.values() if tracked.task])
        await _until_ended([self._start(tracked) for tracked in self._tracked.values()])
        for _ in range(WAITS_ONCE if self._once else 0):
            soon = time.monotonic() + LONGEST_WAIT_ONCE
            limited = [t for t in self._tracked.values() if 0 < t.limited_until <= soon]
            await asyncio.sleep(
                max((t.limited_until for t in limited), default=0) - time.monotonic()
            )
            await _until_ended([self._start(tracked) for tracked in limited])

    async def until_fetched(self, selectors: Sequence[str]) -> None:
        """Wait for each source whose models may not all be known. Raises if one has no copy."""
        await self._follow()
        aliases = [override.name for override in self._config().overrides if override.name]
        names_an_alias = any(matches(a, s.partition("@")[0]) for a in aliases for s in selectors)
        unknown = [
            tracked
            for name, tracked in self._tracked.items()
            if not (tracked.outcome and tracked.revision)
            if names_an_alias or may_be_under(selectors, name)
        ]
        await _until_ended([self._start(tracked) for tracked in unknown])
        for tracked in unknown:
            if not tracked.revision and tracked.outcome and tracked.outcome.problem:
                raise TrtdError(tracked.about(tracked.outcome.problem))

    def statuses(self) -> Iterable[SourceStatus]:
        for tracked in self._tracked.values():
            source, working, progress = tracked.source, tracked.working, None
            if working.file:
                elapsed = round(time.monotonic() - tracked.began, 1)
                progress = Progress(f"downloading {working.file}", working.fraction, elapsed)
            yield SourceStatus(source.name, source.url, tracked.revision, progress)

    def problems(self) -> Iterable[str]:
        for tracked in self._tracked.values():
            if tracked.outcome and tracked.outcome.problem:
                yield tracked.about(tracked.outcome.problem)

    def notes(self) -> Iterable[str]:
        for tracked in self._tracked.values():
            yield from map(tracked.about, tracked.outcome.notes if tracked.outcome else ())

    def _track(self, source: Source) -> _Tracked:
        record = Copy.of(self._config(), source.name).record_for(source)
        return _Tracked(source, record.revision if record else None)

    async def _follow(self) -> None:
        """Take up a new configuration. Every reload polls, since a user expects it to."""
        async with self._following:
            if self._followed is (config := self._config()):
                return
            outdated = [t for t in self._tracked.values() if t.source not in config.sources]
            for tracked in outdated:
                del self._tracked[tracked.source.name]
                if tracked.task:
                    tracked.task.cancel()
            await _until_ended([tracked.task for tracked in outdated if tracked.task])
            self._tracked = {
                source.name: self._tracked.get(source.name) or self._track(source)
                for source in config.sources
            }
            for tracked in () if self._once else self._tracked.values():
                tracked.due_at = 0.0
            self._followed = config
            await in_thread(_remove_other_copies, config)
            self._on_change()

    def _poll_soon(self, name: str) -> None:
        if tracked := self._tracked.get(name):
            tracked.due_at = 0.0
            self._wakeup.set()

    def _start(self, tracked: _Tracked) -> asyncio.Task[None]:
        tracked.task = tracked.task or self._tasks.create_task(self._poll(tracked))
        return tracked.task

    async def _poll(self, tracked: _Tracked) -> None:
        source, copy = tracked.source, Copy.of(self._config(), tracked.source.name)

        def on_progress(working: Working) -> None:
            if working.file and working.file != tracked.working.file:
                tracked.began = time.monotonic()
                log.info("downloading", source=source.name, file=working.file)
            if working != tracked.working:
                tracked.working = working
                self._on_change()

        began = time.monotonic()
        if tracked.outcome and began < tracked.limited_until:  # Not even for an audit or a reload.
            outcome = tracked.outcome
        else:
            async with self._children:
                outcome = await poll_in_child(source, copy.folder, on_progress)
            tracked.limited_until = outcome.retry_after and time.monotonic() + outcome.retry_after
        record = await in_thread(copy.record_for, source)
        await self._catalogue.scan()  # First, so that no report has a revision without its models.
        revision = record.revision if record else None
        if revision and revision != tracked.revision:
            log.info("fetched a revision", source=source.name, revision=revision)
        if outcome.problem and outcome != tracked.outcome:
            log.warning("a source has a problem", source=source.name, error=outcome.problem)
        pause, tracked.failures = source.interval, tracked.failures + 1 if outcome.problem else 0
        if tracked.failures:
            pause = retry_delay(tracked.failures, FIRST_RETRY, source.interval)
        tracked.revision, tracked.outcome, tracked.working = revision, outcome, Working()
        due_at = tracked.limited_until or time.monotonic() + pause
        tracked.task, tracked.due_at = None, math.inf if self._once else due_at
        self._catalogue.note_poll(source.name, Poll(began, outcome.is_current))
        self._wakeup.set()
        self._on_change()


async def _until_ended(tasks: list[asyncio.Task[None]]) -> None:
    """Unlike `gather`, it leaves them running if the caller is cancelled."""
    if tasks:
        await asyncio.wait(tasks)


def _remove_other_copies(config: Config) -> None:
    names = {source.name for source in config.sources}
    with contextlib.suppress(OSError):
        for mark in config.downloads_dir.glob(f"*/{MARK}"):
            if mark.parent.name not in names:
                shutil.rmtree(mark.parent)


async def poll_in_child(
    source: Source, folder: Path, on_progress: Callable[[Working], None]
) -> Finished:
    """It is the only child that is given credentials."""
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
