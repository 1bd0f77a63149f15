"""A stand-in for Triton's load and unload routes, on loopback. It reads no plan.

Like Triton 2.51, it takes a name byte for byte, and decodes no escapes.
"""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class TritonRoutes:
    def __init__(self, repository):
        self.requests = []  # The verb, the model, and its newest version at the time.
        self.loaded = {}
        self.refusal = None
        self.answering = threading.Event()
        self.answering.set()
        self._repository = repository
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.routes = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02]).start()

    def answer(self, verb, name):
        newest, refusal = max(self._repository.versions(name), default=None), self.refusal
        self.requests.append((verb, name, newest))
        self.answering.wait()
        if verb == "load" and not newest:
            refusal = f"failed to load '{name}', failed to poll from model repository"
        if refusal:
            return 400, json.dumps({"error": refusal}).encode()
        self.loaded[name] = newest if verb == "load" else None
        return 200, b""

    def close(self):
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        path = self.path.encode("latin-1").decode()
        route = re.fullmatch(r"/v2/repository/models/([^/?]+)/(load|unload)", path)
        code, body = self.server.routes.answer(route[2], route[1]) if route else (404, b"")
        with contextlib.suppress(ConnectionError):
            self.send_response(code)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass
