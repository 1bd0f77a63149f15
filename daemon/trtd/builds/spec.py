"""From a model, its settings and a target to what each of its slots should hold."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from msgspec import structs

from trtd.backends import backend_named
from trtd.backends.base import Backend
from trtd.backends.readings import Target, ToolVersions
from trtd.backends.targets import is_for_others
from trtd.base.errors import ModelError, ProfileError, SidecarError
from trtd.builds.admission import Admission, admission_for
from trtd.builds.batch import fit_batch
from trtd.builds.sizes import Fitted, fit_sizes, integer_inputs
from trtd.config.build import BuildConfig
from trtd.config.layers import Layers
from trtd.models.discovery import ModelFile
from trtd.models.results import SourceFile, SourceModel
from trtd.recipes import partitions, passes, versions
from trtd.recipes.gates import Gate, gate_for
from trtd.recipes.recipe import Recipe
from trtd.recipes.settings import effective
from trtd.runtime.protocol import Plugin
from trtd.shapes.axes import Resolved
from trtd.shapes.fit import Fit, check_keep_fp32, place_of_profile
from trtd.shapes.profiles import fixed_inputs
from trtd.shapes.queries import Lookup

RECIPE_FORMAT = 1


@dataclass(frozen=True)
class BuildSpec:
    """A recipe, and where to find what it names."""

    recipe: Recipe
    key: str
    label: str  # The model's file, for messages.
    model: SourceModel
    target: Target
    plugins: tuple[Path, ...]
    calibration: SourceFile | None
    gate: Gate | None
    gate_data: SourceFile | None
    engine_notes: tuple[str, ...]  # True of any slot with this recipe, so kept in the manifest.
    slot_notes: tuple[str, ...]
    trace_data: SourceFile | None = None
    awaits_proof: bool = False  # Of its shapes. It may be built meanwhile, but not published.
    hint: str = ""  # To append to a failure.
    profile_place: str | None = None  # The file and table in which its profile is written.
    # What a repair is proved on, and held to.
    proof_data: SourceFile | None = None
    min_cosine: float | None = None
    admission: Admission = Admission()  # noqa: RUF009  (frozen)
    build: BuildConfig = BuildConfig()  # noqa: RUF009  (as written)

    def failure(self, message: str) -> str:
        """With the file to edit. Slots with equal recipes share a message, so it names none."""
        is_about_profile = self.profile_place and re.search(r"\bprofile\b", message)
        return f"{self.profile_place if is_about_profile else self.label}: {message}{self.hint}"

    @cached_property
    def version_key(self) -> str:
        return versions.version_key(self.recipe)

    @property
    def backend(self) -> Backend:
        return backend_named(self.recipe.backend)

    @property
    def runs_here(self) -> bool:
        return runs_on(self.recipe, self.target)

    @property
    def plugin_files(self) -> list[Plugin]:
        pairs = zip(self.plugins, self.recipe.plugins, strict=True)
        return [Plugin(path=str(path), sha256=sha256) for path, sha256 in pairs]

    @property
    def is_for_others(self) -> bool:
        """Its settings ask for an engine that only other hosts' GPUs can run."""
        capabilities = self.recipe.settings.compute_capabilities
        return is_for_others(self.backend, capabilities, self.target.gpu)

    @property
    def incompatibility(self) -> str | None:
        """Why no engine for it can be ready on this host."""
        return None if self.is_for_others else self.target.incompatibility

    @property
    def gpu_problem(self) -> str | None:
        """Why a new engine cannot be checked just now, as it must be before it is published."""
        return None if self.is_for_others else self.target.gpu_problem or self.incompatibility


@dataclass(frozen=True)
class Unbuildable:
    message: str


@dataclass(frozen=True)
class HostNotReady:
    """The recipe cannot be worked out until the host changes."""

    reason: str


@dataclass(frozen=True)
class ChoosingShapes:
    reason: str = "choosing its shapes"
    stuck: bool = False


def runs_on(recipe: Recipe, target: Target) -> bool:
    """Whether the target has the hardware to load and run an engine of this recipe."""
    backend = backend_named(recipe.backend)
    if not target.library or target.incompatibility or (backend.uses_gpu and not target.gpu):
        return False
    return backend.can_load(recipe, target.library, target.gpu)


def host_check(target: Target) -> str:
    """Names the verdict on whether an engine works with this GPU, driver and library."""
    library = target.library.version if target.library else None
    return re.sub(r"[^\w.]+", "-", f"load {target.gpu_name} {target.driver} {library}")


