"""The entry point. It imports almost nothing, so that it runs before a signal is likely."""

import atexit
import gc
import os
import signal
import sys

# Imports are many small objects that live to the end, so collecting often is waste.
_YOUNG_OBJECTS = 20_000


def main() -> None:
    # SIGHUP asks a daemon to reload, and would kill one that is still importing its modules.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    # A closed stream's descriptor would go to the next file opened, and get its output.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115

    gc.set_threshold(_YOUNG_OBJECTS)
    ending: list[object] = []
    atexit.register(_leave, ending)  # First, so that it runs after the libraries' own.

    from trtd.cli.group import trtd

    try:
        trtd(prog_name="trtd")
    except SystemExit as end:
        ending.append(end.code)
        raise


def _leave(ending: list[object]) -> None:
    """All that is left is to free each object, which would take a tenth of a short command."""
    if ending and isinstance(code := ending[0], int):
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        except (OSError, ValueError):
            return  # Python reports it.
        os._exit(code)
