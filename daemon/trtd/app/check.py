"""Whether the daemon would publish a file: builds it, and reviews it beside what is served."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from trtd.app import placement
from trtd.app.activity import Activity
from trtd.app.single import Built, FailedGate, build_profiles, read_whole
from trtd.base import disk
from trtd.base.concurrency import in_thread
from trtd.base.errors import ConfigError, TrtdError
from trtd.builds.environment import BuildEnvironment, open_environment
from trtd.builds.runner import Job
from trtd.config.layers import layer
from trtd.config.schema import Config, Sidecar
from trtd.controller import interface
from trtd.controller.planner import gaps_of
from trtd.controller.review import Review, interface_cause
from trtd.controller.trials import Findings, Trials
from trtd.launcher.errors import JobError
from trtd.models.discovery import ModelFile
from trtd.models.info import ModelInfo
from trtd.models.results import SourceModel
from trtd.recipes.recipe import Recipe
from trtd.status.stored import read_report
from trtd.store import slots
from trtd.store.entries import Entry, Verdict
from trtd.store.eviction import remove_leftovers
from trtd.store.layout import Layout, Slot
from trtd.store.sources import Sources
from trtd.store.versions import VersionRecords


class Baseline(NamedTuple):
    """What a file is compared with, on one target."""

    name: str | None  # None if there is nothing.
    entries: dict[str, Entry]  # By profile.
    verdicts: dict[str, Verdict]  # By entry.
    source_of: Callable[[Recipe], SourceModel | None]
    info: ModelInfo | None = None  # If it is a file.

    def changes_to(self, new: ModelInfo) -> tuple[str, ...]:
        """For a version that has no engine."""
        if self.info:
            return interface.graph_changes(self.info, new)
        entry = next(iter(self.entries.values()), None)
        return interface.declared_changes(entry.manifest, new.inputs) if entry else ()


class Checked(NamedTuple):
    slot: Slot
    baseline: Baseline
    findings: Findings
    # None for a model that has no engine until a client asks for one.
    built: Built | None = None
    review: Review | None = None
    interface_changes: tuple[str, ...] = ()


async def check_file(
    config: Config,
    file: Path,
    against: Path | str | None,
    target: str | None,
    activity: Activity,
) -> list[Checked]:
    """Raises `TrtdError` where the daemon would fail the file before it had an engine."""
    published = slots.published(Layout.of(config))
    served = {slot: id for slot, id in published.items() if not slot.is_piece}
    name, other = (None, against) if isinstance(against, Path) else (against, None)
    model = await in_thread(placement.destination, config, file, name, {s.model for s in served})
    checked = []
    for each in [target] if target else layer(config, model.stem, Sidecar()).builds:
        own = config.with_one_target(each)
        ids = {slot.profile: id for slot, id in served.items() if slot[:2] == (each, model.name)}
        async with open_environment(own, Layout.of(own)) as builds:
            remove_leftovers(builds.layout)
            with tempfile.TemporaryDirectory(prefix="trtd-") as folder:
                run = _Check(own, builds, model, Path(folder), activity)
                checked += await run.of(file, other, ids)
    return checked


@dataclass
class _Check:
    config: Config
    builds: BuildEnvironment
    model: ModelFile
    folder: Path
    activity: Activity

    async def of(self, file: Path, other: Path | None, ids: dict[str, str]) -> list[Checked]:
        await self.builds.prober.probe()
        (target,), present = self.config.targets, self.model.path(self.config)
        if other:
            baseline = await self._built_from(other)
        elif not ids and disk.identity(present) not in (None, disk.identity(file)):
            baseline = await self._built_from(present)  # As in CI, where nothing is served.
        else:
            baseline = self._served(target, ids)
        model, holds, built = await self._build(file, "new", other or present)
        if not built:
            changes = baseline.changes_to(model.info)
            findings = Findings((interface_cause(changes),) if changes and holds else ())
            slot = Slot(target, self.model.name, "")
            return [Checked(slot, baseline, findings, interface_changes=changes)]
        trials = Trials(lambda: self.config, self.builds.runner, _Unstored(), baseline.source_of)
        outgoing = baseline.entries.keys() - built.keys()
        past = None if other else VersionRecords(self.builds.layout).of(self.model.name)
        checked = []
        for profile, one in built.items():
            slot = Slot(target, self.model.name, profile)
            review = Review(slot, one.spec, one.entry, baseline.entries, outgoing, past)
            findings = Findings() if one.verdict.error else await self._try(trials, review)
            checked.append(Checked(slot, baseline, findings, one, review, review.interface_changes))
        return checked

    async def _try(self, trials: Trials, review: Review) -> Findings:
        status = self.activity.new_job(review.slot.profile)
        try:
            while trials.findings(review).due:
                await trials.run(Job(review.spec, status), review)
        except JobError as error:
            raise TrtdError(f"{review.spec.label}: {error}") from None
        status.end()
        return trials.findings(review)

    def _served(self, target: str, ids: dict[str, str]) -> Baseline:
        layout, described = self.builds.layout, self.builds.entries.described
        entries = {name: one for name, id in ids.items() if (one := described(id))}
        verdicts = {
            row.detail.entry: Verdict(accuracy=row.accuracy)
            for row in read_report(layout).engines
            if row.target == target and row.detail.entry
        }
        name = "the serving version" if entries else None
        return Baseline(name, entries, verdicts, Sources(layout).model_of)

    async def _built_from(self, file: Path) -> Baseline:
        try:
            model, _, built = await self._build(file, "old", None)
        except TrtdError as error:
            raise ConfigError(f"{file} cannot be compared with, since it fails: {error}") from None
        entries = {profile: one.entry for profile, one in built.items()}
        verdicts = {one.entry.id: one.verdict for one in built.values()}
        return Baseline(str(file), entries, verdicts, lambda _: model, model.info)

    async def _build(
        self, file: Path, side: str, over: Path | None
    ) -> tuple[SourceModel, bool, dict[str, Built]]:
        """Also says whether its settings hold a change of interface."""
        config, found = await in_thread(
            placement.placed, self.config, file, self.model, self.folder / side, over
        )
        model, layers = await in_thread(read_whole, config, found)
        (build,) = layers.builds.values()
        gaps = gaps_of(layers, model) if build.on_demand and not build.auto_shapes else {}
        whole = {name: each for name, each in layers.profiles.items() if name not in gaps}
        layers, built = replace(layers, profiles=whole), {}
        try:
            if whole:
                built = await build_profiles(
                    self.builds, config, found, model, layers, self.activity
                )
        except FailedGate as failure:
            built = failure.built
        return model, build.holds_interface, built


class _Unstored:
    """The daemon makes its own trials: it may have other rights, and the hook may have changed."""

    def __init__(self) -> None:
        self._verdicts: dict[tuple[str, str], Verdict] = {}

    def verdict(self, id: str, check: str) -> Verdict | None:
        return self._verdicts.get((id, check))

    def save_verdict(self, id: str, check: str, verdict: Verdict) -> None:
        self._verdicts[id, check] = verdict
