"""What the values of a model's inputs decide. The daemon imports it, so keep it light."""

from typing import Any

from msgspec import Struct

from trtd.base.modes import Intervals
from trtd.runtime.protocol import ChosenAxis, Range


class Mode(Struct, frozen=True):
    fixed: dict[str, Any]
    takes: dict[str, Intervals]


class Found(Struct, frozen=True):
    """Its fields are those of the stored answer."""

    modes: list[Mode] = []
    values: dict[str, Range] = {}
    axes: list[ChosenAxis] = []  # With `values`, the ranges that suit them.
    notes: list[str] = []
