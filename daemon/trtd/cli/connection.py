"""How commands ask the daemon: they wait for one that is starting, and never without end."""

import math
import time
from typing import TypeVar

from msgspec import structs

from trtd.base.errors import ConfigError, NoDaemon
from trtd.config.schema import Config
from trtd.control.client import NoAnswer, NotListening, ask
from trtd.control.messages import Request, Selection, Status
from trtd.status.location import locate, located
from trtd.status.report import Report
from trtd.status.selection import named_by_config
from trtd.store.layout import Layout
from trtd.store.locks import is_running

T = TypeVar("T")

POLL = 0.05
# For a daemon that was started a moment ago to load its modules and take its locks.
START_GRACE = 4.0
# For a command that has no time-out of its own.
LONGEST_SILENCE = 30.0
# However little time is left, a daemon gets this long to show that it is there.
SHORTEST_SILENCE = 1.0


def deadline_after(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


def ask_daemon(
    config: Config,
    request: Request,
    answer: type[T],
    deadline: float = math.inf,
    at_least: float = SHORTEST_SILENCE,
) -> T:
    """A daemon that answers pings gets `at_least` seconds, even if that is past the deadline."""
    began = time.monotonic()
    if isinstance(typed := getattr(request, "selection", None), Selection):
        named = Selection(named_by_config(typed.selectors, config), typed.target)
        request = structs.replace(request, selection=named)
    while True:
        left = deadline - (now := time.monotonic())
        silence = LONGEST_SILENCE if left == math.inf else max(left, SHORTEST_SILENCE)
        try:
            return ask(config.state_dir, request, answer, max(left, at_least), silence)
        except NotListening:
            # It has its locks a moment before its socket, and it replaces a deleted socket.
            if not is_running(Layout.of(config)):
                raise
            if now >= min(deadline, began + LONGEST_SILENCE):
                raise NoAnswer(
                    f"Timed out: trtd is running on {config.engines_dir}, but has no socket in "
                    f"{config.state_dir}. Check that this is its state_dir, and see its log."
                ) from None
        time.sleep(POLL)


def poll_daemon(config: Config, request: Status, deadline: float, grace: float) -> Report:
    """If the daemon has ended, another has `grace` seconds to take its place."""
    ends_at = math.inf
    while True:
        try:
            return ask_daemon(config, request, Report, deadline)
        except NoDaemon:
            ends_at = min(ends_at, deadline, time.monotonic() + grace)
            if time.monotonic() >= ends_at:
                raise
        time.sleep(POLL)


def locate_starting(config_file: str | None, engines: str | None, deadline: float) -> Config:
    """Gives a daemon time to start. One that has only flags cannot be located until it has."""
    ends_at = min(deadline, time.monotonic() + START_GRACE)
    while time.monotonic() < ends_at:
        try:
            if is_running(Layout.of(locate(config_file, engines, warn=False))):
                break
        except ConfigError:
            if located(config_file, engines).file:
                raise
        time.sleep(POLL)
    return locate(config_file, engines)
