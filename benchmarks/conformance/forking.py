"""Runs workers as forks of this process, so that a thousand builds import their libraries once."""

# ruff: noqa: ASYNC222  (one job runs at a time, so nothing else needs the loop)

import contextlib
import os
from unittest import mock

from tests.harness.fork_server import WORKER_IMPORTS, preload
from trtd.launcher.child import Child
from trtd.runtime import main


@contextlib.contextmanager
def forked_workers():
    preload(WORKER_IMPORTS)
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
