"""The steps that ask what the values of a model's inputs decide."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from trtd.base.modes import Intervals
from trtd.compiler.steps import Step


class Mode(Struct, frozen=True):
    fixed: dict[str, Any]
    takes: dict[str, Intervals]


class Found(Struct, frozen=True):
    modes: list[Mode] = []


class FindModes(Step[Found], frozen=True):
    task, heading, phase = "find_modes", "find the modes", "looking for inputs that pick a branch"
    model: str
    fixed: dict[str, Any]

    def work(self, out: Path) -> Found:
        from trtd.compiler.graph.tracer import load_for_tracing
        from trtd.compiler.shapes.modes import modes_of

        return Found(modes=modes_of(load_for_tracing(Path(self.model), self.fixed)))
