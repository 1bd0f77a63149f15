"""The spec that builds a kept version again, for the host as it is now."""

from dataclasses import replace
from pathlib import Path

from msgspec import structs

from trtd.backends.readings import Target, ToolVersions
from trtd.builds.spec import BuildSpec, HostNotReady, Unbuildable, spec_with_ranges
from trtd.config.build import BuildConfig, Calibration, Verify
from trtd.models.results import SourceModel
from trtd.recipes.recipe import Recipe
from trtd.recipes.versions import HOST_SETTINGS, on_host_of
from trtd.shapes.axes import Resolved
from trtd.store.sources import Sources
from trtd.store.versions import Source


def source_of(file: str, model: SourceModel, build: BuildConfig, recipe: Recipe) -> Source | None:
    """`model` and `build` are today's, and the recipe may have been made with other settings.

    None if the samples that it was calibrated or traced with are not among today's.
    """
    paths = {each.sha256: path for path, each in model.data.items()}
    settings, cut = structs.asdict(recipe.settings), recipe.partition
    method, calibrated_on = settings.pop("calibration_method"), settings.pop("calibration_data")
    del settings["least_block"]
    if not paths.keys() >= _samples_in(recipe):
        return None
    if calibrated_on:
        settings["calibration"] = Calibration(paths[calibrated_on], method or "minmax")
    if cut and cut.data:
        settings["verify"] = structs.replace(build.verify or Verify(), data=paths[cut.data])
    build = structs.replace(
        build, **settings, partition=bool(cut), cpu_nodes=cut.cpu_nodes if cut else None
    )
    # A recipe has only the patterns that match.
    info = structs.replace(model.info, node_patterns=dict.fromkeys(build.node_patterns(), True))
    samples = {str(path): model.data[path].sha256 for path in build.data_files()}
    return Source(file, recipe, build, info, model.hints, samples)


def kept_model(source: Source, sources: Sources) -> SourceModel | None:
    """None unless all that decides its engine is kept."""
    data = {Path(path): sources.samples(sha256) for path, sha256 in source.samples.items()}
    kept = {path: file for path, file in data.items() if file}
    model = sources.model_of(source.recipe, source.info)
    is_whole = _samples_in(source.recipe) <= {file.sha256 for file in kept.values()}
    return replace(model, data=kept, hints=source.hints) if model and is_whole else None


def spec_again(
    source: Source, model: SourceModel, today: BuildConfig, target: Target, tools: ToolVersions
) -> BuildSpec | Unbuildable | HostNotReady:
    """`today` is the operator's, who names the plugins and the hosts that engines are for."""
    old = source.recipe
    # In a recipe None is fp32, and in a table it is the default.
    fallback = old.settings.fallback_precision or "fp32"
    kept = structs.replace(source.build, fallback_precision=fallback)
    # Samples that only a check uses may have found no room.
    if kept.verify and kept.verify.data not in model.data:
        kept = structs.replace(kept, verify=structs.replace(kept.verify, data=None))
    if kept.calibration and kept.calibration.data not in model.data:
        kept = structs.replace(kept, calibration=None)

    def with_settings(**of_host: object) -> BuildSpec | Unbuildable | HostNotReady:
        build = structs.replace(kept, plugins=today.plugins, **of_host)
        ranges = Resolved(old.shapes, old.values)
        return spec_with_ranges(source.file, model, ranges, build, target, tools)

    written = {name: value for name, value in today.given().items() if name in HOST_SETTINGS}
    spec = with_settings(**written)
    if isinstance(spec, Unbuildable):  # The new library may lack what has since been removed.
        spec = with_settings(**dict.fromkeys(HOST_SETTINGS) | written)
    if not isinstance(spec, BuildSpec):
        return spec
    recipe = on_host_of(old, spec.recipe)
    calibration = spec.calibration if recipe.settings.calibration_data else None
    return replace(spec, recipe=recipe, key=recipe.key, calibration=calibration)


def _samples_in(recipe: Recipe) -> set[str]:
    traced = recipe.partition.data if recipe.partition else None
    return {*filter(None, (recipe.settings.calibration_data, traced))}
