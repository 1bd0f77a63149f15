"""Work done in rounds: look at everything, do what is owed, and back off from what fails."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable

from trtd.concurrency import Bell
from trtd.exports.setbacks import Setbacks
from trtd.service.follower import Follower

# A follower that runs a round for each publish of a burst would keep the event loop busy.
PAUSE = 0.05


class Rounds(Follower, ABC):
    def __init__(self, report_bell: Bell) -> None:
        self.setbacks = Setbacks(report_bell.ring)
        self._bell = Bell()
        self._turn = asyncio.Lock()

    @abstractmethod
    async def round(self) -> None:
        """Try once all that is owed and due."""

    def longest_rest(self) -> float | None:
        return None

    def notice(self) -> None:
        self._bell.ring()

    async def run(self) -> None:
        while True:
            began = time.monotonic()
            await self.finish()
            await asyncio.sleep(PAUSE)
            await self._bell.wait(self._rest_after(began))

    async def finish(self) -> None:
        async with self._turn:
            await self.round()

    def problems(self) -> Iterable[str]:
        return self.setbacks.summary()

    def _rest_after(self, began: float) -> float | None:
        """A retry that was due when the round began has had its chance, and wakes nobody."""
        longest, retry_at = self.longest_rest(), self.setbacks.next_after(began)
        if retry_at is None:
            return longest
        until_retry = retry_at - time.monotonic()
        return until_retry if longest is None else min(until_retry, longest)
