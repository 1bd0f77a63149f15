"""Has glibc return the daemon's freed buffers to the host."""

import ctypes

_ARENA_MAX = -8  # From malloc.h.
_libc = ctypes.CDLL(None)


def share_between_threads() -> None:
    """Before any starts. Each would get a heap of its own, whose end `trim` cannot reach."""
    _libc.mallopt(_ARENA_MAX, 1)


def trim() -> None:
    _libc.malloc_trim(0)
