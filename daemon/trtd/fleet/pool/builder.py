"""Carries out one commission, through the same pipeline as a host's own builds."""

import time
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from trtd import disk
from trtd.builds.folders import job_folder
from trtd.builds.outcomes import Rejected
from trtd.builds.pipeline import Job
from trtd.builds.ticket import Ticket
from trtd.concurrency import in_thread
from trtd.errors import ModelError
from trtd.fleet import vetting
from trtd.fleet.cache import SharedCache
from trtd.fleet.orders import order_for
from trtd.fleet.pool.commission import Commission, queues_of
from trtd.fleet.troubles import Unfit
from trtd.fleet.workshop import Workshop
from trtd.host.readings import Target
from trtd.logs import log
from trtd.models.limits import Limits
from trtd.models.opening import Bounds
from trtd.models.outline import Outline, read_outline
from trtd.models.reading import Model, SourceFile
from trtd.store import eviction
from trtd.store.entries import Entry
from trtd.store.manifest import Manifest
from trtd.store.scratch import claimed_folder


@dataclass(frozen=True)
class Builder:
    workshop: Workshop
    cache: SharedCache

    async def fulfil(self, commission: Commission, ticket: Ticket) -> None:
        """Leaves the entry in the remote. `Unfit` means that this builder cannot supply it."""
        await self.workshop.survey.probe_if_changed()
        target = self._target_for(commission)
        if commission.reuse == "any" and await self._is_in_the_remote(commission):
            return
        entry = await in_thread(self.workshop.entries.newest_intact, commission.key)
        if not entry or commission.reuse == "none" or not _will_do(entry.manifest, commission):
            await in_thread(self._evict)
            entry = await self._build(commission, target, ticket)
        if doubt := vetting.why_unshared(entry.manifest):
            raise Unfit(f"its engine is not fit to share: {doubt}")
        ticket.report("uploading")
        await self.cache.upload(entry)
        log.info("uploaded", model=commission.label, key=commission.key[:12])

    def _target_for(self, commission: Commission) -> Target:
        recipe, survey = commission.recipe, self.workshop.survey
        if recipe.key != commission.key:
            raise Unfit("its trtd reads the recipe differently. Give it the hosts' version")
        for name, version in recipe.converters.items():
            if (here := survey.converters.get(name)) != version:
                raise Unfit(f"it converts with {name} {here}, not {version}. Install that version")
        for target in survey.targets.values():
            is_ours = target.library and target.library.backend == recipe.backend
            if is_ours and commission.queue in queues_of(target):
                return target
        raise Unfit(f"it has no target with the recipe's GPU and {recipe.backend} {recipe.library}")

    async def _is_in_the_remote(self, commission: Commission) -> bool:
        """As it is when the hosts gave up waiting, and built it themselves."""
        manifest = await self.cache.sound_manifest(commission.key)
        return manifest is not None and _will_do(manifest, commission)

    async def _build(self, commission: Commission, target: Target, ticket: Ticket) -> Entry:
        recipe, label = commission.recipe, commission.label
        async with job_folder(self.workshop.layout.jobs) as folder:
            ticket.report("fetching the model")
            model = await self._fetch_model(commission, folder)
            order = order_for(recipe, label, model, target, self.workshop.survey.plugins)
            ticket.report("queued")
            return await self.workshop.pipeline.build(
                Job(order, ticket, commission.retune),
                lambda: log.info("building", model=label, key=commission.key[:12]),
            )

    async def _fetch_model(self, commission: Commission, folder: Path) -> Model:
        recipe, calibration = commission.recipe, commission.recipe.settings.calibration_data
        samples = [calibration] if calibration else []
        digests = {recipe.model, *recipe.external.values(), *samples}
        if not all(map(vetting.DIGEST.fullmatch, digests)):
            raise Unfit("the recipe names a file by something other than its digest")
        vetting.require_room((commission.source(sha256).size for sha256 in digests), folder)
        files = {}
        for sha256 in digests:
            await self.cache.download_source(commission.source(sha256), path := folder / sha256)
            files[sha256] = SourceFile(str(path), disk.Stamp.of(path.stat()), sha256)
        outline = await in_thread(_outline, folder / recipe.model)
        # The host has checked this too, but a builder does not take a host's word for it.
        if outline.external.keys() != recipe.external.keys() or any(map(_escapes, recipe.external)):
            raise Unfit("the model has external data outside its snapshot")
        external = {location: files[sha256] for location, sha256 in recipe.external.items()}
        data = {folder / sha256: files[sha256] for sha256 in samples}
        return Model(files[recipe.model], outline, external, data, Limits(), Bounds((folder,)))

    def _evict(self) -> None:
        layout, limits = self.workshop.layout, self.workshop.survey.config.store
        stored = eviction.inventory(layout, self.workshop.entries)
        with claimed_folder(layout.scratch) as trash:
            for entry in eviction.choose(stored, (), limits, time.time()).evict:
                eviction.take_out(layout, entry, trash)


def _will_do(manifest: Manifest, commission: Commission) -> bool:
    return vetting.has_driver(manifest, commission.driver) and not vetting.why_unshared(manifest)


def _outline(graph: Path) -> Outline:
    try:
        with graph.open("rb") as file:
            return read_outline(file, frozenset())
    except ModelError as error:
        raise Rejected(str(error)) from None


def _escapes(location: str) -> bool:
    path = PurePosixPath(location)
    return not path.parts or path.is_absolute() or ".." in path.parts or "\0" in location
