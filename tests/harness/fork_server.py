"""A template: LISTENER SOCKETS PATH IMPORT... It forks for each caller. See `forks.py`."""

import contextlib
import fcntl
import gc
import importlib
import json
import os
import pkgutil
import runpy
import select
import site
import socket
import sys
import time
from pathlib import Path

from tests.harness import forks
from tests.harness.forked_workers import fork_workers, packages_of

_MOST_FILES = 16
# All that a step of the compiler, or a build with the real builder, may import.
WORKER_IMPORTS = (
    *("tensorrt_rtx", "trtd.runtime.plans", "trtd.compiler.*"),
    *("onnx.reference", "onnxruntime", "onnxscript.optimizer"),
)


def preload(names):
    """`package.*` is all of a package, and `module:function` is a call that fills a cache."""
    gc.disable()
    for name in names:
        found = pkgutil.resolve_name(name.removesuffix(".*"))
        if name.endswith(".*"):
            for module in pkgutil.walk_packages(found.__path__, f"{found.__name__}."):
                importlib.import_module(module.name)
        elif callable(found):
            found()
    gc.freeze()  # Or each fork's first collection would copy every page.
    gc.enable()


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
        python, sys.argv, cwd, env, wanted, umask, is_leader = json.load(request)
    os.chdir(cwd)
    os.umask(umask)
    os.environ.clear()
    os.environ.update(env)
    time.tzset()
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
    for folder in forks.added_folders(env):
        forks.look_for_libraries_in(folder)
    if python != sys.executable:
        _enter_environment(python)


def _enter_environment(python):
    del sys.path[sys.path.index(str(packages_of(sys.executable))) :]
    sys.executable = python
    sys.prefix = sys.exec_prefix = str(Path(python).parents[1])
    sys.modules.pop("sysconfig", None)  # It remembers the prefix.
    site.addsitedir(packages_of(python))


if __name__ == "__main__":
    descriptor, sockets, sys.path[0], *imports = sys.argv[1:]
    preload(imports)
    assert len(os.listdir("/proc/self/task")) == 1, "a fork would lack the other threads"
    fork_workers(Path(sockets))
    _become(_serve(socket.socket(fileno=int(descriptor))))
    runpy.run_path(sys.argv[0], run_name="__main__")
