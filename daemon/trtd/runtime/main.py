"""A worker: does the task in a folder, and leaves its result there."""

from __future__ import annotations

import contextlib
import errno
import faulthandler
import functools
import gc
import json
import os
import pkgutil
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import NoReturn

from trtd.runtime import libraries, parent_link, protocol, tasks
from trtd.runtime.failures import GraphRefused, Refused, Unavailable
from trtd.runtime.selection import select_gpu

# Brief, and every start and audit waits for them.
_PROBES = ("read_library", "read_gpus")
_STEPS = "trtd.compiler.steps:perform"  # Only trtd's own interpreter can import it.
# Imports and graphs are many small objects that live to the end, so collecting often is waste.
_YOUNG_OBJECTS = 20_000
NICENESS = 10
# The kernel takes one change of a session's niceness in this time, from all ordinary users.
_RATE_LIMIT = 0.1


def main() -> NoReturn:
    faulthandler.enable()
    gc.set_threshold(_YOUNG_OBJECTS)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    # Its idle threads spin, which triples the cost of rounding to int4 when cores are shared.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.chdir(Path(sys.argv[0]).parent)
    parent_link.attach()
    code = _serve(int(sys.argv[1])) if sys.argv[1:] else do_task()
    # TensorRT's objects can crash when freed in the order that Python chooses.
    os._exit(code)


def _serve(socket: int) -> int:
    """Each line is an order. A line in return says that a task is done."""
    for line in open(socket, "rb"):  # noqa: SIM115  (it lasts as long as the process)
        match json.loads(line):
            case ["forget"]:
                parent_link.forget_models()
            case ["load", backend, heap]:
                _prepare(backend, heap)
            case ["do", folder, log]:
                os.chdir(folder)
                with open(log, "ab") as output:
                    os.dup2(output.fileno(), 1)
                    os.dup2(output.fileno(), 2)
                if code := do_task():
                    return code
                os.write(socket, b"\n")
    return 0


def _prepare(backend: str, heap: int) -> None:
    lower_priority()
    with contextlib.suppress(Exception):  # Its first task meets that, and reports it.
        libraries.version_of(backend)
        libraries.backend(backend)
        bytearray(b"x") * heap  # Its pages stay, so the build need not wait for the kernel's.


def do_task() -> int:
    job = json.loads(Path(protocol.REQUEST).read_text(encoding="utf-8"))
    select_gpu(job["gpu"])
    if job["task"] not in _PROBES:
        lower_priority()
    try:
        with parent_link.task(job["limits"]):
            parent_link.write_json(protocol.RESULT, _attempt(job["task"], job["request"]))
    except Exception as error:
        with contextlib.suppress(OSError):  # The log is on the same disk.
            traceback.print_exc()
        return errno.ENOSPC if _is_full(error) else 1
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
    return 0


def _attempt(task: str, request: dict[str, object]) -> protocol.Result:
    work = pkgutil.resolve_name(_STEPS) if "step" in request else getattr(tasks, task)
    try:
        return {"outcome": "done", "value": work(request)}
    except GraphRefused as error:
        return {"outcome": "graph_refused", "value": error.refusal}
    except Refused as refusal:
        return {"outcome": "refused", "value": [str(refusal), refusal.cure]}
    except Unavailable as error:
        return {"outcome": "unavailable", "value": str(error)}
    except MemoryError:
        return {"outcome": "unavailable", "value": "the worker ran out of memory"}


def _is_full(error: Exception) -> bool:
    # With the disk full no result can be written, so the exit code has to say it.
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@functools.cache  # Once, however many tasks a worker does.
def lower_priority() -> None:
    with contextlib.suppress(OSError):
        os.nice(NICENESS)
    # Where the kernel shares the cores out by session, a niceness counts only within its own.
    if os.getsid(0) == os.getpid():
        threading.Thread(target=_renice_session, daemon=True).start()


def _renice_session() -> None:
    with contextlib.suppress(OSError):
        while True:
            with contextlib.suppress(BlockingIOError):
                Path("/proc/self/autogroup").write_text(str(NICENESS))
                return
            time.sleep(_RATE_LIMIT)
