"""One file through the daemon's own pipeline and cache, with no daemon and no slot."""

import asyncio
import contextlib
import shlex
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from trtd.app.activity import Activity
from trtd.base.concurrency import in_thread
from trtd.base.errors import TrtdError, quoted
from trtd.base.modes import whole_profile
from trtd.builds.environment import BuildEnvironment, open_environment
from trtd.builds.interface_notes import interface_notes
from trtd.builds.modes import Planned, ProfilePlanner, may_have_modes
from trtd.builds.runner import Job
from trtd.builds.saved_graphs import save_graphs
from trtd.builds.spec import BuildSpec, HostNotReady, Unbuildable
from trtd.builds.stopwatch import Stopwatch
from trtd.config.layers import Layers
from trtd.config.loader import require_extra
from trtd.config.profiles import Profile
from trtd.config.schema import Config
from trtd.controller.load_tests import LoadTests
from trtd.launcher.errors import JobError
from trtd.models.discovery import ModelFile
from trtd.models.info import ModelInfo
from trtd.models.reader import read_model
from trtd.models.results import Invalid, SourceModel
from trtd.models.spool import Spool
from trtd.recipes.recipe import Recipe
from trtd.shapes.profiles import under_flags
from trtd.shapes.queries import Lookup
from trtd.store.entries import Entry, Verdict
from trtd.store.eviction import remove_leftovers, trim
from trtd.store.layout import Layout

if TYPE_CHECKING:
    from trtd.fleet.resolver import EngineResolver


@dataclass(frozen=True)
class Built:
    entry: Entry
    was_cached: bool
    notes: tuple[str, ...]
    verdict: Verdict
    spec: BuildSpec
    time: Stopwatch


class FailedGate(TrtdError):
    def __init__(self, message: str, built: dict[str, Built]) -> None:
        super().__init__(message)
        self.built = built


async def build_single(
    config: Config,
    found: ModelFile,
    flags: Callable[[ModelInfo], Profile | None],
    only: str | None,
    activity: Activity,
    onnx_file: Path | None = None,
    to_compare: bool = False,
    check: Callable[[Recipe], None] = lambda recipe: None,
) -> dict[str, Built]:
    """Build each profile, or `only` one, for the one target.

    `to_compare` keeps the fleet out of it, so that nothing is shared and latencies are this host's.
    """
    require_extra(config)
    async with contextlib.AsyncExitStack() as stack:
        builds = await stack.enter_async_context(open_environment(config, Layout.of(config)))
        remove_leftovers(builds.layout)
        reading = in_thread(read_whole, config, found, builds.runner.workspaces.spool)
        (model, layers), _ = await asyncio.gather(reading, builds.prober.probe())
        if flagged := flags(model.info):
            layers = under_flags(layers, flagged, model.info.inputs)
        fleet = None
        if config.uses_fleet and not to_compare:
            from trtd.fleet.resolver import EngineResolver

            fleet = EngineResolver(lambda: config, builds)

        def check_whole(recipe: Recipe) -> None:
            if recipe.partition:
                where = shlex.join([model.graph.path.removesuffix(found.file), found.name])
                raise TrtdError(
                    f"{found.file} has partition = true, and its pieces do not fit in one file. "
                    f"With that setting in its sidecar, use `trtd run --once --models {where}`, "
                    "and run it with a session of trtd.client."
                )
            check(recipe)

        built = await build_profiles(
            builds, config, found, model, layers, activity, only, fleet, check_whole
        )
        for one in built.values():
            if not one.was_cached:
                one.time.save()
        if onnx_file:
            made = {name: (one.spec, one.entry) for name, one in built.items()}
            await save_graphs(builds.pipeline, made, onnx_file)
        await in_thread(trim, builds.layout, config.store, {one.spec.key for one in built.values()})
    return built


async def build_profiles(
    builds: BuildEnvironment,
    config: Config,
    found: ModelFile,
    model: SourceModel,
    layers: Layers,
    activity: Activity,
    only: str | None = None,
    fleet: "EngineResolver | None" = None,
    check: Callable[[Recipe], None] = lambda recipe: None,
) -> dict[str, Built]:
    """`check` may refuse a recipe before it is built."""
    refused: dict[str, TrtdError] = {}  # By key. A profile that was may yet build by modes.
    while True:
        activity.next_stage()
        specs = await builds.analyser.answered(
            partial(_specs, found, model, layers, only, builds, refused),
            activity.new_job,
        )
        activity.next_stage()
        for spec in specs.values():
            if spec.key in refused:
                raise refused[spec.key]
            check(spec.recipe)
        by_key = {spec.key: (name, spec) for name, spec in specs.items()}
        if not all(any(builds.entries.good(key)) for key in by_key):
            await in_thread(trim, builds.layout, config.store, by_key, model.size)
        jobs = [
            Job(spec, activity.new_job(name, spec.recipe.settings.precision))
            for name, spec in by_key.values()
        ]
        if built := await _obtain_all(jobs, activity, builds, fleet, refused):
            break
    by_name = {name: replace(built[spec.key], spec=spec) for name, spec in specs.items()}
    if error := next(filter(None, (one.verdict.error for one in built.values())), None):
        raise FailedGate(f"{found.file}: {error}", by_name)
    return by_name


