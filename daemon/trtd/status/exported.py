"""Whether the files that a report calls exported are still there."""

import os
import socket

from trtd.base import disk
from trtd.status.report import ExportState


def viewpoint() -> str:
    """Equal for two processes whose paths lead to the same files, and not across containers."""
    return f"{socket.gethostname()} {disk.identity('/')}"


def lost_file(state: ExportState) -> str | None:
    if not state.files or state.seen_from != viewpoint():
        return None
    return next((path for path, size in state.files.items() if _is_lost(path, size)), None)


def _is_lost(path: str, size: int | None) -> bool:
    try:
        return size not in (os.stat(path).st_size, None)
    except OSError as error:  # A reader who may not look learns nothing.
        return isinstance(error, FileNotFoundError | NotADirectoryError)
