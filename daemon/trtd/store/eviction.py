"""Keeps the store within its size and its disk: least recently used first."""

import contextlib
import os
import shutil
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from trtd.base import runtime_cache, scratch
from trtd.base.scratch import fresh_name
from trtd.config.schema import Storage
from trtd.store import slots
from trtd.store.entries import Entries, files_beside
from trtd.store.layout import Layout
from trtd.store.locks import Locks
from trtd.store.records import Records
from trtd.store.sources import Sources

# Room for records, the report and a worker's own files.
SPARE = 1 << 20
# A build stores a converted graph and an engine. Its job's folder holds a copy of the model, and
# of the converted graph.
_STORED_COPIES, _JOB_COPIES = 2, 2


class StoredEntry(NamedTuple):
    id: str
    size: int
    used_at: float
    is_source: bool = False  # A kept model or its samples. Its `id` is its name in `Sources`.


class EvictionPlan(NamedTuple):
    evict: list[StoredEntry]
    try_again_at: float | None  # When the grace period of an entry that should go ends.


def inventory(layout: Layout, entries: Entries) -> list[StoredEntry]:
    found = []
    for key in os.listdir(layout.entries):
        for id in entries.ids(key):
            caches = files_beside(layout.entries / id, runtime_cache.SUFFIX)
            with contextlib.suppress(FileNotFoundError), os.scandir(layout.entries / id) as files:
                size = sum(file.stat().st_size for file in (*files, *caches))
                found.append(StoredEntry(id, size, (layout.entries / id).stat().st_mtime))
    return found


def kept_sources(sources: Sources) -> list[StoredEntry]:
    found = []
    for name in filter(sources.has, sources.names()):
        with contextlib.suppress(FileNotFoundError):
            used_at = (sources.folder / name).stat().st_mtime
            found.append(StoredEntry(name, sources.size(name), used_at, is_source=True))
    return found


def sweep(layout: Layout) -> None:
    """Remove what a crash left of an eviction or a commit: stray verdicts, and empty keys."""
    Sources(layout).sweep()
    for key in filter(Path.is_dir, layout.entries.iterdir()):
        names = os.listdir(key)
        strays = [name for name in names if name.partition(".")[0] not in names]
        with contextlib.suppress(OSError):
            for name in strays:
                (key / name).unlink()
            if strays == names:
                key.rmdir()


def restart_future_graces(stored: list[StoredEntry], entries: Entries, now: float) -> None:
    """After the clock is set back, these would otherwise stay until it had caught up."""
    for entry in stored:
        if entry.used_at > now:
            entries.touch(entry.id)


def largest(stored: list[StoredEntry]) -> int:
    return max((entry.size for entry in stored), default=0)


def shortfall(layout: Layout, to_build: int, largest_entry: int) -> int:
    """The bytes that the disk lacks for a build of that size, or for one more entry."""
    is_shared = layout.entries.stat().st_dev == layout.jobs.stat().st_dev
    wanted = max(to_build * (_STORED_COPIES + _JOB_COPIES * is_shared), largest_entry) + SPARE
    usage = shutil.disk_usage(layout.entries)
    # Some network file systems say that they have no size.
    return max(0, wanted - usage.free) if usage.total else 0


def has_room_after(layout: Layout, added: int, model_size: int) -> bool:
    """Whether another build of that size would still fit."""
    usage = shutil.disk_usage(layout.entries)
    return not usage.total or usage.free - added >= model_size * _STORED_COPIES


def choose(
    stored: list[StoredEntry],
    kept: Collection[str],
    limits: Storage,
    now: float,
    shortfall: int = 0,
    steady_since: float = 0.0,
) -> EvictionPlan:
    """No grace is taken to have begun before `steady_since`, when the clock last jumped."""
    size = sum(entry.size for entry in stored)
    most = min(limits.max_size, size - shortfall)
    evict: list[StoredEntry] = []
    for entry in sorted(stored, key=lambda entry: (entry.used_at, entry.is_source)):
        if size <= most:
            break
        if entry.id in kept:
            continue
        if now < (used_at := max(entry.used_at, steady_since)) + limits.grace:
            return EvictionPlan(evict, min(used_at, now) + limits.grace)
        evict.append(entry)
        size -= entry.size
    return EvictionPlan(evict, None)


def take_out(layout: Layout, entry: StoredEntry, trash: Path) -> bool:
    """Move an entry away in one step, so that half of one is never found. False if used since."""
    folder = layout.entries / entry.id
    try:
        if folder.stat().st_mtime != entry.used_at:
            return False
        folder.rename(fresh_name(trash))
    except FileNotFoundError:
        return False
    for verdict in files_beside(folder):
        verdict.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # The key has other entries.
        folder.parent.rmdir()
    return True


def trim(layout: Layout, limits: Storage, keys: Collection[str], model_size: int = 0) -> None:
    """Keeps the entries of `keys`, and makes room to build a model of that size.

    A daemon does this itself, and a store that is read-only is left as it is.
    """
    locks, entries = Locks(layout, "once", is_visible=False), Entries(layout)
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
        stack.callback(locks.release)
        if locks.acquire():
            return
        stored = inventory(layout, entries)
        restart_future_graces(stored, entries, time.time())
        kept = {
            *slots.published(layout).values(),
            *(record.pin for record in Records(layout).slots().values() if record.pin),
            *(id for key in keys for id in entries.ids(key)),
        }
        lack = shortfall(layout, model_size, largest(stored))
        sources = kept_sources(Sources(layout))  # Only a daemon knows which of them may go.
        kept.update(source.id for source in sources)
        for entry in choose([*stored, *sources], kept, limits, time.time(), lack).evict:
            take_out(layout, entry, layout.scratch)
        scratch.sweep(layout.scratch, files=False)


def remove_leftovers(layout: Layout) -> None:
    """Remove the folders of commands that were killed. Safe beside any that still run."""
    for folder in (layout.scratch, layout.jobs):
        with contextlib.suppress(OSError):
            scratch.sweep(folder, files=False)
