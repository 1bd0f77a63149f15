"""How two recipes differ, field by field, in words."""

from typing import NamedTuple

from msgspec import structs

from trtd.config.units import format_size
from trtd.recipes.recipe import ProfileRanges, Recipe

_SHORT = 12  # Digits of a digest: enough to tell two apart.
_MOST_IN_SUMMARY = 3


class Difference(NamedTuple):
    field: str
    published: str
    wanted: str


def describe(recipe: Recipe) -> dict[str, str]:
    settings = structs.asdict(recipe.settings)
    if recipe.settings.workspace is not None:
        settings["workspace"] = format_size(recipe.settings.workspace)
    if recipe.settings.calibration_data:
        settings["calibration_data"] = recipe.settings.calibration_data[:_SHORT]
    del settings["fixed"]
    settings |= {f"fixed {name}": value for name, value in recipe.fixed_inputs.read.items()}
    fields: dict[str, object] = {
        "model": recipe.model[:_SHORT],
        **{f"external {name}": digest[:_SHORT] for name, digest in recipe.external.items()},
        "profiles": tuple(profile.name for profile in recipe.profiles),
        **_ranges(recipe),
        **settings,
        "plugins": tuple(digest[:_SHORT] for digest in recipe.plugins),
        "float64": f"revision {recipe.float64}" if recipe.float64 else None,
        "backend": recipe.backend,
        "library": recipe.library,
        "cuda": recipe.cuda,
        **recipe.host,
        **{f"pass {name}": f"revision {revision}" for name, revision in recipe.passes},
        **{f"converter {name}": version for name, version in recipe.converters.items()},
    }
    if cut := recipe.partition:
        fields["partition"] = f"revision {cut.revision}"
        fields["cpu_nodes"] = cut.cpu_nodes
        fields["traced data"] = cut.data and cut.data[:_SHORT]
    return {name: _text(value) for name, value in fields.items()}


def differences(published: Recipe, wanted: Recipe) -> list[Difference]:
    old, new = describe(published), describe(wanted)
    return [
        Difference(name, old.get(name, "none"), new.get(name, "none"))
        for name in new | old
        if old.get(name) != new.get(name)
    ]


def summary(changes: list[Difference]) -> str:
    shown = [f"{name} {old} -> {new}" for name, old, new in changes[:_MOST_IN_SUMMARY]]
    if more := len(changes) - len(shown):
        shown.append(f"and {more} more")
    return ", ".join(shown) or "the recipe changed"


def _ranges(recipe: Recipe) -> dict[str, object]:
    return {
        f"{kind} {name}{profile.name and ' in '}{profile.name}": span
        for profile in recipe.profiles or [ProfileRanges("", recipe.shapes, recipe.values)]
        for kind, ranges in (("shape", profile.shapes), ("values", profile.values))
        for name, span in ranges.items()
    }


def _text(value: object) -> str:
    if isinstance(value, tuple):
        return " ".join(map(str, value)) or "none"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
