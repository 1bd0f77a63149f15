"""Reads TensorRT's many ways of saying that it lacks memory, and judges whether waiting helps."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

_NO_MEMORY = re.compile(
    r"out of memory|OutOfMemory|bad_alloc|MEM_ALLOC_FAILED|due to oom error"
    r"|insufficient memory|memory is insufficient|memory allocation failed"
    r"|amount of GPU memory .* could not be allocated"
    r"|(User allocator error|CUDA error 2)\s+allocating",
    re.I,
)
_SURVIVED = re.compile(r"Skipping tactic|to use tactic|insufficient memory", re.I)
_BYTES = re.compile(
    r"(?:requested size (?:of|was)|amount of GPU memory \(|allocating)\s*(\d+)", re.I
)
_MEBIBYTES = re.compile(r"Tactic Device request: (\d+)MB")
# The first is logged only as verbose.
_OVER_WORKSPACE = re.compile(r"Scratch requested: (\d+)|Exceeded mem budget of \d+\. Need (\d+)")


def lacks_memory(message: str) -> bool:
    return bool(_NO_MEMORY.search(message))


def is_survived(message: str) -> bool:
    """Of a message that `lacks_memory`: the builder goes on without one tactic."""
    return bool(_SURVIVED.search(message))


@dataclass
class Shortages:
    most: int | None = None  # What the GPU could give if nothing else used it.
    is_capped: bool = False  # trtd, and not the user, has limited the workspace.
    last: str | None = None
    requests: set[int] = field(default_factory=set)

    def note(self, message: str) -> None:
        self.last = message
        if size := _MEBIBYTES.search(message):
            self.requests.add(int(size[1]) << 20)
        elif size := _BYTES.search(message):
            self.requests.add(int(size[1]))

    def note_if_over_cap(self, message: str) -> None:
        if self.is_capped and (size := _OVER_WORKSPACE.search(message)):
            self.last = message
            self.requests.add(int(size[1] or size[2]))

    @property
    def starved(self) -> bool:
        """Whether an idle GPU might have done better. One that cannot fit a tactic never will."""
        if self.most is None or not self.requests:
            return self.last is not None
        return min(self.requests) <= self.most
