"""What status says of a job while other hosts have it, and this host's queue does not."""

import time
from collections.abc import Callable

from trtd.builds.ticket import Ticket


class Progress:
    def __init__(self, ticket: Ticket, on_change: Callable[[], None]) -> None:
        self._ticket = ticket
        self._on_change = on_change

    def doing(self, phase: str, fraction: float | None = None) -> None:
        self._ticket.started_at = self._ticket.started_at or time.monotonic()
        self._show(phase, fraction, held_by=None)

    def queued(self, held_by: str | None = None) -> None:
        self._ticket.started_at = None
        self._show("queued", None, held_by)

    def _show(self, phase: str, fraction: float | None, held_by: str | None) -> None:
        ticket = self._ticket
        is_news = (phase, held_by) != (ticket.phase, ticket.held_by)
        ticket.held_by = held_by
        ticket.report(phase, fraction)
        if is_news:
            self._on_change()
