"""Keeps what is known of every model in step with the disk. A scan overrides any event."""

import asyncio
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from trtd.base import audience, disk
from trtd.base.concurrency import Wakeup, held_briefly, in_thread
from trtd.base.logs import log
from trtd.config.schema import Config
from trtd.models.discovery import Listing, ModelFile, find_arrival, find_models
from trtd.models.reader import read_model
from trtd.models.results import BeingWritten, Incomplete, Pair, ReadResult, SourceFile, SourceModel
from trtd.models.spool import Spool
from trtd.store.history import History
from trtd.watch.pairs import HalfUpdate, half_update, pair_of

WRITER_POLL = 0.25
READERS = 4
# Seconds. Short reads are mostly Python, and threads would only slow each other. Long ones hash.
_QUICK_READ = 0.02
_UNCHANGED_READ = 0.002  # Seconds, for a model that need not be hashed.


class Poll(NamedTuple):
    """A source's latest poll."""

    began: float  # On the monotonic clock.
    is_current: bool  # The copy has what the source then had.


class _Pending(NamedTuple):
    """Half of an update, and since when it has been there."""

    digests: dict[str, str]
    since: float


@dataclass
class TrackedModel:
    found: ModelFile
    reading: ReadResult | None = None
    settles_at: float = 0.0  # On the monotonic clock.
    changed: bool = True  # Known to differ from `reading`, and about to be read again.
    scanned_meanwhile: bool = False  # A scan passed it over because it was being read.
    task: asyncio.Task[None] | None = None
    timer: asyncio.TimerHandle | None = None
    pending: _Pending | None = None
    on_settled: asyncio.TimerHandle | None = None


