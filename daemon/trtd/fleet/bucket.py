"""Objects in the remote, through obstore: streamed, with time-outs and errors safe to show."""

import asyncio
import atexit
import contextlib
import re
import shutil
import sys
import threading
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import obstore
from obstore.exceptions import BaseError, InvalidPathError, PreconditionError
from obstore.store import ObjectStore, from_url

from trtd.base.concurrency import in_thread
from trtd.base.text import escape_controls
from trtd.config.fleet import Remote
from trtd.fleet.errors import FleetUnavailable, Unusable

ANSWER_TIMEOUT = 5.0
SLOW_ANSWER_TIMEOUT = 20.0
STALL_TIMEOUT = 60.0
_PAGE = 1000
_CHUNK = 2 << 20
_SMALLEST_PART = 5 << 20  # S3's limits.
_MOST_PARTS = 10_000
_PARTS_AT_ONCE = 4

# A provider's error can quote a key id or a signed URL, so only these parts of one are shown.
_SAFE_TO_SHOW = re.compile(
    r"(?<=status code: )\d{3} [A-Za-z ]+|(?<=<Code>)[A-Za-z.]+(?=</Code>)|Connection re\w+"
    r"|Permission denied|No such file or directory|No space left on device|Read-only file system"
    r"|dns error|timed out|InvalidCertificate|Account must be specified|(?<=/api/)token"
)
_WRONG_REGION = re.compile(
    r"incorrectly configured region|<Code>(PermanentRedirect|AuthorizationHeaderMalformed"
    r"|IllegalLocationConstraintException)<"
)
_INVALID_KEY = re.compile(r'Path "(.*?)"(?: contained empty|: Encountered illegal)', re.DOTALL)


class BucketUnavailable(FleetUnavailable):
    def __init__(self, url: str, cause: str, cure: str | None = None) -> None:
        advice = cure or "Check the server, [remote] and the credentials"
        super().__init__(f"The remote {url} cannot be used ({cause}). {advice}.")
        self.cause, self.cure = cause, cure


class Listed(NamedTuple):
    name: str
    size: int
    modified: float
    etag: str | None


