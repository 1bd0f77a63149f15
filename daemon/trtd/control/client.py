"""Asks the running daemon something."""

import contextlib
import grp
import math
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from trtd.base.errors import ConfigError, NoDaemon, TrtdError
from trtd.control.messages import (
    LARGEST_REQUEST,
    VERSION,
    Command,
    Ping,
    Reply,
    Request,
    Status,
    socket_address,
)

T = TypeVar("T")

# A daemon that is at work on a long command still answers pings. One that is stopped does not.
PING_EVERY = 1.0
_CONNECT_POLL = 0.02
_SHORTEST_WAIT = 0.001  # A socket takes a time-out of 0 to mean "do not block".


class NotAllowed(TrtdError):
    pass


class NoAnswer(TrtdError):
    pass


class NotListening(NoDaemon):
    """The request was not sent, so it is safe to send again."""


def ask(
    state_dir: Path,
    request: Request,
    answer: type[T],
    timeout: float = math.inf,
    silence: float = math.inf,
) -> T:
    """Gives up after `timeout`, or once the daemon has not even answered a ping for `silence`."""
    line = msgspec.json.encode(request)
    if not isinstance(request, Status):
        line = msgspec.json.encode(Command(VERSION, msgspec.Raw(line)))
    line += b"\n"
    if len(line) > LARGEST_REQUEST:
        raise ConfigError(
            f"The command is {len(line)} bytes long, and the daemon's limit is 1 MiB. "
            "Name fewer models at once, or use a glob."
        )
    try:
        reply = msgspec.json.decode(_exchange(state_dir, line, timeout, silence), type=Reply)
    except PermissionError:
        raise NotAllowed(
            "Only trtd's own user and group may run this command. "
            f"Use sudo, or join {_group_of(state_dir)}."
        ) from None
    except TimeoutError:
        raise NoAnswer(
            "Timed out waiting for the daemon to answer. It is busy, stopped or stuck: see its log."
        ) from None
    except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
        raise NotListening(_no_daemon(state_dir)) from None
    except ConnectionError:
        raise NoDaemon(_no_daemon(state_dir)) from None
    if reply.error is not None:
        error = TrtdError(reply.error)
        error.exit_code = reply.exit_code
        raise error
    return msgspec.json.decode(reply.value, type=answer)


def _exchange(state_dir: Path, line: bytes, timeout: float, silence: float) -> bytes:
    heard_at, received = time.monotonic(), bytearray()
    deadline = heard_at + timeout

    def time_left() -> float:
        return max(min(deadline, heard_at + silence) - time.monotonic(), 0.0)

    with _connected(state_dir, time_left()) as connection:
        _limit(connection, time_left())
        connection.sendall(line)
        while not received.endswith(b"\n"):
            _limit(connection, time_left() if silence == math.inf else min(time_left(), PING_EVERY))
            try:
                if not (chunk := connection.recv(1 << 16)):
                    raise ConnectionResetError
                received += chunk
            except TimeoutError:
                if not time_left():
                    raise
                if _answers_ping(state_dir, min(time_left(), silence / 4)):
                    heard_at = time.monotonic()
    return bytes(received)


def _answers_ping(state_dir: Path, timeout: float) -> bool:
    try:
        return bool(_exchange(state_dir, msgspec.json.encode(Ping()) + b"\n", timeout, math.inf))
    except OSError:
        return False


@contextlib.contextmanager
def _connected(state_dir: Path, timeout: float) -> Iterator[socket.socket]:
    deadline = time.monotonic() + timeout
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        with socket_address(state_dir) as address:
            while True:
                with contextlib.suppress(BlockingIOError):  # The daemon's backlog is full.
                    connection.connect(address)
                    break
                if time.monotonic() >= deadline:
                    raise TimeoutError
                time.sleep(_CONNECT_POLL)
        yield connection


def _limit(connection: socket.socket, seconds: float) -> None:
    # Beyond a few centuries, a time-out overflows.
    connection.settimeout(None if seconds > 1e9 else max(seconds, _SHORTEST_WAIT))


def _no_daemon(state_dir: Path) -> str:
    return (
        f"No daemon is running on {state_dir}. "
        "Start one with `trtd run`, or with no configuration, `trtd run --models DIR`."
    )


def _group_of(folder: Path) -> str:
    try:
        return f'the group "{grp.getgrgid(folder.stat().st_gid).gr_name}"'
    except (OSError, KeyError):
        return f"the group that owns {folder}"
