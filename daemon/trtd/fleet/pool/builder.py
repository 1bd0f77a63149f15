"""Carries out one build request, through the same pipeline as a host's own builds."""

import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trtd.backends.readings import Target
from trtd.base import disk
from trtd.base.concurrency import in_thread
from trtd.base.errors import ModelError
from trtd.base.logs import log
from trtd.base.scratch import claimed_folder
from trtd.builds.environment import BuildEnvironment
from trtd.builds.job_status import JobStatus, Phase
from trtd.builds.runner import Job
from trtd.fleet import signatures, validation
from trtd.fleet.cache import SharedCache
from trtd.fleet.errors import FleetUnavailable, Unusable
from trtd.fleet.pool.messages import PoolBuildRequest, queues_of
from trtd.fleet.pool.sources import with_members
from trtd.fleet.specs import spec_for
from trtd.launcher.errors import Rejected
from trtd.launcher.folders import job_folder
from trtd.models.access import AllowedPaths, leads_out
from trtd.models.info import ModelInfo, read_info
from trtd.models.results import SourceFile, SourceModel
from trtd.recipes import passes
from trtd.store import eviction
from trtd.store.entries import Entry
from trtd.store.manifest import Manifest, StoredFile


@dataclass(frozen=True)
class Builder:
    environment: BuildEnvironment
    cache: SharedCache

    async def handle(self, request: PoolBuildRequest, status: JobStatus) -> None:
        """Leaves the entry in the remote. `Unusable` means that this builder cannot supply it."""
        try:
            await self._supply(request, status)
        except (Rejected, Unusable):  # After any other fault, the job goes to another builder.
            await self._delete_samples(request)
            raise
        await self._delete_samples(request)

    async def _delete_samples(self, request: PoolBuildRequest) -> None:
        """Each host deletes its own copy too, but it may be gone for good."""
        if request.samples:
            with contextlib.suppress(FleetUnavailable):
                await self.cache.delete_samples(request.samples_folder)

    async def _supply(self, request: PoolBuildRequest, status: JobStatus) -> None:
        await self.environment.prober.probe_if_changed()
        target = self._target_for(request)
        if request.reuse == "any" and await self._is_in_the_remote(request):
            return
        entry = await in_thread(self.environment.entries.newest_intact, request.key)
        if entry and not signatures.may_send(self.environment.entries, entry, self.cache.keyring):
            entry = None
        if not entry or request.reuse == "none" or not _will_do(entry.manifest, request):
            await in_thread(self._evict)
            entry = await self._build(request, target, status)
        if reason := validation.why_unshared(entry.manifest):
            raise Unusable(f"its engine is not fit to share: {reason}")
        status.report("uploading")
        await self.cache.upload(entry)
        log.info("uploaded", model=request.label, key=request.key[:12])

    def _target_for(self, request: PoolBuildRequest) -> Target:
        recipe, prober = request.recipe, self.environment.prober
        if recipe.key != request.key:
            raise Unusable("its trtd reads the recipe differently. Give it the hosts' version")
        if mismatch := passes.mismatch(recipe, prober.converters):
            raise Unusable(f"it converts with {mismatch}. Install that version")
        for target in prober.targets.values():
            is_ours = target.library and target.library.backend == recipe.backend
            if is_ours and request.queue in queues_of(target):
                return target
        raise Unusable(
            f"it has no target with the recipe's GPU and {recipe.backend} {recipe.library}"
        )

    async def _is_in_the_remote(self, request: PoolBuildRequest) -> bool:
        """As it is when the hosts gave up waiting, and built it themselves."""
        manifest = await self.cache.valid_manifest(request.key)
        return manifest is not None and _will_do(manifest, request)

    async def _build(self, request: PoolBuildRequest, target: Target, status: JobStatus) -> Entry:
        recipe, label = request.recipe, request.label
        async with job_folder(self.environment.layout.jobs) as folder:
            status.report("fetching the model")
            model = await self._fetch_model(request, folder)
            plugins, proof = self.environment.prober.plugins, request.proof
            spec = spec_for(recipe, label, model, target, plugins, proof.data, proof.min_cosine)
            status.report(Phase.QUEUED)
            return await self.environment.pipeline.build(
                Job(spec, status, request.retune),
                lambda: log.info("building", model=label, key=request.key[:12]),
            )

    async def _fetch_model(self, request: PoolBuildRequest, folder: Path) -> SourceModel:
        recipe = request.recipe
        wanted = [request.source(sha256) for sha256 in {recipe.model, *recipe.external.values()}]
        files = await _fetch(self.cache.download_source, folder, wanted)
        info = await in_thread(_info, folder / recipe.model)
        # The host has checked this too, but a builder does not trust its hosts.
        if info.external.keys() != recipe.external.keys() or any(map(leads_out, recipe.external)):
            raise Unusable("the model has external data outside its snapshot")
        external = {location: files[sha256] for location, sha256 in recipe.external.items()}
        data = {}
        if request.samples:
            copies = await self.cache.sample_copies(request.samples_folder)
            (samples := folder / "samples").mkdir()
            fetch = partial(_fetch, partial(self.cache.download_sample, copies), samples)
            for sha256, source in (await fetch(list(map(request.source, request.samples)))).items():
                is_set = sha256 in request.sets
                data[samples / sha256] = await with_members(source, fetch) if is_set else source
        return SourceModel(files[recipe.model], info, external, data, AllowedPaths((folder,)))

    def _evict(self) -> None:
        layout, limits = self.environment.layout, self.environment.prober.config.store
        stored = eviction.inventory(layout, self.environment.entries)
        with claimed_folder(layout.scratch) as trash:
            for entry in eviction.choose(stored, (), limits, time.time()).evict:
                eviction.take_out(layout, entry, trash)


async def _fetch(
    download: Callable[[StoredFile, Path], Awaitable[None]], folder: Path, wanted: list[StoredFile]
) -> dict[str, SourceFile]:
    if not all(validation.DIGEST.fullmatch(file.sha256) for file in wanted):
        raise Unusable("the recipe names a file by something other than its digest")
    validation.require_room((file.size for file in wanted), folder)
    files = {}
    for file in wanted:
        await download(file, path := folder / file.sha256)
        files[file.sha256] = SourceFile(str(path), disk.Stamp.of(path.stat()), file.sha256)
    return files


def _will_do(manifest: Manifest, request: PoolBuildRequest) -> bool:
    return validation.has_driver(manifest, request.driver) and not validation.why_unshared(manifest)


def _info(graph: Path) -> ModelInfo:
    try:
        with graph.open("rb") as file:
            return read_info(file)
    except ModelError as error:
        raise Rejected(str(error)) from None
