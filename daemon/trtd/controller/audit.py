"""Checks every published entry against today's host, and against its own manifest."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from trtd.base.concurrency import in_thread
from trtd.base.logs import log, report_bug
from trtd.builds.job_status import JobStatus, Priority
from trtd.builds.runner import Job
from trtd.builds.spec import BuildSpec
from trtd.controller.dirty import DirtyModels
from trtd.controller.keeper import Keeper
from trtd.controller.load_tests import LoadTests
from trtd.controller.reconciler import Reconciler
from trtd.controller.slot_table import SlotTable
from trtd.host.prober import HostProber
from trtd.launcher.errors import JobError
from trtd.store.entries import Damaged, Entries, Entry
from trtd.store.history import History
from trtd.watch.catalogue import Catalogue

DEEP_EVERY = 24 * 3600.0
# A daily schedule must not miss its deep pass by the few seconds that the last one took.
_DEEP_SLACK = 3600.0


@dataclass
class Auditor:
    reconciler: Reconciler
    dirty: DirtyModels
    table: SlotTable
    catalogue: Catalogue
    prober: HostProber
    entries: Entries
    load_tests: LoadTests
    history: History
    keeper: Keeper
    on_change: Callable[[], None]

    def __post_init__(self) -> None:
        self.last_at: float | None = None
        self._reading = asyncio.Lock()
        self._deep = asyncio.Lock()

    async def scheduled(self) -> None:
        if (last := await in_thread(self.history.time_of, "deep audit")) is None:
            self.history.note_time("deep audit", last := time.time())
        # A deep pass can wait hours for a GPU, and must not hold up the quick ones behind it.
        due = abs(time.time() - last) > DEEP_EVERY - _DEEP_SLACK and not self._deep.locked()
        await self.audit(deep=due)

    async def audit(self, deep: bool = False) -> None:
        self.load_tests.try_untested_again()
        await self.look()
        if deep:
            async with self._deep:
                await self._verify_entries()
        await self.conclude(deep)

    async def conclude(self, deep: bool = False) -> None:
        """Update every row from the last look, and log the result."""
        await self.reconciler.catch_up()
        self.last_at = time.time()
        self.on_change()
        rows = [state.row for state in self.table if state.row and state.published]
        stale = sum(row.is_stale and not row.retiring for row in rows)
        log.info("audited", slots=len(rows), stale=stale, deep=deep)

    async def look(self) -> None:
        """Probe the host, scan the models and reread the slots."""
        await asyncio.gather(self.prober.probe(), self.catalogue.scan(), self.read_slots())
        self.dirty.mark()

    async def read_slots(self) -> None:
        async with self._reading:
            before = {state.slot: state.published for state in self.table.everything()}
            self.table.merge(await in_thread(self.table.read_disk, before), before)

    async def _verify_entries(self) -> None:
        await self.reconciler.catch_up()
        published: dict[str, tuple[Entry, BuildSpec | None]] = {}
        for state in self.table.everything():
            if state.entry and not published.get(state.entry.id, (None, None))[1]:
                published[state.entry.id] = (state.entry, state.lanes[-1].spec or state.spec)
        for state in {tuple(self.keeper.owed_to(each)): each for each in self.table}.values():
            await self.keeper.verify(state)
        for entry, spec in published.values():
            try:
                found = await self._verify(entry, spec)
            except OSError as error:
                log.warning("cannot read an entry", entry=entry.id, error=str(error))
            except JobError as error:
                log.warning("cannot load-test an entry", entry=entry.id, error=str(error))
            except Exception as error:
                report_bug(error, entry.id)
            else:
                if isinstance(found, Damaged):
                    self.table.mark_damaged(found)
        self.history.note_time("deep audit", time.time())

    async def _verify(self, entry: Entry, spec: BuildSpec | None) -> Entry | Damaged:
        found = await in_thread(self.entries.verify_digests, entry, afresh=True)
        if isinstance(found, Damaged) or not spec or self.load_tests.why_untested(entry, spec):
            return found
        if entry.manifest.recipe.partition:  # It holds graphs, and no engine to load.
            return found
        # A stale entry may need plugins that are no longer to be had.
        if entry.manifest.recipe.plugins != spec.recipe.plugins:
            return found
        return await self.load_tests.run(Job(spec, JobStatus(Priority.ROUTINE)), entry, "load")
