"""The templates that trtd's commands, probes and workers are forked from. See `forks.py`."""

import contextlib
import functools
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.harness import fork_server, forks
from trtd.launcher import folders, processes

_BARE = ("trtd.runtime.main", "trtd.runtime.gpus", "pynvml")
_IMPORTS = {
    "command": (
        *(f"trtd.{package}.*" for package in ("cli", "exports", "fleet", "metrics")),
        "trtd.launcher.folders:_worker_archive",
    ),
    "bare": _BARE,
    "probe": (*_BARE, "tensorrt_rtx"),
    "onnxruntime": (*_BARE, "trtd.runtime.onnx_runtime", "google.protobuf.internal.builder"),
    "worker": (*_BARE, *fork_server.WORKER_IMPORTS),
}


class Templates:
    """They start when the first command does."""

    def __init__(self):
        self._stack = contextlib.ExitStack()

    def start(self, arguments, cwd, env, stdout, stderr):
        """`arguments` begins with a Python script."""
        with open(os.devnull) as stdin:
            files = dict(enumerate(file.fileno() for file in (stdin, stdout, stderr)))
            return forks.Fork(self._sockets / "command", arguments, cwd, env, files)

    def run(self, arguments, cwd, env, timeout):
        with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
            process = self.start(arguments, cwd, env, stdout, stderr)
            try:
                code = process.wait(timeout)
            finally:
                process.kill()
            stdout.seek(0)
            stderr.seek(0)
            return subprocess.CompletedProcess(arguments, code, stdout.read(), stderr.read())

    def close(self):
        self._stack.close()

    @functools.cached_property
    def _sockets(self):
        folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="trtd-tests.")))
        folders.put_worker(folder)
        forks.look_for_libraries_in(folder)
        self._stack.callback(os.close, forks.LIBRARIES)
        for kind in _IMPORTS:
            self._stack.enter_context(_start(folder, kind))
        return folder


def _start(folder, kind):
    # Workers have only the code in their archive, and so do their templates.
    path = Path(sys.executable).parent if kind == "command" else folder / folders.WORKER
    libraries = (f"/proc/self/fd/{forks.LIBRARIES}", forks.ENVIRONMENT.get("LD_LIBRARY_PATH"))
    env = forks.ENVIRONMENT | {"LD_LIBRARY_PATH": ":".join(filter(None, libraries))}
    if kind == "worker":
        env["GLIBC_TUNABLES"] = processes.KEPT_HEAP
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(folder / kind))
        listener.listen()
        arguments = (str(listener.fileno()), folder, path, *_IMPORTS[kind])
        return subprocess.Popen(
            [sys.executable, "-m", fork_server.__name__, *arguments],
            cwd=Path(__file__).parents[2],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno(), forks.LIBRARIES],
        )
