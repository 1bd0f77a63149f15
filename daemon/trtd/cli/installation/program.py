"""Finds this trtd's command, and checks that the service could run it."""

import importlib.util
import os
import re
import stat
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import click

import trtd
from trtd.base.errors import TrtdError

# By the unit's ProtectHome and PrivateTmp.
HIDDEN = tuple(map(Path, ("/home", "/root", "/run/user", "/tmp", "/var/tmp")))

_HINT = """Install trtd for the whole host, with a Python 3.11 or later from outside any home:
    sudo /usr/bin/python3 -m venv /opt/trtd
    sudo /opt/trtd/bin/pip install WHEEL_OR_CHECKOUT
    sudo /opt/trtd/bin/trtd install"""


def runnable_program() -> Path:
    program = Path(sysconfig.get_path("scripts"), "trtd")
    if not program.is_file():
        raise TrtdError(f"The service would run {program}, which does not exist. {_HINT}")
    if not importlib.util.find_spec("onnx"):
        raise TrtdError(f"{program} is the light install, which builds nothing. {_HINT}")
    if not re.fullmatch(r"[\w/.+@-]+", str(program)):
        raise TrtdError(f'The path "{program}" has spaces or signs that break a unit. {_HINT}')
    # Check one library too: pip may have run under another umask than venv did.
    needs = (str(program), sys.executable, os.__file__, trtd.__file__, click.__file__)
    for path in map(Path, needs):
        for step in _way_to(path):
            _check(step, path)
    return program


def _way_to(path: Path) -> Iterator[Path]:
    """Every folder and link that the kernel passes to open `path`, and then `path`."""
    for step in (*reversed(path.parents), path):
        if step.is_symlink():
            yield from _way_to(step.parent / step.readlink())
        yield step


def _check(step: Path, needed: Path) -> None:
    real = step.resolve()
    if real in HIDDEN:
        raise TrtdError(f"The service needs {needed}, and cannot see into {real}. {_HINT}")
    mode = real.stat().st_mode
    if not mode & (stat.S_IXOTH if stat.S_ISDIR(mode) else stat.S_IROTH):
        in_venv = real.is_relative_to(sys.prefix)
        hint = f"chmod -R a+rX {sys.prefix}" if in_venv else f"chmod a+rX {real}"
        raise TrtdError(
            f"The service's user needs {needed}, and may not open {real}. Run: sudo {hint}"
        )
