"""A folder in a bucket. It has no commits, so a second listing shows that nothing has changed."""

import asyncio
import contextlib
import hashlib
import os
from collections.abc import Callable, Collection, Coroutine, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from trtd.config.fleet import Remote
from trtd.fleet.bucket import Bucket, BucketUnavailable, Listed
from trtd.sources.origin import Changed, RemoteFile, SourceError

T = TypeVar("T")

_PROVIDERS = {"s3": "AWS", "gs": "GOOGLE", "az": "AZURE"}
_TRUE = ("1", "true", "on", "yes", "y")  # As obstore reads a variable.


class BucketFolder:
    def __init__(self, url: str, endpoint: str | None) -> None:
        unsigned = os.environ.get(f"{_PROVIDERS[url.partition(':')[0].lower()]}_SKIP_SIGNATURE", "")
        self.has_credentials = unsigned.lower() not in _TRUE
        self._remote = Remote(url, endpoint)
        self._bucket: Bucket | None = None
        self._files: dict[str, Listed] = {}

    def list(self) -> Collection[str]:
        self._files = {item.name: item for item in self._run(lambda bucket: bucket.list())}
        return self._files.keys()

    def describe(self, name: str) -> RemoteFile:
        item = self._files[name]
        return RemoteFile(item.etag or str(item.modified), item.size)

    def download(self, name: str, path: Path, on_bytes: Callable[[int], None]) -> None:
        async def receive(bucket: Bucket) -> None:
            async with contextlib.aclosing(bucket.read(name, self._files[name].etag)) as chunks:
                async for chunk in chunks:
                    sink.write(chunk)
                    on_bytes(sink.tell())

        with path.open("xb") as sink:
            try:
                self._run(receive)
            except FileNotFoundError:
                raise Changed from None

    def revision(self, files: Mapping[str, RemoteFile]) -> str:
        listed = self.list()
        if any(name not in listed or self.describe(name) != file for name, file in files.items()):
            raise Changed
        return hashlib.sha256(msgspec.json.encode(sorted(files.items()))).hexdigest()[:40]

    def _run(self, work: Callable[[Bucket], Coroutine[Any, Any, T]]) -> T:
        try:
            self._bucket = self._bucket or Bucket(self._remote)
            return asyncio.run(work(self._bucket))
        except BucketUnavailable as error:
            cure = error.cure or "Check the server, the url and the credentials"
            raise SourceError(f"its bucket cannot be read ({error.cause}). {cure}.") from None
