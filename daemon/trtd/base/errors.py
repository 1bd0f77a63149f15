"""Errors meant for people. Each message names the subject, the cause and the cure.

Every command imports this, so what only a failure needs is imported when one happens.
"""

import errno
from collections.abc import Iterable


class TrtdError(Exception):
    """Ends a command with its message and no traceback."""

    exit_code = 1


class ConfigError(TrtdError):
    exit_code = 2


class NoDaemon(TrtdError):
    exit_code = 3


class ModelError(TrtdError):
    """A model or its settings are at fault, and will be until one of them changes."""


class ProfileError(ModelError):
    """The profile does not suit the model, so it is the profile that should be edited."""


class SidecarError(ModelError):
    """A key of the sidecar names what the model lacks."""


_CURES = {
    errno.ENOSPC: "Make room on that disk",
    errno.EDQUOT: "Make room, or raise the quota",
    errno.EROFS: "Mount it read-write, or choose another folder",
    errno.EACCES: "Check its owner and mode",
    errno.EPERM: "Check its owner and mode",
}


def describe(error: OSError) -> str:
    """For an error of the host that no caller has better words for."""
    path = error.filename2 or error.filename
    subject = f"Cannot use {path}" if path else "Cannot read or write"
    cure = _CURES.get(error.errno or 0, "Mend that")
    return f"{subject}: {error.strerror or error}. {cure}, and try again."


def quoted(names: Iterable[str], most: int = 12) -> str:
    listed = [f'"{name}"' for name in names]
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest if listed else "none"


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no name is close."""
    import difflib

    nearest = difflib.get_close_matches(name, list(valid), n=1)
    return f' Did you mean "{nearest[0]}"?' if nearest else ""
