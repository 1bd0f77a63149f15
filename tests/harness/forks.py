"""Starts a Python program as a fork of a template: an interpreter that has done its imports.

Importing is most of what a short process costs. A fork has its own id, streams, folder, environment
and exit code, and runs the real program from its first line. Only its parent is the template.
"""

import contextlib
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
from pathlib import Path

ENVIRONMENT = dict(os.environ)  # Of the templates.
# The interpreter or the C library reads these as it starts, which is too early for a fork.
_READ_AT_START = re.compile(r"(PYTHON|LC_|LD_(?!LIBRARY_PATH)|MALLOC_).*|LANG")
# A template looks for libraries in the folder that is open under this number, so each fork can have
# a folder of its own at the head of LD_LIBRARY_PATH, such as the stand-in for a driver.
LIBRARIES = 500


def suits(environment):
    differences = environment.items() ^ ENVIRONMENT.items()
    is_early = any(_READ_AT_START.fullmatch(name) for name, _ in differences)
    return not is_early and len(added_folders(environment)) <= 1


def added_folders(environment):
    def folders(variables):
        return set(filter(None, variables.get("LD_LIBRARY_PATH", "").split(":")))

    return folders(environment) - folders(ENVIRONMENT)


def look_for_libraries_in(folder):
    os.dup2(opened := os.open(folder, os.O_RDONLY), LIBRARIES)
    os.close(opened)


class Fork:
    """Like a `subprocess.Popen`. `files` maps each of its descriptors to one of ours."""

    def __init__(
        self, template, arguments, cwd, env, files, start_new_session=False, python=sys.executable
    ):
        self.args, self.returncode = arguments, None
        umask = int(re.search(r"Umask:\s*(\d+)", Path("/proc/self/status").read_text())[1], 8)
        request = [python, arguments, cwd, env, list(files), umask, start_new_session]
        self.link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.link.connect(str(template))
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