def read_whole(
    config: Config, found: ModelFile, spool: Spool | None = None
) -> tuple[SourceModel, Layers]:
    reading = read_model(config, found, {}, spool=spool)
    match reading.outcome:
        case SourceModel() as model:
            assert reading.layers
            return model, reading.layers
        case Invalid(message):
            raise TrtdError(message)
        case unready:
            cause = unready.reason.replace("waiting for", "it needs")
            raise TrtdError(f"{found.file}: {cause}. Try again once its files are whole.")


def _specs(
    found: ModelFile,
    model: SourceModel,
    layers: Layers,
    only: str | None,
    builds: BuildEnvironment,
    refused: Container[str],
    ask: Lookup,
) -> dict[str, BuildSpec]:
    (target,), tools = builds.prober.targets.values(), builds.prober.tools
    planned: dict[str, Planned] = {}
    names = [name for name in layers.profiles if not only or name == whole_profile(only)]
    own = replace(layers, profiles={name: layers.profiles[name] for name in names})
    for name in names:
        planner = ProfilePlanner(found, model, own, name, target, tools, lambda _: ask)
        served = [only] if only and only != name else _stored_modes(planner, builds)
        planned |= planner.plan(served, lambda spec: spec.key in refused)
    if only and only not in (*names, *planned):
        known = quoted(planned or layers.profiles)
        raise TrtdError(f'{found.file} has no profile "{only}". It has {known}.')
    specs = {}
    for name, each in planned.items():
        if only not in (None, name, whole_profile(name)):
            continue
        match each:
            case Unbuildable(message) | HostNotReady(message):
                raise TrtdError(message)
            case BuildSpec() as spec:
                specs[name] = spec
    problems = (target.library_problem, *(spec.gpu_problem for spec in specs.values()))
    if problem := next(filter(None, problems), None):
        raise TrtdError(problem)
    return specs


def _stored_modes(planner: ProfilePlanner, builds: BuildEnvironment) -> list[str]:
    """They show that an earlier run was refused the whole, which saves trying that again."""
    if not may_have_modes(planner.model.info):
        return []
    recalling = replace(planner, ask_for=lambda _: lambda query, _: builds.analyser.known(query))
    return [
        name
        for name, spec in recalling.plan((), lambda spec: True).items()
        if isinstance(spec, BuildSpec) and spec.recipe.mode and any(builds.entries.good(spec.key))
    ]


async def _obtain_all(
    jobs: list[Job],
    activity: Activity,
    builds: BuildEnvironment,
    fleet: "EngineResolver | None",
    refused: dict[str, TrtdError],
) -> dict[str, Built]:
    """By key. Nothing if a graph that may be split by modes was refused, which it notes."""

    async def obtain(job: Job) -> Built | None:
        try:
            return await _obtain(job, activity.stopwatch(job.status), builds, fleet)
        except JobError as error:
            spec, log = job.spec, builds.layout.log(job.spec.key)
            failure = TrtdError(f"{spec.failure(str(error))}\nThe log is {log}")
            if error.kind not in ("refused", "crashed") or not may_have_modes(spec.model.info):
                raise failure from None
            refused[spec.key] = failure
            return None
        finally:
            job.status.end()

    results = await asyncio.gather(*map(obtain, jobs))
    built = {job.spec.key: one for job, one in zip(jobs, results, strict=True) if one}
    return built if len(built) == len(jobs) else {}


async def _obtain(
    job: Job, time: Stopwatch, builds: BuildEnvironment, fleet: "EngineResolver | None"
) -> Built:
    spec, entries, built_here = job.spec, builds.entries, list[Entry]()

    async def build() -> Entry:
        built_here.append(await builds.pipeline.build(job))
        return built_here[-1]

    entry = await in_thread(entries.newest_intact, spec.key)
    if entry and spec.gate and spec.gate.gpu and entries.verdict(entry.id, spec.gate.id):
        entry = await _if_still_fit(entry, job, LoadTests(entries, builds.pipeline))
    entry = entry or await (fleet.obtain(job, build) if fleet else build())
    if spec.gate and not entries.verdict(entry.id, spec.gate.id):
        entry = await builds.pipeline.check(job, entry, build)
    verdict = entries.verdict(entry.id, spec.gate.id) if spec.gate else None
    verdict = verdict or Verdict()
    if fleet and not verdict.error and await fleet.may_share(job):
        await fleet.share_now(entry, job.status)
    notes = (*spec.target.notes, *spec.slot_notes, *entry.manifest.notes)
    notes += (*interface_notes(spec, entry.manifest), *verdict.notes)
    return Built(entry, entry not in built_here, tuple(dict.fromkeys(notes)), verdict, spec, time)


async def _if_still_fit(entry: Entry, job: Job, load_tests: LoadTests) -> Entry | None:
    """The driver or the library may have changed since it was checked."""
    if (known := load_tests.verdict(entry, job.spec.target)) and not known.error:
        return entry
    found = await load_tests.run(job, entry, "compare", may_wait=True)
    return found if isinstance(found, Entry) else None