class Bucket:
    """A missing object is a FileNotFoundError, and any other failure is `FleetUnavailable`."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        with self._errors(may_be_missing=False):
            self._store = _open(remote)

    async def check(self) -> None:
        """A missing bucket looks like a missing object to every request but a listing."""
        with self._errors(may_be_missing=False):
            async with asyncio.timeout(ANSWER_TIMEOUT):
                await obstore.list_with_delimiter_async(self._store, "nothing")

    async def size(self, name: str) -> int:
        with self._errors():
            async with asyncio.timeout(ANSWER_TIMEOUT):
                return (await obstore.head_async(self._store, name))["size"]

    async def read(self, name: str, etag: str | None = None) -> AsyncGenerator[bytes, None]:
        """With `etag`, an object that has changed counts as missing."""
        options: Any = {"if_match": etag} if etag else None
        with self._errors():
            async with asyncio.timeout(ANSWER_TIMEOUT):
                found = await obstore.get_async(self._store, name, options=options)
            chunks = found.stream(_CHUNK)
            while True:
                async with asyncio.timeout(STALL_TIMEOUT):
                    chunk = await anext(chunks, None)
                if chunk is None:
                    return
                yield chunk

    async def read_small(self, name: str, most: int) -> bytes:
        content = bytearray()
        async with contextlib.aclosing(self.read(name)) as chunks:
            async for chunk in chunks:
                content += chunk
                if len(content) > most:
                    raise Unusable(f"{name} is too large")
        return bytes(content)

    async def write_small(self, name: str, content: bytes) -> None:
        """It waits long, since a write that is given up may still land after a later one."""
        with self._errors(may_be_missing=False):
            async with asyncio.timeout(SLOW_ANSWER_TIMEOUT):
                await obstore.put_async(self._store, name, content)

    async def write(self, name: str, content: Path | bytes, size: int) -> None:
        part = max(_SMALLEST_PART, size // _MOST_PARTS + 1)
        with self._errors(may_be_missing=False):
            await obstore.put_async(
                self._store, name, content, chunk_size=part, max_concurrency=_PARTS_AT_ONCE
            )

    async def delete(self, name: str) -> None:
        with self._errors():
            async with asyncio.timeout(ANSWER_TIMEOUT):
                await obstore.delete_async(self._store, name)

    async def delete_all(self, folder: str) -> None:
        if root := self._remote.folder:
            # A listing leaves out unfinished uploads, and a deletion leaves the folders.
            with self._errors(may_be_missing=False):
                await in_thread(_remove_tree, root, root / folder)
            return
        names = [item.name for item in await self.list(folder)]
        for start in range(0, len(names), _PAGE):
            with contextlib.suppress(FileNotFoundError), self._errors():
                async with asyncio.timeout(SLOW_ANSWER_TIMEOUT):
                    await obstore.delete_async(self._store, names[start : start + _PAGE])

    async def list(self, folder: str | None = None) -> Sequence[Listed]:
        found: list[Listed] = []
        pages = obstore.list(self._store, folder, chunk_size=_PAGE)
        with self._errors(may_be_missing=False):
            while True:
                async with asyncio.timeout(SLOW_ANSWER_TIMEOUT):
                    page = await anext(pages, None)
                if page is None:
                    return found
                for item in page:
                    modified = item["last_modified"].timestamp()
                    found.append(Listed(item["path"], item["size"], modified, item["e_tag"]))

    @contextlib.contextmanager
    def _errors(self, may_be_missing: bool = True) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            if may_be_missing and isinstance(error, FileNotFoundError | PreconditionError):
                raise FileNotFoundError from None
            raise BucketUnavailable(self._remote.url, *_cause_and_cure(error)) from None


@atexit.register
def _await_native_threads() -> None:
    """One of obstore's may still be delivering a result. Finalising under it aborts the process."""
    known = {thread.ident for thread in threading.enumerate()}
    deadline = time.monotonic() + ANSWER_TIMEOUT
    while sys._current_frames().keys() - known and time.monotonic() < deadline:
        time.sleep(0.005)


def _remove_tree(root: Path, folder: Path) -> None:
    root.stat()  # A share that is gone still has the files.
    while folder.exists():
        with contextlib.suppress(FileNotFoundError):  # Another host is deleting it too.
            shutil.rmtree(folder)
    with contextlib.suppress(OSError):
        folder.parent.rmdir()


def _cause_and_cure(error: Exception) -> tuple[str, str | None]:
    if isinstance(error, InvalidPathError) and (key := _INVALID_KEY.search(str(error))):
        name = escape_controls(key[1][:1024]).replace("\n", "\\n")
        return f'the key "{name}" is not a plain path', "Rename or delete that object"
    if _WRONG_REGION.search(str(error)):
        return "it is in another region", "Set AWS_REGION to the bucket's region"
    return _cause(error), None


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer in time"
    found = dict.fromkeys(part.strip() for part in _SAFE_TO_SHOW.findall(str(error)))
    return "no credentials" if "token" in found else ", ".join(found) or type(error).__name__


def _open(remote: Remote) -> ObjectStore:
    if remote.url.startswith("file:"):
        return from_url(remote.url)
    # The default `timeout` covers a whole transfer, and would cut a large one short.
    client = {"timeout": timedelta(days=1), "read_timeout": timedelta(seconds=STALL_TIMEOUT)}
    options: dict[str, Any] = {"client_options": client, "retry_config": {"max_retries": 2}}
    if remote.endpoint:
        options["base_url" if remote.url.startswith("gs:") else "endpoint"] = remote.endpoint
        options["client_options"] = client | {"allow_http": remote.endpoint.startswith("http:")}
    store: ObjectStore = from_url(remote.url, **options)
    return store
