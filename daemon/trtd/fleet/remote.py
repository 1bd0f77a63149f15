"""Downloads from and uploads to the configured remote, and keeps its warnings for `status`."""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import NamedTuple

from trtd.base.concurrency import in_thread
from trtd.base.errors import ConfigError
from trtd.base.logs import log
from trtd.builds.environment import BuildEnvironment
from trtd.builds.job_status import JobStatus, Phase
from trtd.builds.runner import Job
from trtd.config.fleet import Remote
from trtd.fleet import signatures
from trtd.fleet.cache import SharedCache
from trtd.fleet.errors import (
    REMOTE,
    FleetUnavailable,
    FleetWarnings,
    Untrusted,
    Unusable,
    untrusted,
)
from trtd.fleet.signatures import Keyring
from trtd.fleet.validation import has_driver, why_unshared
from trtd.launcher.errors import Crashed, Rejected, TryLater
from trtd.launcher.folders import job_folder
from trtd.recipes.recipe import fingerprint
from trtd.store.entries import Entry, Verdict
from trtd.store.manifest import Manifest

LOOKUPS_AT_ONCE = 32
DOWNLOADS_AT_ONCE = 8


class Download(NamedTuple):
    manifest: Manifest
    folder: Path


class RemoteClient:
    def __init__(self, remote: Remote, builds: BuildEnvironment, warnings: FleetWarnings) -> None:
        self.remote = remote
        self._layout, self._entries, self._pipeline = builds.layout, builds.entries, builds.pipeline
        self._warnings = warnings
        self._cache: SharedCache | None = None
        self._lookups = asyncio.Semaphore(LOOKUPS_AT_ONCE)
        self._downloads = asyncio.Semaphore(DOWNLOADS_AT_ONCE)
        self.keyring = Keyring(remote)
        self.name = f"remote-{fingerprint(Remote(remote.url, remote.endpoint))[:16]}"
        self._replacement = f"{self.name}-replacement"
        self._not_pending: set[str] = set()

    @property
    def _receipt(self) -> str:
        """Kept beside each entry that this remote has, so a restart knows what is left to upload.

        A new signing key makes every entry pending again.
        """
        if signer := self.keyring.public_key:
            return f"{self.name}-{hashlib.sha256(signer.encode()).hexdigest()[:16]}"
        return self.name

    @contextlib.asynccontextmanager
    async def cache(self) -> AsyncIterator[SharedCache]:
        try:
            self._cache = self._cache or await in_thread(SharedCache, self.remote, self.keyring)
            yield self._cache
        except FleetUnavailable as error:
            self._warnings.note(REMOTE, str(error))
            raise
        self._warnings.clear(REMOTE)

    async def download(
        self,
        job: Job,
        driver: str | None,
        stack: contextlib.AsyncExitStack,
        on_progress: Callable[[float], None],
    ) -> Download | None:
        """With `driver`, only an entry built with that one. Its files last as long as `stack`."""
        try:
            async with self._lookups, self.cache() as cache:
                manifest = await cache.manifest(job.spec.key)
            if not manifest or not has_driver(manifest, driver):
                return None
            async with self._downloads, self.cache() as cache:
                folder = await stack.enter_async_context(job_folder(self._layout.jobs)) / "entry"
                folder.mkdir()
                await cache.download(manifest, folder, on_progress)
                return Download(manifest, folder)
        except Untrusted as fault:
            self._warnings.note(
                untrusted(job.spec.key),
                f"The remote's entry for {job.spec.label} was not used: {fault}. "
                "Check who wrote it, and that hosts which upload have a trusted signing_key.",
            )
            return None
        except Unusable as fault:
            self._refuse(job, str(fault))
            return None
        except OSError as error:
            raise TryLater(f"cannot write the download: {error.strerror}") from None

    async def adopt(self, job: Job, download: Download) -> Entry | None:
        try:
            entry = await self._pipeline.adopt(job, download.folder, download.manifest)
        except (Rejected, Crashed) as fault:
            self._refuse(job, str(fault))
            return None
        log.info("fetched", model=job.spec.label, key=job.spec.key[:12], remote=self.remote.url)
        self._warnings.clear(job.spec.key)
        self._warnings.clear(untrusted(job.spec.key))
        await in_thread(signatures.note_arrival, self._entries, entry, self.keyring)
        await self._save_receipt(entry)
        return entry

    def note_slowness(self) -> None:
        self._warnings.note(
            REMOTE, f"The remote {self.remote.url} is slow, so a build started on this host."
        )

    async def mark_as_replacement(self, entry: Entry) -> None:
        """It was built because the remote's would not do, so its upload may overwrite that."""
        with contextlib.suppress(OSError):  # At worst the remote keeps what it has.
            await in_thread(self._entries.save_verdict, entry.id, self._replacement, Verdict())

    def is_pending(self, entry: Entry) -> bool:
        if not self.remote.is_writable or entry.id in self._not_pending:
            return False
        is_local = entry.manifest.recipe.partition or why_unshared(entry.manifest)
        with contextlib.suppress(OSError):  # The upload will meet that too, and report it.
            is_foreign = not signatures.may_send(self._entries, entry, self.keyring)
            if is_local or is_foreign or self._entries.verdict(entry.id, self._receipt):
                self._not_pending.add(entry.id)
        return entry.id not in self._not_pending

    async def share(self, entry: Entry) -> None:
        """Only a replacement overwrites: an old engine must not undo another host's rebuild.

        Hosts' clocks may differ, so `built_at` is not used.
        """
        key = entry.manifest.key
        if not isinstance(await in_thread(self._entries.verify_digests, entry), Entry):
            return
        replaces = key in self._warnings or bool(self._entries.verdict(entry.id, self._replacement))
        replaces = replaces and self.keyring.may_replace
        async with self.cache() as cache:
            # Asked in any case, since an upload takes minutes to give up on a silent remote.
            is_uploaded = not await cache.valid_manifest(key, entry.manifest) or replaces
            if is_uploaded:
                await cache.upload(entry)
                log.info("uploaded", key=key[:12], remote=self.remote.url)
        if is_uploaded or self.keyring.may_replace:
            self._warnings.clear(key)
        await self._save_receipt(entry)

    async def _save_receipt(self, entry: Entry) -> None:
        self._not_pending.add(entry.id)
        # At worst it is uploaded again after a restart.
        with contextlib.suppress(OSError, ConfigError):
            await in_thread(self._entries.save_verdict, entry.id, self._receipt, Verdict())

    def _refuse(self, job: Job, fault: str) -> None:
        self._warnings.note(
            job.spec.key,
            f"The remote's entry for {job.spec.label} was not used: {fault.rstrip('.')}. "
            "The next build that is uploaded replaces it.",
        )


class RemoteProgress:
    """What status says of a job while other hosts have it, and this host's queue does not."""

    def __init__(self, status: JobStatus, on_change: Callable[[], None]) -> None:
        self._status = status
        self._on_change = on_change

    def doing(self, phase: str, fraction: float | None = None) -> None:
        self._status.started_at = self._status.started_at or time.monotonic()
        self._show(phase, fraction, held_by=None)

    def queued(self, held_by: str | None = None) -> None:
        self._status.started_at = None
        self._show(Phase.QUEUED, None, held_by)

    def _show(self, phase: str, fraction: float | None, held_by: str | None) -> None:
        status = self._status
        changed = (phase, held_by) != (status.phase, status.held_by)
        status.held_by = held_by
        status.report(phase, fraction)
        if changed:
            self._on_change()
