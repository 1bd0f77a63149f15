"""What a download needs of the place that it downloads from."""

import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from trtd.base.errors import TrtdError
from trtd.base.text import timestamp


class SourceError(TrtdError):
    """Its text is ours alone. A library's could quote a token or a signed URL."""


class Changed(SourceError):
    def __init__(self) -> None:
        super().__init__("its files changed during the download. Let the upload finish.")


class RateLimited(SourceError):
    def __init__(self, seconds: float) -> None:
        super().__init__(
            "the hub limits the rate of requests (status 429), so the next poll waits until "
            f"{timestamp(time.time() + seconds)}. Use a token, or a longer interval."
        )
        self.seconds = seconds


class RemoteFile(NamedTuple):
    version: str  # It changes when the content does.
    size: int


class Origin(Protocol):
    has_credentials: bool

    def list(self) -> Collection[str]:
        """The names of all its files. The other methods go by the latest listing."""

    def describe(self, name: str) -> RemoteFile: ...

    def download(self, name: str, path: Path, on_bytes: Callable[[int], None]) -> None:
        """`path` is in an empty folder. `on_bytes` is given the count so far."""

    def revision(self, files: Mapping[str, RemoteFile]) -> str:
        """The name of what these files are together. Raises `Changed` if they are a mixture."""
