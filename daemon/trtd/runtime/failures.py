"""How a task says that it did not succeed. Any other exception counts as a crash."""

from collections.abc import Sequence

from trtd.runtime.protocol import Cure, Fault, GraphRefusal

ALSO_AN_INPUT = (
    'output "{}" is also an input, and a plan\'s tensors need names of their own. '
    "Export the model without that output, or with another name for it."
)


class Refused(Exception):
    """The model or a setting is at fault, so trying again would give the same answer."""

    def __init__(self, message: str, cure: Cure | None = None) -> None:
        super().__init__(message)
        self.cure = cure


class Unavailable(Exception):
    """The host is at fault: memory, disk, the GPU or the library. Worth trying later."""


class GraphRefused(Refused):
    """The builder does not take the graph, but it may take a repair of it."""

    def __init__(self, cause: str, hint: str, faults: Sequence[Fault] = ()) -> None:
        super().__init__(f"{cause}. {hint}")
        self.refusal = GraphRefusal(cause=cause, hint=hint, faults=list(faults))
