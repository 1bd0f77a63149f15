"""Text from users' files, and text for people, whose names may come from untrusted models."""

import io
import json
import os
import re
import time
from collections.abc import Sequence
from typing import Any

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class NotText(ValueError):
    def __init__(self, line: int) -> None:
        super().__init__(f"line {line} is not UTF-8")
        self.line = line


def decode_text(content: bytes, errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32, with each line ending in a line feed. Raises `NotText`."""
    try:
        # As `json.loads` reads bytes. It goes by the first four, and uses no statistics.
        text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), errors).read()
    except UnicodeDecodeError as error:
        raise NotText(len(error.object[: error.end].splitlines())) from None
    return text.replace("\n\ufeff", "\n")  # Left by joining files with `cat`.


def load_json(content: bytes, most_values: int) -> Any:
    """Raises ValueError. The limit bounds memory: small values take thirty times their size."""
    if sum(content.count(mark) for mark in (b",", b"[", b"{")) > most_values:
        raise ValueError(f"it holds more than {most_values:,} values")
    try:
        return json.loads(content)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def escape_controls(text: str) -> str:
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def printable(name: str) -> str:
    """A file's name as valid Unicode, whatever its bytes."""
    return os.fsencode(name).decode(errors="backslashreplace")


def timestamp(at: float | None = None) -> str:
    """Now, or `at`, in ISO 8601 and UTC. Two of these compare as their times do."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() if at is None else at))


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def listed(phrases: Sequence[str], most: int = 6) -> str:
    rest = [f"and {len(phrases) - most} more"] if len(phrases) > most else []
    return "; ".join([*phrases[:most], *rest])
