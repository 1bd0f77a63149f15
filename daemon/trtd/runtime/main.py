"""Runs the one task in the job folder, and leaves its result there."""

from __future__ import annotations

import errno
import faulthandler
import gc
import importlib
import json
import os
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from trtd.runtime import parent_link, priority, protocol, tasks
from trtd.runtime.failures import GraphRefused, Refused, Unavailable
from trtd.runtime.selection import select_gpu

# Brief, and every start and audit waits for them.
_PROBES = ("read_library", "read_gpus")
# Imports and graphs are many small objects that live to the end, so collecting often is waste.
_YOUNG_OBJECTS = 20_000


def main() -> NoReturn:
    faulthandler.enable()
    gc.set_threshold(_YOUNG_OBJECTS)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    # Its idle threads spin, which triples the cost of rounding to int4 when cores are shared.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.chdir(Path(sys.argv[0]).parent)
    parent_link.attach()
    job = json.loads(Path(protocol.REQUEST).read_text(encoding="utf-8"))
    select_gpu(job["gpu"])
    parent_link.keep_to(job["limits"])
    if job["task"] not in _PROBES:
        priority.lower_priority()
    code = 0
    try:
        parent_link.write_json(protocol.RESULT, _attempt(job["task"], job["request"]))
    except Exception as error:
        traceback.print_exc()
        code = errno.ENOSPC if _is_full(error) else 1
    sys.stdout.flush()
    sys.stderr.flush()
    # TensorRT's objects can crash when freed in the order that Python chooses.
    os._exit(code)


def _attempt(task: protocol.Task, request: object) -> protocol.Result:
    owner = tasks if hasattr(tasks, task) else importlib.import_module("trtd.compiler.tasks")
    try:
        return {"outcome": "done", "value": getattr(owner, task)(request)}
    except GraphRefused as error:
        return {"outcome": "graph_refused", "value": error.refusal}
    except Refused as refusal:
        return {"outcome": "refused", "value": str(refusal)}
    except Unavailable as error:
        return {"outcome": "unavailable", "value": str(error)}
    except MemoryError:
        return {"outcome": "unavailable", "value": "the worker ran out of memory"}


def _is_full(error: Exception) -> bool:
    # With the disk full no result can be written, so the exit code has to say it.
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
