"""JSON whose memory is bounded. A short file of small values takes thirty times its size."""

import json
from typing import Any


def load_json(content: bytes, most_values: int) -> Any:
    """Raises ValueError."""
    if sum(content.count(mark) for mark in (b",", b"[", b"{")) > most_values:
        raise ValueError(f"it holds more than {most_values:,} values")
    try:
        return json.loads(content)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
