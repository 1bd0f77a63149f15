"""Durations, sizes and times of day, as people write them."""

import datetime
import re
from typing import NamedTuple

_NUMBER = r"(\d{1,19}(?:\.\d+)?)\s*"
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_LONGEST_DAYS = 100_000  # Much more would overflow a date.
_PREFIXES = "KMGT"


def parse_duration(value: object) -> float:
    if (seconds := _seconds(value)) > _LONGEST_DAYS * _SECONDS["d"]:
        raise ValueError(f'"{value}" is too long. The most is "{_LONGEST_DAYS}d"')
    return seconds


def _seconds(value: object) -> float:
    text = str(value).strip().lower()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if re.fullmatch(rf"(?:{_NUMBER}[a-z]+\s*)+", text):
        parts = re.findall(_NUMBER + "([a-z]+)", text)
        if all(unit in _SECONDS for _, unit in parts):
            return sum(float(number) * _SECONDS[unit] for number, unit in parts)
    raise ValueError(f'"{value}" is not a duration. Write one like "500ms", "2s", "15m" or "1h30m"')


def parse_period(value: object) -> float:
    if (seconds := parse_duration(value)) > 0:
        return seconds
    raise ValueError("it must be longer than zero")


def parse_size(value: object) -> int:
    """G, GB and GiB all mean 2**30 bytes, as they do to trtexec and to anyone sizing a GPU."""
    match = re.fullmatch(rf"{_NUMBER}(?:([{_PREFIXES}])I?)?(B?)", str(value).strip().upper())
    if not match:
        raise ValueError(f'"{value}" is not a size. Write one like "512MiB" or "4GiB"')
    number, prefix, suffix = match.groups()
    size = int(float(number) * (1 << 10 * (_PREFIXES.index(prefix) + 1) if prefix else 1))
    # Other tools take a bare number as MiB, so a small one is unlikely to mean bytes.
    if not prefix and not suffix and 0 < size < 1 << 20:
        raise ValueError(f'{value} has no unit. Write "{value}MiB", or "{value}B" for bytes')
    if size >= 1 << 63:
        raise ValueError(f'"{value}" is too large. Write one like "512MiB" or "4GiB"')
    return size


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{round(seconds, 1):g}s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = ((hours, "h"), (minutes, "m"), (0 if hours else seconds, "s"))
    return "".join(f"{count}{unit}" for count, unit in parts if count)


class Window(NamedTuple):
    """A daily span of local time, which may cross midnight."""

    opens: datetime.time
    closes: datetime.time

    def is_open(self, now: datetime.time) -> bool:
        if self.opens < self.closes:
            return self.opens <= now < self.closes
        return now >= self.opens or now < self.closes

    def __str__(self) -> str:
        return f"{self.opens:%H:%M}-{self.closes:%H:%M}"


def parse_window(value: object) -> Window:
    clock = r"([01]?\d|2[0-3]|24(?=:00)):([0-5]\d)"
    if match := re.fullmatch(rf"{clock}\s*[-\N{{EN DASH}}]\s*{clock}", str(value).strip()):
        h1, m1, h2, m2 = map(int, match.groups())
        if (h1, m1) != (h2, m2):
            return Window(datetime.time(h1 % 24, m1), datetime.time(h2 % 24, m2))
    raise ValueError(f'"{value}" is not a span of the day. Write one like "01:00-05:00"')
