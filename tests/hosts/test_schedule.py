"""Crontab lines mean what they mean to cron."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from trtd.app.schedule import CrontabTrigger
from trtd.config.crontab import parse_schedule

ZONE = ZoneInfo("Asia/Tokyo")
THURSDAY = datetime(2026, 1, 1, 12, 0, 1, tzinfo=ZONE)


def next_runs(line, count):
    trigger, last, now = CrontabTrigger(parse_schedule(line)), None, THURSDAY
    for _ in range(count):
        last = trigger.get_next_fire_time(last, now)
        now = last + timedelta(seconds=1)
        yield last.astimezone(ZONE).strftime("%a %d %H:%M")


@pytest.mark.parametrize(
    ("line", "runs"),
    [
        ("0 3 * * 0", ["Sun 04 03:00", "Sun 11 03:00"]),
        ("0 3 * * 7", ["Sun 04 03:00", "Sun 11 03:00"]),
        ("0 3 * * SUN", ["Sun 04 03:00", "Sun 11 03:00"]),
        ("0 3 * * 1-5", [f"{day} 03:00" for day in ("Fri 02", "Mon 05", "Tue 06", "Wed 07")]),
        ("0 3 * * fri-sun", [f"{day} 03:00" for day in ("Fri 02", "Sat 03", "Sun 04", "Fri 09")]),
        ("0 3 * * sun-sun", ["Sun 04 03:00", "Sun 11 03:00"]),
        ("0 3 6 * 0", ["Sun 04 03:00", "Tue 06 03:00", "Sun 11 03:00"]),
        ("0 3 */2 * 0", ["Sun 11 03:00", "Sun 25 03:00"]),
        ("10-50/20 13 * * *", ["Thu 01 13:10", "Thu 01 13:30", "Thu 01 13:50", "Fri 02 13:10"]),
        ("0 0 1 mar *", ["Sun 01 00:00", "Mon 01 00:00"]),
        ("@daily", ["Fri 02 00:00", "Sat 03 00:00"]),
        ("@weekly", ["Sun 04 00:00"]),
    ],
)
def test_a_line_fires_when_cron_would(line, runs):
    assert list(next_runs(line, len(runs))) == runs


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("0 3 * *", "five fields"),
        ("@reboot", "five fields"),
        ("60 3 * * *", "minute"),
        ("0 3 * * 8", "weekday"),
        ("*/0 3 * * *", "minute"),
        ("0 3 30 feb *", "never comes"),
    ],
)
def test_a_bad_line_is_refused_by_its_field(line, complaint):
    with pytest.raises(ValueError, match=complaint):
        parse_schedule(line)
