"""What can go wrong with the remote, the pool, or one key in them."""

from collections.abc import Callable, Container, Iterator

from trtd.base.errors import TrtdError
from trtd.base.logs import log

REMOTE = "remote"
POOL = "pool"
KEYS = "keys"

STAYS_HERE = "stays on this host. To share it, set share_private = true in [remote]."
NO_KEYS = (
    "This host has no keys, so it takes no engine from the remote or a pool. Run "
    "`trtd keygen -o FILE` once, and name that file in remote.signing_key on each host and builder."
)


class Unusable(TrtdError):
    """What arrived is not what it claims to be, or is of no use to this host."""


class Untrusted(Unusable):
    """No trusted key has signed it."""


class FleetUnavailable(TrtdError):
    """The remote or the pool cannot serve us now, which says nothing about any engine."""


def in_the_pool(key: str) -> str:
    """The subject for a key that the pool did not build. The key itself is its remote entry's."""
    return f"{POOL} {key}"


def untrusted(key: str) -> str:
    """The subject for an entry that was refused for its signature. An upload does not clear it."""
    return f"untrusted {key}"


class FleetWarnings:
    """The notes for `status`, by subject. Each is logged once."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._by_subject: dict[str, str] = {}

    def __contains__(self, subject: str) -> bool:
        return subject in self._by_subject

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_subject.values())

    def note(self, subject: str, message: str) -> None:
        if self._by_subject.get(subject) != message:
            self._by_subject[subject] = message
            log.warning("trouble in the fleet", error=message)
            self._on_change()

    def clear(self, subject: str) -> None:
        if self._by_subject.pop(subject, None):
            self._on_change()

    def keep_only(self, subjects: Container[str]) -> None:
        for subject in [subject for subject in self._by_subject if subject not in subjects]:
            self.clear(subject)
