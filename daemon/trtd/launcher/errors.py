"""The ways in which a job can fail. Code acts on their types and fields, not on their words."""

from typing import ClassVar, Literal

from trtd.runtime.protocol import Cure, GraphRefusal

ATTEMPTS = 3


class JobError(Exception):
    """Its text is for the user, and says the cause and the cure."""

    kind: ClassVar[Literal["refused", "short", "crashed", "superseded"]]

    def __init__(self, message: str, cure: Cure | None = None) -> None:
        super().__init__(message)
        self.cure = cure  # If it is one that trtd may have at hand.


class Rejected(JobError):
    """A bad model or setting. Remembered, and not retried until the recipe changes."""

    kind = "refused"


class GraphRejected(Rejected):
    """The builder does not take the graph, but it may take a repair of it."""

    def __init__(self, refusal: GraphRefusal) -> None:
        super().__init__(f"{refusal['cause']}. {refusal['hint']}", "repair")
        self.refusal = refusal


class TryLater(JobError):
    """The host is short of something. Retried, ever more slowly, for as long as it takes."""

    kind = "short"


class Killed(TryLater):
    """The worker was killed, so it did not find out whether the host can do its task."""


class Crashed(JobError):
    """The worker died or timed out. Retried a few times, then remembered."""

    kind = "crashed"

    def is_final(self, attempts: int) -> bool:
        return attempts >= ATTEMPTS


class Faulted(Crashed):
    """The worker died of a fault in native code, which a graph can cause."""


class Overran(Crashed):
    """The worker used up its processor time. It would again, so this is remembered at once."""

    def is_final(self, attempts: int) -> bool:
        return True


class Superseded(JobError):
    """The model's files changed. Nobody is at fault."""

    kind = "superseded"
