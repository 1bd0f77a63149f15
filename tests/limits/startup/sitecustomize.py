"""Runs first in each Python that a test starts. In a worker, it injects the faults asked for."""

import json
import os
import signal
import sys
from pathlib import Path


def crash_if_asked(event, arguments):
    """As a worker opens its task."""
    if event == "open" and str(arguments[0]) == "request.json":
        task = json.loads(Path("request.json").absolute().read_text())["task"]
        if crash := next(Path(os.environ["CRASHES"]).glob(f"{task}.*"), None):
            crash.unlink()
            os._exit(70)


if any(argument.endswith("worker.pyz") for argument in sys.orig_argv):
    sys.addaudithook(crash_if_asked)
    # Processor time passes this many times as fast, for one of the two timers.
    timer, speed = map(int, os.environ.get("FAST_TIMER", "0 1").split())
    real = signal.setitimer
    signal.setitimer = lambda which, time: real(which, time / speed if which == timer else time)
