"""Crontab lines, as cronsim reads them. APScheduler's own reader has another meaning."""

import datetime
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
_FIELDS = {
    "minute": "0 to 59",
    "hour": "0 to 23",
    "day of the month": "1 to 31",
    "month": "1 to 12",
    "weekday": "0 to 7",
}


class Crontab(NamedTuple):
    line: str


def parse_schedule(value: object) -> float | Crontab:
    text = str(value).strip().lower()
    fields = _MACROS.get(text, text).split()
    if len(fields) == 5:
        return _crontab(fields)
    if re.search("[*@]", text) or len(fields) > 2:
        raise ValueError(f'"{value}" is not a crontab line. Write five fields, like "0 3 * * 0"')
    return parse_period(value)


def _crontab(written: list[str]) -> Crontab:
    # cronsim takes Sunday for 0, even at the end of a range.
    fields = [*written[:4], re.sub("(?<!sun)(?<!0)-sun", "-7", written[4])]
    if _is_valid(fields):
        return Crontab(" ".join(fields))
    for index, (what, numbers) in enumerate(_FIELDS.items()):
        if not _is_valid([text if at == index else "*" for at, text in enumerate(fields)]):
            raise ValueError(
                f'"{written[index]}" is not a crontab {what}. Use numbers from {numbers}'
            )
    raise ValueError(f"day {fields[2]} of month {fields[3]} never comes. Choose another day")


def _is_valid(fields: list[str]) -> bool:
    from cronsim import CronSim, CronSimError  # Only here, since it would slow `path` down.

    try:
        CronSim(" ".join(fields), datetime.datetime.min)
    except CronSimError:
        return False
    return True