class Catalogue:
    def __init__(
        self,
        config: Config,
        history: History,
        tasks: asyncio.TaskGroup,
        on_change: Callable[[str | None], None],
    ) -> None:
        """`on_change` is given a model's name, or None when any model may be affected."""
        self.models: dict[str, TrackedModel] = {}
        self.listing = Listing()
        self.request_poll: Callable[[str], None] = lambda source: None
        self.spool: Spool | None = None  # For a daemon that will build what it reads.
        self._config = config
        self._history = history
        self._tasks = tasks
        self._on_change = on_change
        self._known: dict[str, SourceFile] = history.source_files()
        self._pairs = history.pairs()
        self._polls: dict[str | None, Poll] = {}
        self._scan_wakeup = Wakeup()
        self._arrival_wakeup = Wakeup()
        self._arrivals: set[str] = set()
        self._admitted: dict[str, ModelFile] = {}  # Since the latest scan began.
        self._scanning = asyncio.Lock()
        self._readers = asyncio.Semaphore(READERS)
        self._quick_read = asyncio.Lock()
        self._scanned = False

    @property
    def is_catching_up(self) -> bool:
        return any(model.changed for model in self.models.values())

    def why_unseen(self, name: str) -> str | None:
        if name in self.listing.models or not self.listing.unseen:
            return None
        if any(override.name == name for override in self._config.overrides):
            return next(iter(self.listing.unseen.values()))  # Its file could be anywhere.
        return self.listing.why_unseen(name)

    def reconfigure(self, config: Config) -> None:
        self._config = config
        for model in self.models.values():
            self._read(model, changed=True)

    def stop(self) -> None:
        for model in self.models.values():
            self._stop_reading(model)

    def request_scan(self, arrival: str | None = None) -> None:
        """Scan soon. `arrival` is the real path of a file that need not wait for that."""
        self._scan_wakeup.set()
        if arrival:
            self._arrivals.add(arrival)
            self._arrival_wakeup.set()

    def invalidate(self, name: str) -> None:
        """Read a model afresh: its files were found to differ from what was read."""
        if model := self.models.get(name):
            self._forget([file.path for file in model.reading.files] if model.reading else [])
            self._read(model, changed=True)
        self.request_scan()

    def note_poll(self, source: str, poll: Poll) -> None:
        self._polls[source] = poll
        for model in self.models.values():
            if model.pending and model.found.source == source:
                self._read(model, changed=model.changed)

    def forget_unused_files(self) -> None:
        if not self.is_catching_up and not self.listing.unseen:
            used = {path for m in self.models.values() if m.reading for path in m.reading.seen}
            self._forget(list(self._known.keys() - used))
            for name in self._pairs.keys() - self.models.keys():
                del self._pairs[name]
                self._history.note_pair(name, None)

    async def scan_on_request(self) -> None:
        await self._scan_wakeup.run_debounced(self.scan)

    async def admit_arrivals(self) -> None:
        """Without a scan, whose time grows with the number of models."""
        while True:
            await self._arrival_wakeup.wait()
            paths, self._arrivals = self._arrivals, set()
            for found in await in_thread(_find_arrivals, self._config, self.listing, paths):
                self._admit(found)

    async def scan(self) -> None:
        async with self._scanning:
            readings = {name: m.reading for name, m in self.models.items() if m.reading}
            self._admitted.clear()
            listing, intact = await in_thread(_look, self._config, readings)
            # The walk may have passed these by before they arrived.
            listing.models = self._admitted | listing.models
            self._merge(listing, intact)
            for name, reading in (await in_thread(_with_new_audiences, readings, intact)).items():
                if (model := self.models.get(name)) and model.reading is readings[name]:
                    model.reading = reading
                    self._on_change(name)
            self._scanned = True

    async def read_unchanged(self) -> None:
        """Waits only as long as those take. A slot that is planned sooner is planned twice."""
        if tasks := [model.task for model in self.models.values() if model.task]:
            await asyncio.wait(tasks, timeout=_UNCHANGED_READ * len(tasks))

    def _admit(self, found: ModelFile) -> None:
        model = self.models.get(found.name)
        if not model:
            self.listing.models[found.name] = self._admitted[found.name] = found
            self._track(found)
            self.request_scan()  # A later scan confirms or undoes this.
        elif model.found == found:
            self._review(model, intact=None)

    def _track(self, found: ModelFile) -> None:
        self.models[found.name] = TrackedModel(found)
        self._read(self.models[found.name], changed=True)

    def _merge(self, listing: Listing, intact: dict[str, ReadResult]) -> None:
        before, self.listing = self.listing, listing
        for name, model in list(self.models.items()):
            if listing.models.get(name) == model.found:
                self._review(model, intact.get(name))
            elif name in listing.models or not listing.why_unseen(model.found.file):
                self._stop_reading(self.models.pop(name))
                self._on_change(name)
        for name, found in listing.models.items():
            if name not in self.models:
                self._track(found)
        if (listing.unseen, listing.mounts) != (before.unseen, before.mounts):
            self._on_change(None)

    def _review(self, model: TrackedModel, intact: ReadResult | None) -> None:
        if model.changed or not model.reading:
            model.scanned_meanwhile = True
        elif model.reading is not intact and model.reading.is_outdated():
            self._read(model, changed=True)
        elif isinstance(model.reading.outcome, Incomplete) and not model.task:
            self._read(model, changed=False)

    def _stop_reading(self, model: TrackedModel) -> None:
        for scheduled in (model.task, model.timer, model.on_settled):
            if scheduled:
                scheduled.cancel()
        model.task = model.timer = model.on_settled = None

    def _read(self, model: TrackedModel, changed: bool) -> None:
        self._stop_reading(model)
        if changed:
            model.changed = True
            self._on_change(model.found.name)
        model.task = self._tasks.create_task(self._take_reading(model, not self._scanned))

    def _read_later(self, model: TrackedModel, delay: float) -> None:
        """Unless it will be read sooner."""
        loop = asyncio.get_running_loop()
        if model.timer and model.timer.when() <= loop.time() + delay:
            return
        if model.timer:
            model.timer.cancel()
        model.timer = loop.call_later(delay, self._read, model, False)

    async def _take_reading(self, model: TrackedModel, at_start: bool) -> None:
        async with self._readers, held_briefly(self._quick_read, _QUICK_READ):
            model.scanned_meanwhile, began = False, time.monotonic()
            last, poll = self._pairs.get(model.found.name), self._polls.get(model.found.source)
            # A second look at the same file needs no copy.
            spool = self.spool if model.changed else None
            reading, half = await in_thread(
                _read, self._config, model.found, self._known, last, spool
            )
        model.task = None
        self._remember(reading)
        if model.scanned_meanwhile and reading.is_outdated():
            self._read(model, changed=True)
            return
        if reading.is_missing and model.reading:
            # Only a scan can tell a removed model from a folder that is out of reach.
            self.request_scan()
        else:
            if isinstance(reading.outcome, BeingWritten):
                self._read_later(model, WRITER_POLL)
            elif half:
                reading = self._hold(model, reading, half, poll, at_start)
            self._accept(model, reading, None if at_start else time.monotonic() - began)
            if isinstance(reading.outcome, SourceModel) and reading.outcome.external:
                self._keep_once_settled(model, pair_of(reading.outcome, half, last))
        model.changed = False
        self._on_change(model.found.name)

    def _hold(
        self,
        model: TrackedModel,
        reading: ReadResult,
        half: HalfUpdate,
        poll: Poll | None,
        at_start: bool,
    ) -> ReadResult:
        """Keeps half of an update from being built, until the rest has had its time to arrive."""
        now, source = time.monotonic(), model.found.source
        before = model.pending
        if not model.pending or model.pending.digests != half.digests:
            model.pending = _Pending(half.digests, now - half.age if at_start else now)
        last_sign = max(model.pending.since, now - half.copying_age)
        until = last_sign + half.wait(self._config)
        reason = half.reason(time.time() + until - now)
        if now < until:
            if model.pending is not before:
                log.info(reason, model=model.found.name)
            self._read_later(model, until - now)
        elif not source:
            return reading
        # Only a poll after that time shows that the rest did not reach the source.
        elif not poll or poll.began < until:
            self.request_poll(source)
        elif poll.is_current:
            return reading
        else:
            return replace(reading, outcome=Incomplete(f"its source cannot be polled; {reason}"))
        return replace(reading, outcome=BeingWritten(reason))

    def _accept(self, model: TrackedModel, reading: ReadResult, watched_for: float | None) -> None:
        before, model.reading = model.reading, reading
        if not before or (before.seen, before.digests) != (reading.seen, reading.digests):
            # File times may come from another machine's clock, so they count only for the time
            # before trtd started, or as far as our own clock agrees.
            ages = (stamp.age(time.time()) for stamp in reading.seen.values() if stamp)
            age = min(ages, default=0.0)
            quiet_for = max(0.0, age if watched_for is None else min(age, watched_for))
            model.settles_at = time.monotonic() + self._config.watch.settle - quiet_for
        if len(reading.trusted) < len(reading.files):
            self._read_later(model, disk.RACY_SECONDS)
        if isinstance(reading.outcome, SourceModel):
            model.pending = None

    def _keep_once_settled(self, model: TrackedModel, pair: Pair) -> None:
        name, left = model.found.name, model.settles_at - time.monotonic()
        if left > 0:
            later = asyncio.get_running_loop().call_later
            model.on_settled = later(left, self._keep_once_settled, model, pair)
        elif self._pairs.get(name) != pair:
            self._pairs[name] = pair
            self._history.note_pair(name, pair)

    def _remember(self, reading: ReadResult) -> None:
        if fresh := [file for file in reading.trusted if self._known.get(file.path) != file]:
            self._known.update({file.path: file for file in fresh})
            self._history.remember_source_files(fresh)

    def _forget(self, paths: list[str]) -> None:
        self._history.forget_source_files([path for path in paths if self._known.pop(path, None)])


