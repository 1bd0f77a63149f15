"""A stand-in for the Hugging Face hub, on loopback, with one repository."""

import hashlib
import http.server
import json
import threading
import time
from urllib.parse import unquote, urlsplit

from tests.harness.site import PATIENCE, sha256

URL = "hf://acme/models"


class Hub:
    def __init__(self):
        self.files, self.commit = {}, ""
        self.downloads = []
        self.token = None  # With one, the repository is private.
        self.broken = {}  # By name: the status to give, or the bytes to send instead.
        self.git_hash = None  # With one, files are outside LFS, and have Git's blob ids.
        self.limit = None  # With headers, it answers 429 to paths that hold `limited`.
        self.limited = ""
        self.moved_to = None  # The endpoint that files are redirected to.
        self.requests = []  # The time of each, and its Authorization header.
        self.open = threading.Event()  # While it is clear, a download stops half way.
        self.open.set()
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01]).start()

    def push(self, files):
        """A value is a model, bytes or text, or None to remove the file."""
        merged = (self.files | files).items()
        self.files = {name: _as_bytes(content) for name, content in merged if content is not None}
        self.commit = hashlib.sha1(repr(self.files).encode()).hexdigest()
        self.downloads.clear()

    def table(self, more=""):
        return f'[[sources]]\nname = "acme"\nurl = "{URL}"\nendpoint = "{self.endpoint}"\n{more}\n'

    def close(self):
        self.open.set()
        self._server.shutdown()
        self._server.server_close()


def _as_bytes(content):
    content = content.encode() if isinstance(content, str) else content
    return content if isinstance(content, bytes) else content.SerializeToString()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        given = self.headers.get("Authorization")
        name = path.partition(f"/resolve/{hub.commit}/")[2]
        hub.requests.append((time.monotonic(), given))
        if hub.limit and hub.limited in path:
            self._answer(429, b"", hub.limit)
        elif hub.moved_to and name:
            self._answer(307, b"", {"Location": hub.moved_to + self.path})
        elif hub.token and given != f"Bearer {hub.token}":
            self._answer(403, json.dumps({"error": f"{given} is not valid"}).encode())
        elif path == "/api/models/acme/models":
            siblings = [_sibling(*file, hub.git_hash) for file in hub.files.items()]
            listing = {"id": "acme/models", "sha": hub.commit, "siblings": siblings}
            self._answer(200, json.dumps(listing).encode())
        elif "/revision/" in path:
            self._answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif name not in hub.files:
            self._answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif isinstance(content := hub.broken.get(name, hub.files[name]), int):
            self._answer(content, b"")
        else:
            hub.downloads += [name] * (self.command == "GET")
            headers = {"X-Repo-Commit": hub.commit, "ETag": f'"{sha256(hub.files[name])}"'}
            self._answer(200, content, headers, hub.open)

    do_HEAD = do_GET

    def _answer(self, status, body, headers=None, gate=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2])
            if gate:
                gate.wait(PATIENCE)
            self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *arguments):
        pass


def _sibling(name, content, git_hash):
    if git_hash:
        blob = hashlib.new(git_hash, b"blob %d\0%b" % (len(content), content))
        return {"rfilename": name, "size": len(content), "blobId": blob.hexdigest()}
    lfs = {"sha256": sha256(content), "size": len(content), "pointerSize": 1}
    return {"rfilename": name, "size": len(content), "blobId": "0" * 40, "lfs": lfs}
