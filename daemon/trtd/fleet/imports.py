"""Takes an archive's entries into the store, with or without a daemon running beside it."""

import contextlib
from collections.abc import AsyncIterator, Collection
from typing import Literal, NamedTuple

from trtd.backends import backend_named
from trtd.backends.readings import Target
from trtd.base.concurrency import in_thread
from trtd.builds.environment import BuildEnvironment, open_environment
from trtd.builds.job_status import JobStatus
from trtd.builds.runner import Job
from trtd.config.schema import Config
from trtd.fleet import signatures
from trtd.fleet.archive import Archive
from trtd.fleet.errors import Unusable
from trtd.fleet.signatures import Keyring
from trtd.fleet.specs import absent_model, spec_for
from trtd.launcher.errors import JobError
from trtd.launcher.folders import job_folder
from trtd.recipes.recipe import Recipe
from trtd.store.layout import Layout


class Outcome(NamedTuple):
    key: str
    verb: Literal["imported", "present", "refused"]
    why: str = ""


async def import_archive(config: Config, archive: Archive) -> AsyncIterator[Outcome]:
    """The accuracy gate needs the model, so the daemon applies it, before it publishes."""
    keyring = Keyring.for_archives(config.remote)
    async with open_environment(config, Layout.of(config)) as environment:
        await environment.prober.probe()
        for key in archive.keys:
            try:
                yield await _take(environment, archive, key, keyring)
            except (Unusable, JobError) as fault:
                yield Outcome(key, "refused", str(fault))


async def _take(
    environment: BuildEnvironment, archive: Archive, key: str, keyring: Keyring
) -> Outcome:
    manifest, prober = archive.manifest(key, keyring), environment.prober
    target = _target_for(manifest.recipe, prober.targets.values())
    stored = await in_thread(environment.entries.newest_intact, key)
    if stored and stored.manifest == manifest:
        return Outcome(key, "present")
    model = absent_model(manifest.recipe, sum(file.size for file in manifest.files.values()))
    spec = spec_for(manifest.recipe, key[:12], model, target, prober.plugins)
    async with job_folder(environment.layout.jobs) as folder:
        (files := folder / "entry").mkdir()
        await in_thread(archive.unpack, manifest, files)
        entry = await environment.pipeline.adopt(Job(spec, JobStatus()), files, manifest)
        signatures.note_arrival(environment.entries, entry, keyring)
    return Outcome(key, "imported")


def _target_for(recipe: Recipe, targets: Collection[Target]) -> Target:
    for target in targets:
        if target.library and not target.problem:
            backend = backend_named(target.library.backend)
            with contextlib.suppress(KeyError, ValueError):  # Host facts that make no sense.
                if backend.can_load(recipe, target.library, target.gpu):
                    return target
    facts = ", ".join(f"{name} {fact}" for name, fact in recipe.host.items())
    raise Unusable(
        f"it is for {recipe.backend} {recipe.library} ({facts}), and this host has "
        f"{'; '.join(map(_describe, targets))}. Export it from a host like this one"
    )


def _describe(target: Target) -> str:
    if target.problem or not target.library:
        return f'a problem with the target "{target.name}" ({target.problem})'
    return f"{target.library.backend} {target.library.version} on {target.gpu_name or 'no GPU'}"
