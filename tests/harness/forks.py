"""Starts a Python program as a fork of a template: an interpreter that has done its imports.

Importing is most of what a short process costs. A fork has its own id, streams, folder, environment
and exit code, and runs the real program from its first line. Only its parent is the template.
Run as a module, this file is the template.
"""

import asyncio
import contextlib
import fcntl
import gc
import json
import os
import pkgutil
import re
import runpy
import select
import signal
import socket
import subprocess
import sys
from pathlib import Path

ENVIRONMENT = dict(os.environ)  # Of the templates.
# The interpreter or the C library reads these as it starts, which is too early for a fork.
_READ_AT_START = re.compile(r"(PYTHON|LC_|LD_(?!LIBRARY_PATH)|MALLOC_).*|LANG|TZ")
_MOST_FILES = 16
# A template looks for libraries in the folder that is open under this number, so each fork can have
# a folder of its own at the head of LD_LIBRARY_PATH, such as the stand-in for a driver.
LIBRARIES = 500


def suits(environment):
    differences = environment.items() ^ ENVIRONMENT.items()
    is_early = any(_READ_AT_START.fullmatch(name) for name, _ in differences)
    return not is_early and len(_added_folders(environment)) <= 1


def _added_folders(environment):
    def folders(variables):
        return set(filter(None, variables.get("LD_LIBRARY_PATH", "").split(":")))

    return folders(environment) - folders(ENVIRONMENT)


class Fork:
    """Like a `subprocess.Popen`. `files` maps each of its descriptors to one of ours."""

    def __init__(self, template, arguments, cwd, env, files, start_new_session=False):
        self.args, self.returncode = list(map(os.fspath, arguments)), None
        umask = int(re.search(r"Umask:\s*(\d+)", Path("/proc/self/status").read_text())[1], 8)
        request = [self.args, os.fspath(cwd), env, list(files), umask, start_new_session]
        self.link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.link.connect(template)
        with open(os.memfd_create("request"), "w+") as file:  # It may not fit in a message.
            json.dump(request, file, default=os.fspath)
            file.seek(0)
            socket.send_fds(self.link, [b"."], [file.fileno(), *files.values()])
        self.pid = int(self.link.recv(32))

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self.link], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self.link:
                self.returncode = int(self.link.recv(32))
        return self.returncode

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class _Worker:
    """Like an `asyncio.subprocess.Process`."""

    def __init__(self, template, arguments, stdin, stdout, stderr, pass_fds=(), **options):
        assert stdin == subprocess.PIPE
        theirs, ours = os.pipe()
        self.stdin, self.returncode = open(ours, "wb"), None  # noqa: SIM115
        files = {0: theirs, 1: stdout.fileno(), 2: stderr.fileno()} | {fd: fd for fd in pass_fds}
        try:
            self._fork = Fork(template, arguments, files=files, **options)
        finally:
            os.close(theirs)
        self.pid, self._ended = self._fork.pid, asyncio.Event()
        asyncio.get_running_loop().add_reader(self._fork.link, self._end)

    def _end(self):
        asyncio.get_running_loop().remove_reader(self._fork.link)
        self.returncode = self._fork.wait()
        self.stdin.close()
        self._ended.set()

    async def wait(self):
        await self._ended.wait()
        return self.returncode


def _fork_workers(folder):
    """From now on, the workers that trtd starts in its own interpreter are forks too."""
    start_afresh = asyncio.create_subprocess_exec

    async def start(program, *arguments, **options):
        is_worker = program == sys.executable and arguments[0].endswith(".pyz")
        if is_worker and suits(options["env"]) and (kind := _kind_of(*arguments)):
            return _Worker(str(folder / kind), arguments, **options)
        return await start_afresh(program, *arguments, **options)

    asyncio.create_subprocess_exec = start


def _kind_of(archive, *rest):
    """A probe reports each backend's files that it has mapped, so it must have only its own."""
    job = {} if rest else json.loads(Path(archive).with_name("request.json").read_bytes())
    if job.get("task") not in ("read_library", "read_gpus"):
        return "worker"
    return None if "onnxruntime" in job["request"].get("backends", ()) else "probe"


def _import(name):
    """`package.*` is all of a package, and `module:function` is a call that fills a cache."""
    found = pkgutil.resolve_name(name.removesuffix(".*"))
    if name.endswith(".*"):
        for module in pkgutil.walk_packages(found.__path__, f"{found.__name__}."):
            pkgutil.resolve_name(f"{module.name}:")
    elif callable(found):
        found()


def _serve(listener):
    """Until standard input closes. It returns only in a fork, with the link to its caller."""
    children = {}
    while 0 not in (ready := select.select([0, listener, *children], [], [])[0]):
        for ended in children.keys() & ready:
            pid, link = children.pop(ended)
            os.close(ended)
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            with link, contextlib.suppress(OSError):
                link.send(b"%d" % code)
        if listener in ready:
            link = listener.accept()[0]
            if not (pid := os.fork()):
                for ended, (_, other) in children.items():
                    os.close(ended)
                    other.close()
                listener.close()
                return link
            children[os.pidfd_open(pid)] = pid, link
    os._exit(0)


def _become(link):
    """Takes on what a new process would have been given."""
    if not (received := socket.recv_fds(link, 1, _MOST_FILES)[1]):
        os._exit(1)  # The caller was killed.
    with open(received.pop(0)) as request:
        sys.argv, cwd, env, wanted, umask, is_leader = json.load(request)
    os.chdir(cwd)
    os.umask(umask)
    os.environ.clear()
    os.environ.update(env)
    if is_leader:
        os.setsid()
    with link, contextlib.suppress(OSError):
        link.send(b"%d" % os.getpid())
    clear = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(*wanted, *received) + 1) for fd in received]
    for fd in received:
        os.close(fd)
    for fd, number in zip(clear, wanted, strict=True):
        os.dup2(fd, number)
        os.close(fd)
    for folder in _added_folders(env):
        os.dup2(fd := os.open(folder, os.O_RDONLY), LIBRARIES)
        os.close(fd)


if __name__ == "__main__":
    descriptor, folder, sys.path[0], *names = sys.argv[1:]
    gc.disable()
    for name in names:
        _import(name)
    gc.freeze()
    gc.enable()
    assert len(os.listdir("/proc/self/task")) == 1, "a fork would lack the other threads"
    _fork_workers(Path(folder))
    _become(_serve(socket.socket(fileno=int(descriptor))))
    runpy.run_path(sys.argv[0], run_name="__main__")
