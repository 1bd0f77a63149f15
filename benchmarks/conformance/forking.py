"""Runs workers as forks of this process, so that a thousand builds import their libraries once."""

# ruff: noqa: ASYNC222  (one job runs at a time, so nothing else needs the loop)

import contextlib
import importlib
import os
from unittest import mock

from trtd.launcher.child import Child
from trtd.runtime import main

_LIBRARIES = (
    "onnx.reference",
    "tensorrt_rtx",
    "trtd.compiler.repair.task",
    "trtd.compiler.verify.proof",
)


@contextlib.contextmanager
def forked_workers():
    for name in _LIBRARIES:
        importlib.import_module(name)
    with mock.patch.multiple(Child, _started=_started, _follow=_follow):
        yield


@contextlib.asynccontextmanager
async def _started(child, output):
    if not (pid := os.fork()):
        code = 1
        try:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            os.chdir(child.folder)
            code = main.do_task()
        finally:
            os._exit(code)
    yield pid


async def _follow(child, pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