def make_spec(
    found: ModelFile,
    model: SourceModel,
    layers: Layers,
    profile: str,
    target: Target,
    tools: ToolVersions,
    ask: Lookup,
) -> BuildSpec | Unbuildable | HostNotReady | ChoosingShapes:
    build = layers.builds[target.name]
    if unknown := _host_not_ready(build, target, tools):
        return unknown
    place = place_of_profile(found, layers, profile)
    try:
        fixed = fixed_inputs(layers, profile, build, model.info.inputs)
        precision = layers.profiles[profile].precision or build.precision
        build = structs.replace(build, fixed=fixed, precision=precision)
        check_keep_fp32(model, layers, build)
        assert target.library
        is_plan = not (build.partition or backend_named(target.library.backend).parses_everything)
        integers = integer_inputs(layers, build, model.info.inputs) if is_plan else ()
        build = structs.replace(build, integer_inputs=integers)
        may_repair = is_plan and build.repair is not False

        def fit_axes(model: SourceModel, ask: Lookup) -> Fitted:
            return fit_batch(found, model, layers, profile, build, ask, may_repair)

        fit, build = fit_sizes(model, layers, profile, build, ask, is_plan, fit_axes)
        if not fit:
            return ChoosingShapes()
        spec = _spec(found.file, model, fit, build, target, tools)
        notes = (
            f"the sidecar's {key} has no effect: a sidecar cannot loosen the configuration's"
            for key in layers.overruled.get(target.name, ())
        )
        admission = admission_for(model, layers, profile, build)
        slot_notes = (*spec.slot_notes, *notes)
        return replace(spec, slot_notes=slot_notes, admission=admission, profile_place=place)
    except ProfileError as error:
        return Unbuildable(f"{place}: {error}")
    except SidecarError as error:
        return Unbuildable(f"{found.stem}.toml: {error}")
    except ModelError as error:
        return Unbuildable(f"{found.file}: {error}")


def make_piece_spec(
    label: str,
    piece: SourceModel,
    resolved: Resolved,
    cut: Recipe,
    build: BuildConfig,
    target: Target,
    tools: ToolVersions,
) -> BuildSpec | Unbuildable | HostNotReady:
    """`cut` and `build` are the recipe and the settings of the model that the piece is from."""
    return spec_with_ranges(label, piece, resolved, partitions.for_piece(build, cut), target, tools)


def spec_with_ranges(
    label: str,
    model: SourceModel,
    resolved: Resolved,
    build: BuildConfig,
    target: Target,
    tools: ToolVersions,
) -> BuildSpec | Unbuildable | HostNotReady:
    try:
        return _host_not_ready(build, target, tools) or _spec(
            label, model, Fit(resolved), build, target, tools
        )
    except ModelError as error:
        return Unbuildable(f"{label}: {error}")


def _host_not_ready(build: BuildConfig, target: Target, tools: ToolVersions) -> HostNotReady | None:
    if not target.library:
        return HostNotReady(target.problem or "")
    backend = backend_named(target.library.backend)
    if problem := backend.library_problem(target.library):
        return HostNotReady(problem)
    if backend.times_tactics and not target.gpu:
        return HostNotReady(target.problem or "")
    plugins = (build.plugins or ()) if backend.loads_plugins else ()
    if unread := [path for path in plugins if not tools.plugins.get(path)]:
        return HostNotReady(f"Cannot read the plugin {unread[0]}. Install it, or correct its path.")
    return None


def _spec(
    label: str,
    model: SourceModel,
    fit: Fit,
    build: BuildConfig,
    target: Target,
    tools: ToolVersions,
) -> BuildSpec:
    assert target.library
    backend = backend_named(target.library.backend)
    plugins = (build.plugins or ()) if backend.loads_plugins else ()
    digests = {path: file.sha256 for path, file in model.data.items()}
    partition = partitions.partition_of(build, model.info, digests)
    settings, notes = effective(build, model.info, digests)
    settings, replaced = backend.adapted(settings, build)
    notes += replaced
    engine_notes = backend.review(settings, target.library, target.gpu)
    # Pieces are converted and checked one by one, each with its own spec.
    shapes = fit.resolved.shapes
    chosen, converters = (
        ((), {}) if partition else passes.choose(model.info, shapes, settings, tools.converters)
    )
    narrows = model.info.has_float64 and not backend.parses_everything
    recipe = Recipe(
        format=RECIPE_FORMAT,
        model=model.graph.sha256,
        external={location: file.sha256 for location, file in model.external.items()},
        shapes=shapes,
        values=fit.resolved.values,
        settings=settings,
        plugins=tuple(tools.plugins[path] for path in plugins),
        passes=chosen,
        converters=converters,
        backend=backend.name,
        library=target.library.version,
        cuda=target.library.cuda,
        host=backend.host_facts(settings, target.library, target.gpu),
        partition=partition,
        float64=passes.FLOAT64_REVISION if narrows else 0,
    )
    runs_here = runs_on(recipe, target)
    gate, gate_data = None, None
    if not partition and (converters or runs_here or (build.verify and build.verify.data)):
        gate, gate_data = gate_for(recipe, model, build, target.gpu_name if runs_here else None)
    if build.plugins and not plugins:
        notes.append(f"plugins has no effect on {backend.name}")
    if build.verify and build.verify.limits_drift and not build.verify.data:
        notes.append("verify.max_drift holds every new version until verify.data is set")
    elif build.verify and not (gate or partition):
        notes.append(
            "verify has no effect: nothing is converted, and the engine cannot run here. "
            "Only a repair is proved with it"
        )
    notes += model.notes_on(build.data_files())
    calibration = build.calibration.data if build.calibration else None
    samples = build.verify.data if build.verify else None
    return BuildSpec(
        recipe,
        recipe.key,
        label,
        model,
        target,
        plugins,
        model.data[calibration] if calibration and settings.calibration_data else None,
        gate,
        gate_data,
        tuple(engine_notes),
        (*fit.notes, *notes, *partitions.idle_settings(build, model.info)),
        model.data[samples] if samples and partition else None,
        fit.awaits_proof,
        proof_data=model.data[path] if (path := samples or calibration) else None,
        min_cosine=build.verify.min_cosine if build.verify else None,
        build=build,
    )
