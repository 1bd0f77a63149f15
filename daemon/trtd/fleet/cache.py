"""The shared cache: entries and model snapshots, as objects in the remote.

manifests/<key>.json    written last, so an entry is there whole or not at all
files/<sha256>          named by content, so two uploaders of one key cannot mix
sources/<sha256>        what builders build from
samples/<job>/<copy>/   calibration samples by <sha256>, see `pool.sources`
hosts/<name>.json       see `reports`
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trtd.base.concurrency import in_thread
from trtd.config.fleet import Remote
from trtd.fleet import validation
from trtd.fleet.errors import FleetUnavailable, Unusable
from trtd.fleet.signatures import Keyring
from trtd.fleet.validation import VerifyingWriter
from trtd.store.entries import Entry
from trtd.store.manifest import Manifest, StoredFile

if TYPE_CHECKING:
    from trtd.fleet.bucket import Bucket


def open_bucket(remote: Remote) -> "Bucket":
    """Loads obstore and the system's certificates, so call it in a thread."""
    from trtd.fleet.bucket import Bucket

    return Bucket(remote)


class SharedCache:
    def __init__(self, remote: Remote, keyring: Keyring | None = None) -> None:
        """Call it in a thread, as for `open_bucket`."""
        self.keyring = keyring or Keyring(remote)
        self._bucket = open_bucket(remote)
        self._is_known_to_exist = False

    async def check(self) -> None:
        await self._bucket.check()
        self._is_known_to_exist = True

    async def manifest(self, key: str) -> Manifest | None:
        content = await self._manifest_text(key)
        return None if content is None else self.keyring.decode(content, key)

    async def valid_manifest(self, key: str, ours: Manifest | None = None) -> Manifest | None:
        """An uploader treats as missing one that is invalid, or that it ought to sign."""
        try:
            if (content := await self._manifest_text(key)) is None:
                return None
            manifest = validation.read_manifest(content, key)
        except Unusable:
            return None
        return None if self.keyring.would_replace(content, manifest == ours) else manifest

    async def download(
        self, manifest: Manifest, folder: Path, on_progress: Callable[[float], None]
    ) -> None:
        sizes, done = [file.size for file in manifest.files.values()], 0
        validation.require_room(sizes, folder)

        def advance(count: int) -> None:
            nonlocal done
            done += count
            on_progress(done / max(sum(sizes), 1))

        for name, file in manifest.files.items():
            await self._receive("files", file, folder / name, advance)

    async def upload(self, entry: Entry) -> None:
        content = self.keyring.encode(entry.manifest)
        # Even files that are there already: this repairs a damaged one.
        for name, file in entry.manifest.files.items():
            await self._bucket.write(f"files/{file.sha256}", entry.folder / name, file.size)
        await self._bucket.write(f"manifests/{entry.manifest.key}.json", content, len(content))

    async def has_source(self, file: StoredFile) -> bool:
        try:
            return await self._bucket.size(f"sources/{file.sha256}") == file.size
        except FileNotFoundError:
            return False

    async def upload_source(self, file: StoredFile, path: Path) -> None:
        await self._bucket.write(f"sources/{file.sha256}", path, file.size)

    async def download_source(self, file: StoredFile, path: Path) -> None:
        try:
            await self._receive("sources", file, path, lambda _: None)
        except Unusable:
            # Hosts send only what is missing, so a damaged one would stay for ever.
            with contextlib.suppress(FileNotFoundError, FleetUnavailable):
                await self._bucket.delete(f"sources/{file.sha256}")
            raise

    async def upload_sample(self, copy: str, file: StoredFile, path: Path) -> None:
        await self._bucket.write(f"samples/{copy}/{file.sha256}", path, file.size)

    async def sample_copies(self, job: str) -> list[str]:
        """One for each host that waits for `job`. Some may be unfinished."""
        listed = await self._bucket.list(f"samples/{job}")
        counts = Counter(item.name.split("/")[2] for item in listed)
        return [f"{job}/{copy}" for copy, _ in counts.most_common()]

    async def download_sample(self, copies: Sequence[str], file: StoredFile, path: Path) -> None:
        """A host may delete its copy at any time."""
        for copy in copies:
            with contextlib.suppress(Unusable):
                return await self._receive(f"samples/{copy}", file, path, lambda _: None)
            await in_thread(path.unlink)
        raise Unusable("its samples are no longer in the remote, or are damaged")

    async def delete_samples(self, folder: str) -> None:
        """Of one copy, or of a whole job."""
        await self._bucket.delete_all(f"samples/{folder}")

    async def _manifest_text(self, key: str) -> bytes | None:
        try:
            name = f"manifests/{key}.json"
            return await self._bucket.read_small(name, validation.LARGEST_MANIFEST)
        except Unusable:
            raise Unusable("its manifest is too large") from None
        except FileNotFoundError:
            if not self._is_known_to_exist:
                await self.check()
            return None

    async def _receive(
        self, area: str, file: StoredFile, path: Path, advance: Callable[[int], None]
    ) -> None:
        with await in_thread(lambda: path.open("xb")) as sink:
            intake = VerifyingWriter(sink, path.name, file.size, file.sha256)
            chunks = self._bucket.read(f"{area}/{file.sha256}")
            try:
                async with contextlib.aclosing(chunks):
                    async for chunk in chunks:
                        await in_thread(intake.write, chunk)
                        advance(len(chunk))
            except FileNotFoundError:
                raise Unusable(f"{path.name} is missing") from None
            intake.finish()
