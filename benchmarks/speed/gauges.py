"""Clocks and meters that watch trtd from outside, and cost it next to nothing."""

import contextlib
import ctypes
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.harness.site import Site

PATIENCE = 600.0
POLL = 0.002
_IN_ACCESS = 1
_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def seconds_of(command: list, site: Site) -> float:
    """The whole process, from its start to its exit."""
    began = time.perf_counter()
    done = subprocess.run(command, cwd=site.root, env=site.env, capture_output=True)
    ended = time.perf_counter()
    assert done.returncode == 0, done
    return ended - began


def seconds_on_every_core(commands: Iterable[list], site: Site) -> float:
    began = time.perf_counter()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda command: seconds_of(command, site), commands))
    return time.perf_counter() - began


def seconds_until(condition: Callable[[], object], began: float, poll: float = POLL) -> float:
    while not condition():
        assert time.perf_counter() < began + PATIENCE, "gave up waiting"
        time.sleep(poll)
    return time.perf_counter() - began


def peak_memory_of(command: list, site: Site) -> float:
    """Of the largest process under the command. A small launcher keeps our own size out of it."""
    launcher = [sys.executable, "-c", _PEAK, *command]
    done = subprocess.run(launcher, cwd=site.root, env=site.env, capture_output=True)
    assert done.returncode == 0, done
    return int(done.stdout) * 1024


def memory(pid: int, field: str = "VmRSS") -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


def reset_peak_memory(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def processor_seconds(pid: int) -> float:
    """With those of the children that it has waited for."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def reads_in(folder: Path) -> Iterator[set[bytes]]:
    """After the block, the names of the files that any process has read a byte of."""
    libc, names = ctypes.CDLL(None), set()
    with open(libc.inotify_init1(os.O_NONBLOCK), "rb", buffering=0) as events:
        assert libc.inotify_add_watch(events.fileno(), bytes(folder), _IN_ACCESS) >= 0
        yield names
        while chunk := events.read(1 << 20):
            names.update(re.findall(rb"[\w-]+\.onnx", chunk))


def published(site: Site, slot: str) -> str | None:
    with contextlib.suppress(FileNotFoundError):
        return os.readlink(site.link(slot))
    return None


def rename_in(site: Site, files: dict[str, Path], slots: Sequence[str] = ()) -> float:
    """Seconds from renaming models in, by name, until each one's slot has a new entry."""
    before = {name: published(site, name) for name in slots or files}
    began = time.perf_counter()
    for name, path in files.items():
        path.replace(site.models / f"{name}.onnx")
    return seconds_until_published(site, before, began)


def seconds_until_published(site: Site, before: dict[str, str | None], began: float) -> float:
    """It looks at one slot at a time, since looking at all of them would slow the builds."""
    for slot, entry in before.items():
        seconds_until(lambda slot=slot, entry=entry: published(site, slot) != entry, began)
    return time.perf_counter() - began
