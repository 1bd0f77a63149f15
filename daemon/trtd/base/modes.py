"""Engines that hold an input at a value: their slots' names, and which values they answer for.

A mode is one way through a model whose inputs pick a branch. Light: the client imports it.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Intervals = tuple[tuple[int, int], ...]  # Each includes both of its ends.
Values = Mapping[str, Sequence[float]]  # By input, all its elements.

# In `fixed`, for an input that only other modes read. Users cannot write it.
UNREAD = ()
_SUFFIX = re.compile(r"(?:^|\+)[\w.]+=[\w-]+", re.ASCII)
_LONGEST_INPUT = 32


def mode_name(profile: str, labels: Mapping[str, str]) -> str:
    """Such as "sr=16000" or "small+sr=other". No profile that is written can have it."""
    parts = (
        re.sub(r"[^\w.]", "_", name, flags=re.ASCII)[-_LONGEST_INPUT:] + f"={label}"
        for name, label in labels.items()
    )
    return "+".join(parts if profile == "default" else (profile, *parts))


def whole_profile(name: str) -> str:
    """The profile that a mode was split from. Any other is its own."""
    return (_SUFFIX.sub("", name) or "default") if "=" in name else name


class FixedInputs(NamedTuple):
    """From a recipe."""

    constants: Mapping[str, Any]
    mode: Mapping[str, Sequence[Sequence[int]]]

    @property
    def read(self) -> dict[str, Any]:
        return {name: value for name, value in self.constants.items() if value not in (UNREAD, [])}

    def answer_for(self, values: Values) -> bool:
        """An input that is not given is not checked."""
        read = self.read
        return all(self._takes(name, values[name]) for name in read.keys() & values.keys())

    def describe(self) -> list[str]:
        return [
            f"{name}={label_of(self.mode[name], value) if name in self.mode else as_typed(value)}"
            for name, value in self.read.items()
        ]

    def _takes(self, name: str, given: Sequence[float]) -> bool:
        if name in self.mode:
            (number, *others), intervals = given or [math.nan], self.mode[name]
            is_whole = not others and number % 1 == 0
            return is_whole and any(least <= number <= most for least, most in intervals)
        own = self.constants[name]
        numbers = own if isinstance(own, Sequence) else [own] * (len(given) or 1)
        return len(numbers) == len(given) and all(map(_is_same, numbers, given))


def label_of(intervals: Sequence[Sequence[int]], value: object) -> str:
    """For the values of one input that a mode takes. `value` is the one that it is built with."""
    (least, most), *others = intervals
    if not others and least == most:
        return as_typed(value)
    if others:
        return "other"
    return f"from{least}" if value == least else f"to{most}"


def as_typed(value: Any) -> str:
    return ",".join(map(as_typed, value)) if isinstance(value, Sequence) else str(value).lower()


def _is_same(own: float, given: float) -> bool:
    """A float that a caller has as float32 is not quite the one that was written."""
    return math.isclose(own, given, rel_tol=1e-6) if isinstance(own, float) else own == given
