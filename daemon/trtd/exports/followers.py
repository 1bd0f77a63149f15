"""The followers that the daemon runs. None is even imported until the configuration names it."""

import asyncio
from collections.abc import Callable, Iterable

from trtd.service.follower import Follower
from trtd.service.parts import Parts


class Dormant(Follower):
    """Creates a follower when it is first wanted: at the start, or after a reload."""

    def __init__(self, is_wanted: Callable[[], bool], create: Callable[[], Follower]) -> None:
        self._is_wanted = is_wanted
        self._create = create
        self._follower = Follower()
        self._created = asyncio.Event()
        self.notice()

    def notice(self) -> None:
        if not self._created.is_set() and self._is_wanted():
            self._follower = self._create()
            self._created.set()
        self._follower.notice()

    async def run(self) -> None:
        await self._created.wait()
        await self._follower.run()

    async def finish(self) -> None:
        await self._follower.finish()

    def problems(self) -> Iterable[str]:
        return self._follower.problems()

    def notes(self) -> Iterable[str]:
        return self._follower.notes()


def export_followers(parts: Parts) -> list[Follower]:
    return [
        Dormant(lambda: bool(parts.config.exports), lambda: _triton_exports(parts)),
        Dormant(lambda: bool(parts.config.hooks.on_publish), lambda: _publish_hook(parts)),
        Dormant(lambda: bool(parts.config.hooks.on_failure), lambda: _failure_hook(parts)),
    ]


def _triton_exports(parts: Parts) -> Follower:
    from trtd.exports.triton.follower import TritonExports

    return TritonExports(parts)


def _publish_hook(parts: Parts) -> Follower:
    from trtd.exports.hooks.kinds import PublishHook

    return PublishHook(parts)


def _failure_hook(parts: Parts) -> Follower:
    from trtd.exports.hooks.kinds import FailureHook

    return FailureHook(parts)
