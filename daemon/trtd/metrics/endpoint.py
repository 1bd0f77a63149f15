"""Keeps a server on the address that the configuration names, or says why there is none."""

import asyncio
import errno
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trtd.base.concurrency import Wakeup, in_thread
from trtd.base.logs import log
from trtd.config.metrics import Address, Metrics
from trtd.controller.slot_table import SlotTable
from trtd.metrics.counters import Counters
from trtd.status.report import Report
from trtd.store.layout import Slot
from trtd.store.versions import Versions

if TYPE_CHECKING:
    from trtd.metrics.server import Page, Server

RETRY = 2.0

_HINTS = {
    errno.EADDRINUSE: "Stop what has that port, or change metrics.listen",
    errno.EACCES: "Choose a port above 1023 in metrics.listen",
}


@dataclass
class Endpoint:
    settings: Callable[[], Metrics]
    report: Callable[[], Report]
    table: SlotTable
    versions: Mapping[str, Versions]  # By model.
    store_sizes: Callable[[], tuple[int, int]]  # Its bytes, and its limit.
    check_liveness: Callable[[], Awaitable[None]]
    on_change: Callable[[], None]

    def __post_init__(self) -> None:
        self.counters = Counters()
        self.before_readiness: list[Callable[[], Awaitable[None]]] = []
        self._served: set[Slot] = set()
        self._were_ready: set[tuple[str, ...]] = set()  # By the target that was asked about.
        self._server: Server | None = None
        self._problem: str | None = None
        self._problem_changed = Wakeup()
        self._moving = asyncio.Lock()

    def problems(self) -> Iterable[str]:
        return filter(None, [self._problem])

    async def follow(self) -> None:
        """Start, move or stop the server, to match the configuration."""
        async with self._moving:
            address = self.settings().listen
            if self._server and self._server.address == address:
                self._server.pages = self._pages()
                return
            await self.close()
            problem = await self._listen(address) if address else None
            if problem != self._problem:
                if problem:
                    log.warning(problem)
                self._problem = problem
                self._problem_changed.set()
                self.on_change()

    async def run(self) -> None:
        """A port may come free, and an interface may come up late."""
        while True:
            await self._problem_changed.wait(RETRY if self._problem else None)
            await self.follow()

    async def close(self) -> None:
        server, self._server = self._server, None
        if server:
            await in_thread(server.stop)

    def _pages(self) -> dict[str, "Page"]:
        from trtd.metrics.exposition import Exposition
        from trtd.metrics.page import StatusPage
        from trtd.metrics.readiness import readiness, served_slots
        from trtd.metrics.server import Content, Query, through_loop

        async def metrics(query: Query) -> Content:
            return Content(Exposition(self.report(), self.counters, *self.store_sizes()).render())

        async def health(query: Query) -> Content:
            await self.check_liveness()
            return Content(b"ok\n")

        async def ready(query: Query) -> Content:
            for look in self.before_readiness:
                await look()
            await self.check_liveness()  # So that a model that was just found has its slots.
            report = self.report()
            self._served = served_slots(report, self._served)
            target = tuple(query.get("target", ()))
            answer = readiness(report, query, self._served, target in self._were_ready)
            if "model" not in query:
                self._were_ready.add(target)
            return Content(answer)

        made = {"/metrics": metrics, "/healthz": health, "/readyz": ready}
        pages = {path: through_loop(make) for path, make in made.items()}
        return pages | StatusPage(self.report, self.table, self.versions).pages(
            self.settings().page
        )

    async def _listen(self, address: Address) -> str | None:
        from trtd.metrics.server import Server

        try:
            self._server = await in_thread(Server, address, self._pages())
        except OSError as error:
            hint = _HINTS.get(error.errno or 0, "Name an address of this host in metrics.listen")
            return f"Cannot serve metrics on {address}: {error.strerror}. {hint}."
        log.info("serving metrics", address=str(address))
        return None
