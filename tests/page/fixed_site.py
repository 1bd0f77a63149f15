"""The real page and server, over rows that a test writes."""

import asyncio
import threading

from msgspec import structs

from tests.production.test_metrics import free_port
from trtd.base.audience import EVERYONE
from trtd.config.metrics import Address
from trtd.controller.slot_table import SlotState
from trtd.metrics.page import StatusPage
from trtd.metrics.server import Server
from trtd.status.report import Report, Row, TargetStatus
from trtd.store.records import SlotRecord


class FixedSite:
    def __init__(self):
        self.rows, self.target = {}, TargetStatus("default")
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        pages = asyncio.run_coroutine_threadsafe(self._pages(), self._loop).result()
        self.server = Server(Address("127.0.0.1", port := free_port()), pages)
        self.url = f"http://127.0.0.1:{port}/"

    def add(self, *models):
        for model in models:
            self.rows[model] = Row("default", model, "default", "ready", "current", True)

    def change(self, model, **fields):
        self.rows[model] = structs.replace(self.rows[model], **fields)

    def stop_serving(self):
        server, self.server = self.server, None
        if server:
            server.stop()

    def close(self):
        self.stop_serving()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def __iter__(self):
        for row in list(self.rows.values()):
            yield SlotState(row.slot, SlotRecord(row.slot), row=row, audience=EVERYONE)

    async def _pages(self):
        def report():
            return Report(targets=(self.target,), engines=tuple(self.rows.values()))

        return StatusPage(report, self, {}).pages(is_on=True)
