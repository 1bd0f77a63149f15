"""The steps that ask what the values of a model's inputs decide."""

from pathlib import Path
from typing import Any

from trtd.compiler.shapes.findings import Found
from trtd.compiler.steps import Step
from trtd.runtime.protocol import ShapesRequest


class FindModes(Step[Found], frozen=True):
    task, heading, phase = "find_modes", "find the modes", "looking for inputs that pick a branch"
    model: str
    fixed: dict[str, Any]

    def work(self, out: Path) -> Found:
        from trtd.compiler.graph.tracer import load_for_tracing
        from trtd.compiler.shapes.modes import modes_of

        return Found(modes=modes_of(load_for_tracing(Path(self.model), self.fixed)))


class ChooseValues(Step[Found], frozen=True):
    """Finds nothing if no input holds sizes, or if no range of them could be shown to run."""

    task, heading, phase = "choose_values", "choose the sizes", "tracing its shapes"
    request: ShapesRequest
    integers: tuple[str, ...]

    def work(self, out: Path) -> Found:
        from trtd.compiler.shapes.values import choose_values

        return choose_values(self.request, self.integers)
