"""Takes an archive's entries into the store, with or without a daemon running beside it."""

import contextlib
from collections.abc import AsyncIterator, Collection
from typing import Literal, NamedTuple

from trtd.backends import backend_named
from trtd.builds.folders import job_folder
from trtd.builds.outcomes import Setback
from trtd.builds.pipeline import Job
from trtd.builds.ticket import Ticket
from trtd.concurrency import in_thread
from trtd.config.schema import Config
from trtd.fleet.archive import Archive
from trtd.fleet.orders import absent_model, order_for
from trtd.fleet.troubles import Unfit
from trtd.fleet.workshop import Workshop, open_workshop
from trtd.host.readings import Target
from trtd.recipes.recipe import Recipe
from trtd.store.layout import Layout


class Outcome(NamedTuple):
    key: str
    verb: Literal["imported", "present", "refused"]
    why: str = ""


async def import_archive(config: Config, archive: Archive) -> AsyncIterator[Outcome]:
    """The accuracy gate needs the model, so the daemon applies it, before it publishes."""
    async with open_workshop(config, Layout.of(config)) as workshop:
        for key in archive.keys:
            try:
                yield await _take(workshop, archive, key)
            except (Unfit, Setback) as fault:
                yield Outcome(key, "refused", str(fault))


async def _take(workshop: Workshop, archive: Archive, key: str) -> Outcome:
    manifest, survey = archive.manifest(key), workshop.survey
    target = _target_for(manifest.recipe, survey.targets.values())
    stored = await in_thread(workshop.entries.newest_intact, key)
    if stored and stored.manifest == manifest:
        return Outcome(key, "present")
    model = absent_model(manifest.recipe, sum(file.size for file in manifest.files.values()))
    order = order_for(manifest.recipe, key[:12], model, target, survey.plugins)
    async with job_folder(workshop.layout.jobs) as folder:
        (files := folder / "entry").mkdir()
        await in_thread(archive.unpack, manifest, files)
        await workshop.pipeline.adopt(Job(order, Ticket()), files, manifest)
    return Outcome(key, "imported")


def _target_for(recipe: Recipe, targets: Collection[Target]) -> Target:
    for target in targets:
        if target.library and not target.problem:
            backend = backend_named(target.library.backend)
            with contextlib.suppress(KeyError, ValueError):  # Host facts that make no sense.
                if backend.can_load(recipe, target.library, target.gpu):
                    return target
    facts = ", ".join(f"{name} {fact}" for name, fact in recipe.host.items())
    raise Unfit(
        f"it is for {recipe.backend} {recipe.library} ({facts}), and this host has "
        f"{'; '.join(map(_describe, targets))}. Export it from a host like this one"
    )


def _describe(target: Target) -> str:
    if target.problem or not target.library:
        return f'a problem with the target "{target.name}" ({target.problem})'
    return f"{target.library.backend} {target.library.version} on {target.gpu_name or 'no GPU'}"
