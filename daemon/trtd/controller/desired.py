"""What a slot should hold: a build's spec, or the reason that there is none."""

from dataclasses import dataclass
from typing import NamedTuple

from trtd.builds.spec import BuildSpec, ChoosingShapes, HostNotReady, Unbuildable
from trtd.models.results import BeingWritten, Incomplete
from trtd.status.report import HoldKind


@dataclass(frozen=True)
class Unread:
    """The model has not been read again, so its slots keep their last status."""

    reason: str
    stuck: bool = False


@dataclass(frozen=True)
class Removed:
    reason: str
    at_once: bool = False  # The slot is trtd's own, so no consumer needs time to move off it.


@dataclass(frozen=True)
class Idle:
    """There is nothing to build until a client asks."""

    reason: str


@dataclass(frozen=True)
class Outgoing:
    """Its profile is gone, but it goes on serving until another slot has taken its place."""

    reason: str


class Cause(NamedTuple):
    kind: HoldKind
    text: str


@dataclass(frozen=True)
class Held:
    """A new version waits for `trtd accept`, so the slot keeps what it has."""

    version: str  # The digest of its graph and weights.
    causes: tuple[Cause, ...]
    changes: tuple[str, ...] = ()  # Of its inputs and outputs.

    @property
    def kinds(self) -> tuple[HoldKind, ...]:
        return tuple(cause.kind for cause in self.causes)

    @property
    def reason(self) -> str:
        return ", and ".join(cause.text for cause in self.causes)


DesiredState = (
    BuildSpec | Unbuildable | HostNotReady | ChoosingShapes | BeingWritten | Incomplete
) | (Unread | Removed | Idle | Outgoing | Held)
