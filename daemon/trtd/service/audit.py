"""Checks every published entry against today's host, and against its own manifest."""

import asyncio
import time

from trtd.builds.pipeline import Job
from trtd.builds.ticket import Ticket, Urgency
from trtd.concurrency import in_thread
from trtd.logs import log
from trtd.recipes.orders import Order
from trtd.service.parts import Parts
from trtd.service.reconciler import Reconciler
from trtd.store.entries import Damaged, Entry

DEEP_EVERY = 24 * 3600.0
# A daily schedule must not miss its deep pass by the few seconds that the last one took.
_DEEP_SLACK = 3600.0


class Auditor:
    def __init__(self, parts: Parts, reconciler: Reconciler) -> None:
        self.last_at: float | None = None
        self._parts = parts
        self._reconciler = reconciler
        self._reading = asyncio.Lock()
        self._deep = asyncio.Lock()

    async def scheduled(self) -> None:
        history = self._parts.history
        if (last := await in_thread(history.time_of, "deep audit")) is None:
            history.note_time("deep audit", last := time.time())
        # A deep pass can wait hours for a GPU, and must not hold up the quick ones behind it.
        due = abs(time.time() - last) > DEEP_EVERY - _DEEP_SLACK and not self._deep.locked()
        await self.audit(deep=due)

    async def audit(self, deep: bool = False) -> None:
        self._parts.load_tests.try_untested_again()
        await self.look()
        if deep:
            async with self._deep:
                await self._go_deep()
        await self.conclude(deep)

    async def conclude(self, deep: bool = False) -> None:
        """Bring every row in line with the last look, and say what came of it."""
        await self._reconciler.catch_up()
        self.last_at = time.time()
        self._parts.report_bell.ring()
        rows = [state.row for state in self._parts.board if state.row and state.published]
        stale = sum(row.is_stale and not row.retiring for row in rows)
        log.info("audited", slots=len(rows), stale=stale, deep=deep)

    async def look(self) -> None:
        """Probe the host, scan the models and reread the slots."""
        parts = self._parts
        await asyncio.gather(parts.survey.probe(), parts.catalogue.scan(), self.read_slots())
        parts.mark()

    async def read_slots(self) -> None:
        board = self._parts.board
        async with self._reading:
            before = {state.slot: state.published for state in board.everything()}
            board.absorb(await in_thread(board.read_disk), before)

    async def _go_deep(self) -> None:
        await self._reconciler.catch_up()
        published: dict[str, tuple[Entry, Order | None]] = {}
        for state in self._parts.board.everything():
            if state.entry and not published.get(state.entry.id, (None, None))[1]:
                published[state.entry.id] = (state.entry, state.order)
        for entry, order in published.values():
            try:
                found = await self._examine(entry, order)
            except OSError as error:
                log.warning("cannot read an entry", entry=entry.id, error=str(error))
                continue
            if isinstance(found, Damaged):
                self._parts.mark_damaged(found)
        self._parts.history.note_time("deep audit", time.time())

    async def _examine(self, entry: Entry, order: Order | None) -> Entry | Damaged:
        found = await in_thread(self._parts.entries.verify_digests, entry, afresh=True)
        tests = self._parts.load_tests
        if isinstance(found, Damaged) or not order or tests.why_untested(entry, order):
            return found
        if entry.manifest.recipe.partition:  # It holds graphs, and no engine to load.
            return found
        # A stale entry may need plugins that are no longer to be had.
        if entry.manifest.recipe.plugins != order.recipe.plugins:
            return found
        return await tests.run(Job(order, Ticket(Urgency.ROUTINE)), entry)
