"""Has a forked command fork its workers too, each from the template that fits it."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

from tests.harness.forks import Fork, suits

# In an environment's site-packages, it says that all else is borrowed from the test run's.
BORROWED = "borrowed.pth"


def fork_workers(templates):
    """`templates` is the folder of their sockets."""
    start_afresh = asyncio.create_subprocess_exec

    async def start(python, *arguments, **options):
        is_worker = arguments and str(arguments[0]).endswith(".pyz")
        if is_worker and suits(options["env"]) and (kind := _template_for(python, *arguments)):
            return _Worker(templates / kind, arguments, python=python, **options)
        return await start_afresh(python, *arguments, **options)

    asyncio.create_subprocess_exec = start


def packages_of(python):
    return Path(python).parents[1] / f"lib/python3.{sys.version_info.minor}/site-packages"


def _template_for(python, archive, *rest):
    """A probe reports each backend's files that it has mapped, so it must have only its own."""
    job = {} if rest else json.loads(Path(archive).with_name("request.json").read_bytes())
    is_probe = job.get("task") in ("read_library", "read_gpus")
    if is_probe and "onnxruntime" in job["request"].get("backends", ()):
        return "onnxruntime" if python == sys.executable else None
    if python == sys.executable:
        return "probe" if is_probe else "worker"
    if _borrows_all(python):  # Its TensorRT is the stand-in, which runs on ONNX Runtime.
        return "bare" if is_probe else "onnxruntime"
    return None


def _borrows_all(python):
    if not (python.endswith("/bin/python") and os.access(python, os.X_OK)):
        return False
    is_ours = os.path.samefile(python, sys.executable)
    return is_ours and [path.name for path in packages_of(python).glob("*.pth")] == [BORROWED]


class _Worker:
    """Like an `asyncio.subprocess.Process`."""

    def __init__(self, template, arguments, stdin, stdout, stderr, pass_fds=(), **options):
        assert stdin == subprocess.PIPE
        theirs, ours = os.pipe()
        self.stdin, self.returncode = open(ours, "wb"), None  # noqa: SIM115  (until it ends)
        files = {0: theirs, 1: stdout.fileno(), 2: stderr.fileno()} | {fd: fd for fd in pass_fds}
        try:
            self._fork = Fork(template, arguments, files=files, **options)
        finally:
            os.close(theirs)
        self.pid, self._ended = self._fork.pid, asyncio.Event()
        asyncio.get_running_loop().add_reader(self._fork.link, self._end)

    async def wait(self):
        await self._ended.wait()
        return self.returncode

    def _end(self):
        asyncio.get_running_loop().remove_reader(self._fork.link)
        self.returncode = self._fork.wait()
        self.stdin.close()
        self._ended.set()
