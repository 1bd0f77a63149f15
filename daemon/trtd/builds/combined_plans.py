"""`combine_profiles`: one plan for all the profiles that differ in nothing but their ranges."""

from collections.abc import Mapping
from dataclasses import replace

from msgspec import structs

from trtd.backends.readings import Target, ToolVersions
from trtd.base.errors import quoted
from trtd.builds.spec import BuildSpec, ChoosingShapes, HostNotReady, Unbuildable, make_spec
from trtd.config.layers import Layers
from trtd.models.discovery import ModelFile
from trtd.models.results import SourceModel
from trtd.recipes.recipe import ProfileRanges, Recipe
from trtd.shapes.queries import Lookup


def spec_for_slot(
    found: ModelFile,
    model: SourceModel,
    layers: Layers,
    profile: str,
    target: Target,
    tools: ToolVersions,
    ask: Lookup,
) -> BuildSpec | Unbuildable | HostNotReady | ChoosingShapes:
    """A fault in one profile holds up all of them, so that no plan is published without it."""
    names = layers.profiles if layers.builds[target.name].combine_profiles else [profile]
    made = {name: make_spec(found, model, layers, name, target, tools, ask) for name in names}
    if len(made) == 1 or not isinstance(made[profile], BuildSpec):
        return made[profile]
    specs = {}
    for name, spec in made.items():
        if isinstance(spec, Unbuildable):
            return Unbuildable(f'It shares its plan with the profile "{name}". {spec.message}')
        if not isinstance(spec, BuildSpec):
            return spec
        specs[name] = spec
    return _combined(profile, specs)


def _combined(profile: str, specs: Mapping[str, BuildSpec]) -> BuildSpec:
    """`specs` has what each of the model's profiles would be alone, in the order of indexes."""
    own = specs[profile]
    if own.recipe.partition:
        return _noted(own, "combine_profiles has no effect with partition = true")
    alike = {n: s for n, s in specs.items() if _but_ranges(s.recipe) == _but_ranges(own.recipe)}
    if apart := [name for name in specs if name not in alike]:
        own = _noted(own, f"its plan is not shared with {quoted(apart)}, whose graph differs")
    if all(spec.key == own.key for spec in alike.values()):
        return own
    profiles = (ProfileRanges(n, s.recipe.shapes, s.recipe.values) for n, s in alike.items())
    recipe = structs.replace(next(iter(alike.values())).recipe, profiles=tuple(profiles))
    awaits_proof = any(spec.awaits_proof for spec in alike.values())
    return replace(own, recipe=recipe, key=recipe.key, awaits_proof=awaits_proof)


def _but_ranges(recipe: Recipe) -> Recipe:
    return structs.replace(recipe, shapes={}, values={})


def _noted(spec: BuildSpec, note: str) -> BuildSpec:
    return replace(spec, slot_notes=(*spec.slot_notes, note))
