"""Answers commands on a socket that only the daemon's user and group can reach."""

import asyncio
import contextlib
import os
import select
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path

import msgspec

from trtd.base import disk
from trtd.base.errors import TrtdError, describe
from trtd.base.logs import log
from trtd.control.messages import (
    LARGEST_REQUEST,
    SOCKET,
    VERSION,
    Command,
    Ping,
    Reply,
    Request,
    Status,
    socket_address,
)

REQUEST_TIMEOUT = 10.0
_OTHER_VERSION = (
    "The daemon runs another version of trtd than this command or client. After an upgrade, "
    "restart the daemon. Otherwise, install the daemon's version here."
)


class ControlServer:
    def __init__(self, state_dir: Path, handle: Callable[[Request], Awaitable[object]]) -> None:
        self._state_dir = state_dir
        self._handle = handle
        self._server: asyncio.Server | None = None
        self._bound: tuple[int, int] | None = None
        self._conversations: set[asyncio.Task[None]] = set()

    @property
    def is_reachable(self) -> bool:
        """False once the socket's file has been deleted, moved or replaced."""
        return bool(self._bound) and self._bound == disk.identity(self._state_dir / SOCKET)

    async def listen(self) -> None:
        """The caller holds the locks, so any socket that is in the way is a dead daemon's."""
        self._stop_listening()
        (self._state_dir / SOCKET).unlink(missing_ok=True)
        with contextlib.ExitStack() as on_failure, socket_address(self._state_dir) as address:
            listener = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(address)
            os.chmod(address, 0o660)  # Nobody can connect before `listen`.
            self._bound = disk.identity(address)
            on_failure.pop_all()
        self._server = await asyncio.start_unix_server(
            self._accept, sock=listener, limit=LARGEST_REQUEST, backlog=1024
        )

    async def close(self) -> None:
        self._stop_listening()
        for conversation in self._conversations:
            conversation.cancel()
        await asyncio.gather(*self._conversations, return_exceptions=True)

    def _stop_listening(self) -> None:
        if self.is_reachable:  # Otherwise it may be another daemon's.
            with contextlib.suppress(OSError):
                (self._state_dir / SOCKET).unlink()
        if self._server:
            self._server.close()
        self._server = self._bound = None

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        conversation = asyncio.create_task(self._converse(reader, writer))
        self._conversations.add(conversation)
        conversation.add_done_callback(self._conversations.discard)

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            writer.write(msgspec.json.encode(await self._answer(reader, writer)) + b"\n")
            await writer.drain()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> Reply:
        try:
            async with asyncio.timeout(REQUEST_TIMEOUT):
                request = _request_in(await reader.readline())
        except (ValueError, TimeoutError):
            return Reply(error="The command is over 1 MiB, or did not arrive whole.", exit_code=2)
        if request is None:
            return Reply(error=_OTHER_VERSION, exit_code=2)
        # A command that timed out while the daemon was stopped must not take effect now.
        if isinstance(request, Ping) or _has_hung_up(writer):
            return Reply()
        try:
            return Reply(msgspec.Raw(msgspec.json.encode(await self._handle(request))))
        except TrtdError as error:
            return Reply(error=str(error), exit_code=error.exit_code)
        except OSError as error:
            return Reply(error=f"The daemon could not do that. {describe(error)}", exit_code=1)
        except Exception as error:
            log.exception("a command failed")
            return Reply(error=f"The daemon failed on {error!r}. Its log has more.", exit_code=1)


def _request_in(line: bytes) -> Request | Ping | None:
    """None if another version of trtd sent it."""
    with contextlib.suppress(msgspec.DecodeError):
        sent: Command | Status | Ping = msgspec.json.decode(line, type=Command | Status | Ping)
        if not isinstance(sent, Command):
            return sent
        if sent.version == VERSION:
            request: Request = msgspec.json.decode(sent.request, type=Request)
            return request
    return None


def _has_hung_up(writer: asyncio.StreamWriter) -> bool:
    if writer.is_closing():
        return True
    poller = select.poll()
    poller.register(writer.get_extra_info("socket"), select.POLLHUP)
    return bool(poller.poll(0))
