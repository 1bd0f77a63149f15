"""File events. They only speed up what a scan would find, so a lost one costs only time."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterable
from pathlib import Path

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver

from trtd.base.logs import log

# Unfiltered, our own reads would be events.
_CHANGES: list[type[events.FileSystemEvent]] = [
    *(events.FileCreatedEvent, events.FileModifiedEvent, events.FileClosedEvent),
    *(events.FileAttribEvent, events.FileMovedEvent, events.FileDeletedEvent),
    *(events.DirCreatedEvent, events.DirAttribEvent, events.DirMovedEvent, events.DirDeletedEvent),
    events.EventsLostEvent,
]
_ARRIVALS = (events.FileCreatedEvent, events.FileMovedEvent, events.FileClosedEvent)


class Watcher(events.FileSystemEventHandler):
    def __init__(self, on_event: Callable[[str | None], object]) -> None:
        """`on_event` is called from another thread, with the path of any file that has arrived."""
        self.problem: str | None = None
        self._on_event = on_event
        self._observer: BaseObserver | None = None
        self._watched: dict[str, tuple[int, int]] = {}

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        arrived = event.dest_path or event.src_path
        self._on_event(os.fsdecode(arrived) if isinstance(event, _ARRIVALS) else None)

    def watch(self, roots: Iterable[Path]) -> None:
        """Call now and then: no event tells of a root that was replaced or mounted over."""
        present = {}
        for root in map(os.path.realpath, roots):
            with contextlib.suppress(OSError):
                if stat.S_ISDIR((found := os.stat(root)).st_mode):
                    present[root] = (found.st_dev, found.st_ino)
        if present == self._watched and self._is_healthy():
            return
        self.stop()
        self._observer, self._watched = Observer(), present
        try:
            self._observer.start()
            for root in present:
                self._observer.schedule(self, root, recursive=True, event_filter=_CHANGES)
            self.problem = None
        except Exception as error:  # Even RecursionError, from folders nested deeply enough.
            problem = f"File events are off ({error}), so changes wait for the next rescan."
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EMFILE):
                problem += " Raise fs.inotify.max_user_watches and max_user_instances."
            if problem != self.problem:
                log.warning(problem)
            self.problem = problem

    def stop(self) -> None:
        if self._observer and self._observer.is_alive():
            self._observer.stop()
            self._observer.join()
        self._observer = None

    def _is_healthy(self) -> bool:
        if self.problem or not self._observer or not self._observer.is_alive():
            return False
        return all(emitter.is_alive() for emitter in self._observer.emitters)
