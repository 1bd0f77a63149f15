"""Specs for recipes that come from another host, and so from no model in `models_dir`."""

from collections.abc import Mapping
from pathlib import Path

from trtd.backends import backend_named
from trtd.backends.readings import Target
from trtd.base import disk
from trtd.base.errors import ModelError
from trtd.builds.spec import BuildSpec
from trtd.fleet.errors import Unusable
from trtd.models.access import AllowedPaths
from trtd.models.info import ModelInfo
from trtd.models.results import SourceFile, SourceModel
from trtd.recipes.recipe import Recipe


def spec_for(
    recipe: Recipe,
    label: str,
    model: SourceModel,
    target: Target,
    plugins: Mapping[Path, str],
    proof_data: str | None = None,
    min_cosine: float | None = None,
) -> BuildSpec:
    """A recipe names plugins by digest alone, so only those that `plugins` has can be loaded."""
    assert target.library
    paths = {sha256: path for path, sha256 in plugins.items() if sha256}
    if lacking := [sha256 for sha256 in recipe.plugins if sha256 not in paths]:
        raise Unusable(
            f"it needs the plugin with digest {lacking[0][:12]}, which the configuration does not "
            "name. Add that file to plugins under [build]"
        )
    try:
        notes = backend_named(recipe.backend).review(recipe.settings, target.library, target.gpu)
    except ModelError as error:
        raise Unusable(str(error)) from None
    samples = {file.sha256: file for file in model.data.values()}
    return BuildSpec(
        recipe=recipe,
        key=recipe.key,
        label=label,
        model=model,
        target=target,
        plugins=tuple(paths[sha256] for sha256 in recipe.plugins),
        calibration=samples.get(recipe.settings.calibration_data or ""),
        gate=None,  # Each host's own daemon applies its own.
        gate_data=None,
        engine_notes=tuple(notes),
        slot_notes=(),
        proof_data=samples.get(proof_data or ""),
        min_cosine=min_cosine,
    )


def absent_model(recipe: Recipe, size: int) -> SourceModel:
    """Enough to load and run an engine, which needs only a size. No file of it can be opened."""
    graph = SourceFile("", disk.Stamp(0, size, 0, 0), recipe.model)
    info = ModelInfo((), (), None, {}, {}, frozenset(), None, {})
    return SourceModel(graph, info, {}, {}, AllowedPaths(()))
