"""The templates that trtd's commands, probes and workers are forked from. See `forks.py`."""

import asyncio
import contextlib
import functools
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.harness import forks
from trtd.launcher.folders import WORKER, job_folder

_PROBE = ("trtd.runtime.main", "trtd.runtime.gpus", "tensorrt_rtx")
_IMPORTS = {
    "command": (
        *("trtd.cli.group", "trtd.cli.run", "trtd.cli.once", "trtd.cli.status", "trtd.cli.wait"),
        "trtd.launcher.folders:_worker_archive",
    ),
    "probe": _PROBE,
    "worker": (*_PROBE, "trtd.runtime.plans", "trtd.compiler.*"),
}


class Templates:
    """They start when the first command does."""

    def __init__(self):
        self._stack = contextlib.ExitStack()

    def start(self, command, cwd, env, stdout, stderr):
        with open(os.devnull) as stdin:
            files = dict(enumerate(file.fileno() for file in (stdin, stdout, stderr)))
            return forks.Fork(str(self._folder / "command"), command, cwd, env, files)

    def run(self, command, cwd, env, timeout):
        with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
            process = self.start(command, cwd, env, stdout, stderr)
            try:
                code = process.wait(timeout)
            finally:
                process.kill()
            stdout.seek(0)
            stderr.seek(0)
            return subprocess.CompletedProcess(command, code, stdout.read(), stderr.read())

    def close(self):
        self._stack.close()

    @functools.cached_property
    def _folder(self):
        folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="trtd-tests.")))
        # Workers have only the code in their archive, and so do their templates.
        archive = asyncio.run(_copy_archive(folder))
        os.dup2(empty := os.open(folder, os.O_RDONLY), forks.LIBRARIES)
        os.close(empty)
        self._stack.callback(os.close, forks.LIBRARIES)
        for kind in _IMPORTS:
            path = Path(sys.executable).parent if kind == "command" else archive
            self._stack.enter_context(_start(folder, kind, path))
        return folder


def _start(folder, kind, path):
    libraries = (f"/proc/self/fd/{forks.LIBRARIES}", forks.ENVIRONMENT.get("LD_LIBRARY_PATH"))
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(folder / kind))
        listener.listen()
        arguments = (str(listener.fileno()), folder, path, *_IMPORTS[kind])
        return subprocess.Popen(
            [sys.executable, "-m", forks.__name__, *arguments],
            cwd=Path(__file__).parents[2],
            env=forks.ENVIRONMENT | {"LD_LIBRARY_PATH": ":".join(filter(None, libraries))},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno(), forks.LIBRARIES],
        )


async def _copy_archive(folder):
    async with job_folder(folder) as job:
        return shutil.copy(job / WORKER, folder)
