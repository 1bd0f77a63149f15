"""What a backend's module offers to the tasks."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from trtd.runtime import protocol

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Arrays = dict[str, NDArray[Any]]


class CannotRunEngine(Exception):
    """NumPy cannot hold one of its tensors. That says nothing about the engine."""


class Engine(Protocol):
    def inputs(self) -> list[protocol.Binding]: ...

    def numpy_type(self, binding: protocol.Binding) -> Any:
        """Of an array that it takes for this input."""

    def prepare(self) -> None:
        """Get ready to run."""

    def select(self, profile: int) -> None:
        """Run in the profile with this index from now on. At first it is 0."""

    def run(self, inputs: Arrays, case: str) -> Arrays:
        """`case` says in a refusal what was being run."""

    def save_kernels(self, file: Path) -> bool:
        """Write its runtime cache, if it has one. Returns whether it began with a good one."""


class Backend(Protocol):
    def build(self, request: protocol.BuildRequest) -> protocol.BuildResult: ...

    def load(self, request: protocol.RunRequest) -> Engine: ...
