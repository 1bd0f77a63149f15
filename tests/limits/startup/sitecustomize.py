"""Runs first in each Python that a test starts. In a worker, it injects the faults asked for."""

import json
import os
import signal
import sys
from pathlib import Path

if sys.orig_argv[-1].endswith("worker.pyz"):
    task = json.loads(Path(sys.orig_argv[-1]).with_name("request.json").read_text())["task"]
    if crash := next(Path(os.environ["CRASHES"]).glob(f"{task}.*"), None):
        crash.unlink()
        os._exit(70)
    # Processor time passes this many times as fast, for one of the two timers.
    timer, speed = map(int, os.environ.get("FAST_TIMER", "0 1").split())
    real = signal.setitimer
    signal.setitimer = lambda which, time: real(which, time / speed if which == timer else time)
