"""What the daemon and its download child say to each other, one line of JSON at a time."""

from msgspec import Struct

from trtd.config.sources import Source

MARK = ".trtd-source"  # The daemon removes only folders that have this file.
SCRATCH = "scratch"  # In a source's folder. It is emptied at each poll.


class Request(Struct, frozen=True):
    source: Source
    folder: str


class Working(Struct, frozen=True, tag=True):
    """Also a sign of life."""

    file: str | None = None  # None while nothing is being downloaded.
    fraction: float | None = None


class Finished(Struct, frozen=True, tag=True):
    problem: str | None = None
    notes: tuple[str, ...] = ()
    is_current: bool = False  # The copy has the source's latest revision.
    retry_after: float = 0.0  # The source is not to be asked again for this long.


Message = Working | Finished
