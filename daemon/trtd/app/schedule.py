"""Runs the audit on its schedule."""

import asyncio
import datetime
import math
import time
from collections.abc import Callable

import tzlocal
from apscheduler.triggers.base import BaseTrigger
from cronsim import CronSim

from trtd.config.crontab import Crontab

CLOCK_POLL = 5.0


def local_zone() -> datetime.tzinfo:
    try:
        return tzlocal.get_localzone()
    except (KeyError, ValueError, OSError):  # A POSIX value such as TZ=UTC0 names no zone.
        return datetime.datetime.now().astimezone().tzinfo or datetime.UTC


class CrontabTrigger(BaseTrigger):  # type: ignore[misc]
    """APScheduler's own cron trigger counts weekdays from Monday, and needs both days to match."""

    def __init__(self, crontab: Crontab) -> None:
        self._line = crontab.line

    def get_next_fire_time(
        self, previous_fire_time: datetime.datetime | None, now: datetime.datetime
    ) -> datetime.datetime | None:
        return next(CronSim(self._line, now), None)


class Schedule:
    """Uses only APScheduler's triggers. Its scheduler lists every run that a clock jump skips."""

    def __init__(self, on_time: Callable[[], None]) -> None:
        self._on_time = on_time
        self._zone = local_zone()
        self._current: float | Crontab | None = None
        self._timer: asyncio.TimerHandle | None = None

    def follow(self, schedule: float | Crontab) -> None:
        if schedule == self._current:
            return
        self.stop()
        self._current = schedule
        if isinstance(schedule, Crontab):
            self._poll(CrontabTrigger(schedule), math.inf)
        else:
            self._repeat(schedule, is_due=False)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _repeat(self, period: float, is_due: bool = True) -> None:
        self._timer = asyncio.get_running_loop().call_later(period, self._repeat, period)
        if is_due:
            self._on_time()

    def _poll(self, trigger: BaseTrigger, due_at: float) -> None:
        """The next run is worked out afresh each time, since the clock may have been set."""
        now = time.time()
        run = trigger.get_next_fire_time(None, datetime.datetime.fromtimestamp(now, self._zone))
        next_at = run.timestamp() if run and run.timestamp() > now else math.inf
        delay = min(next_at - now, CLOCK_POLL)
        self._timer = asyncio.get_running_loop().call_later(delay, self._poll, trigger, next_at)
        if due_at <= now:
            self._on_time()
