"""From the bytes of a file that a user saved to its text, or to its JSON."""

import io
import json
from typing import Any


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