def _read(
    config: Config,
    found: ModelFile,
    known: dict[str, SourceFile],
    last: Pair | None,
    spool: Spool | None,
) -> tuple[ReadResult, HalfUpdate | None]:
    reading = read_model(config, found, known, spool=spool)
    return reading, half_update(config, reading, last)


def _with_new_audiences(
    readings: dict[str, ReadResult], intact: dict[str, ReadResult]
) -> dict[str, ReadResult]:
    """Those above whose files a folder's mode has changed."""
    changed, of_folder = {}, functools.cache(audience.of_folder)
    for name, reading in readings.items():
        if not reading.access or not reading.audience:
            continue
        if (now := reading.access.audience(of_folder)) == reading.audience:
            continue
        if name in intact and not reading.is_outdated():
            changed[name] = replace(reading, audience=now)
        elif audience.is_refused(reading.access.graph):  # Not just gone, or not mounted.
            changed[name] = replace(reading, audience=now & reading.audience)
    return changed


def _find_arrivals(config: Config, listing: Listing, paths: set[str]) -> list[ModelFile]:
    return [found for path in sorted(paths) if (found := find_arrival(config, listing, path))]


def _look(config: Config, readings: dict[str, ReadResult]) -> tuple[Listing, dict[str, ReadResult]]:
    """List the folder, and pick out the readings that still hold."""
    listing = find_models(config)
    return listing, {
        name: reading
        for name, reading in readings.items()
        if name in listing.models and not reading.is_outdated()
    }
