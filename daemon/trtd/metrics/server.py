"""A small HTTP server on threads of its own, so that it still answers when the daemon is stuck."""

import asyncio
import gzip
import socket
import sys
import threading
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import CancelledError
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, NamedTuple, TypeVar
from urllib.parse import parse_qs

from trtd.base.logs import log
from trtd.config.metrics import Address

MOST_CLIENTS = 32
CLIENT_TIMEOUT = 10.0
PAGE_TIMEOUT = 5.0  # Under Prometheus's default time-out, so that it gets an answer.
# Plain text to a person, and the name of its format to Prometheus.
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'",
}


class Content(NamedTuple):
    body: bytes
    type: str = CONTENT_TYPE


Query = Mapping[str, Sequence[str]]
Page = Callable[[Query], Content]
T = TypeVar("T")


class PageUnavailable(Exception):
    """Raised by a page, with the reason to give the client."""

    def __init__(self, reason: str, status: HTTPStatus = HTTPStatus.SERVICE_UNAVAILABLE) -> None:
        super().__init__(reason)
        self.status = status


def through_loop(make: Callable[[Query], Coroutine[Any, Any, T]]) -> Callable[[Query], T]:
    """A page, or its facts, asked for on a server thread and made in the event loop."""
    loop = asyncio.get_running_loop()

    def page(query: Query) -> T:
        answer = asyncio.run_coroutine_threadsafe(make(query), loop)
        try:
            return answer.result(PAGE_TIMEOUT)
        except CancelledError:
            raise PageUnavailable("trtd is stopping.") from None
        except TimeoutError:
            answer.cancel()
            raise PageUnavailable(
                f"The reconcile loop gave no answer in {PAGE_TIMEOUT:.0f}s. If it stays stuck, "
                "look for a file system that hangs, and restart trtd."
            ) from None

    return page


class Server(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = MOST_CLIENTS

    def __init__(self, address: Address, pages: Mapping[str, Page]) -> None:
        self.address = address
        self.pages = pages
        self._clients: set[object] = set()
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        super().__init__(address, _Handler)
        threading.Thread(target=self.serve_forever, args=[None], daemon=True).start()

    def stop(self) -> None:
        # Wakes the accepting thread, which would otherwise have to poll for this all day.
        self.socket.shutdown(socket.SHUT_RDWR)
        self.shutdown()
        self.server_close()

    def verify_request(self, request: object, client_address: object) -> bool:
        """Idle connections must not use up the descriptors that builds need."""
        self._clients.add(request)
        return len(self._clients) <= MOST_CLIENTS

    def close_request(self, request: socket.socket | tuple[bytes, socket.socket]) -> None:
        self._clients.discard(request)
        super().close_request(request)

    def handle_error(self, request: object, client_address: object) -> None:
        if not isinstance(sys.exception(), ConnectionError):
            log.exception("a request for metrics failed")


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = CLIENT_TIMEOUT

    def do_GET(self) -> None:
        status, (body, kind) = self._page()
        self.send_response_only(status)
        if kind == "application/json" and "gzip" in self.headers.get("Accept-Encoding", ""):
            body = gzip.compress(body, compresslevel=1)  # A phone asks for it every two seconds.
            self.send_header("Content-Encoding", "gzip")
        for name, value in _HEADERS.items():
            self.send_header(name, value)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: object) -> None:
        """Scrapes and bad requests are not worth logging."""

    def _page(self) -> tuple[HTTPStatus, Content]:
        # The request was read as Latin-1, and curl sends a name's UTF-8 as it is.
        path, _, query = self.path.encode("latin-1").decode(errors="replace").partition("?")
        if not (page := self.server.pages.get(path)):
            paths = " or ".join(path for path in self.server.pages if "." not in path)
            return HTTPStatus.NOT_FOUND, Content(f"Try {paths}.\n".encode())
        try:
            return HTTPStatus.OK, page(parse_qs(query, keep_blank_values=True))
        except PageUnavailable as error:
            return error.status, Content(f"{error}\n".encode())
