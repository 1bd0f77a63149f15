"""Runs workers as forks of this process, so that a thousand builds import their libraries once."""

# ruff: noqa: ASYNC222, ASYNC240  (one job runs at a time, so nothing else needs the loop)

import contextlib
import importlib
import json
import os
import traceback
from pathlib import Path
from unittest import mock

from trtd.launcher.child import Child
from trtd.runtime import main, parent_link, protocol

_LIBRARIES = ("onnx.reference", "tensorrt_rtx", "trtd.compiler.repair.task")


@contextlib.contextmanager
def forked_workers():
    for name in _LIBRARIES:
        importlib.import_module(name)
    with mock.patch.multiple(Child, _started=_started, _follow=_follow):
        yield


@contextlib.asynccontextmanager
async def _started(child, output):
    if not (pid := os.fork()):
        try:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            os.chdir(child.folder)
            job = json.loads(Path(protocol.REQUEST).read_text())
            parent_link.write_json(protocol.RESULT, main._attempt(job["task"], job["request"]))
        except BaseException:
            os.write(2, traceback.format_exc().encode())
            os._exit(1)
        os._exit(0)
    yield pid


async def _follow(child, pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
