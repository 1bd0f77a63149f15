"""Crontab lines, with crontab's meaning. APScheduler's own reader has another."""

import re
from typing import NamedTuple

from trtd.config.units import parse_period

_MACROS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_LONGEST_MONTH = (31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)
WEEKDAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")


class Crontab(NamedTuple):
    minutes: frozenset[int]
    hours: frozenset[int]
    days: frozenset[int]
    months: frozenset[int]
    weekdays: frozenset[int]  # Sunday is 0.
    either_day: bool  # With both day fields restricted, cron runs when either one matches.


def parse_schedule(value: object) -> float | Crontab:
    text = str(value).strip().lower()
    fields = _MACROS.get(text, text).split()
    if len(fields) == 5:
        return _crontab(*fields)
    if re.search("[*@]", text) or len(fields) > 2:
        raise ValueError(f'"{value}" is not a crontab line. Write five fields, like "0 3 * * 0"')
    return parse_period(value)


def _crontab(minute: str, hour: str, day: str, month: str, weekday: str) -> Crontab:
    line = Crontab(
        _field("minute", minute, 0, 59),
        _field("hour", hour, 0, 23),
        _field("day of the month", day, 1, 31),
        _field("month", month, 1, 12, _MONTHS),
        frozenset(number % 7 for number in _field("weekday", weekday, 0, 7, WEEKDAYS)),
        either_day=not day.startswith("*") and not weekday.startswith("*"),
    )
    if not line.either_day and min(line.days) > max(_LONGEST_MONTH[m - 1] for m in line.months):
        raise ValueError(f"day {day} of month {month} never comes. Choose another day")
    return line


def _field(
    what: str, text: str, low: int, high: int, names: tuple[str, ...] = ()
) -> frozenset[int]:
    def number(word: str) -> int:
        if word in names:
            return names.index(word) + low
        return int(word) if word.isdecimal() else -1

    chosen: set[int] = set()
    for part in text.split(","):
        span, slash, step = part.partition("/")
        start, dash, end = span.partition("-")
        first = low if span == "*" else number(start)
        if not dash:
            last = high if span == "*" or slash else first
        elif end == "sun" and names == WEEKDAYS and first > 0:
            last = 7
        else:
            last = number(end)
        if not low <= first <= last <= high or (slash and number(step) < 1):
            raise ValueError(f'"{part}" is not a crontab {what}. Use numbers from {low} to {high}')
        chosen.update(range(first, last + 1, number(step) if slash else 1))
    return frozenset(chosen)
