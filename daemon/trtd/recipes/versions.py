"""What of a recipe is its model's version, and stays the same from one host to another."""

from msgspec import structs

from trtd.recipes.recipe import Recipe, fingerprint

# The settings that say which GPUs and libraries an engine is for.
HOST_SETTINGS = (
    "compute_capabilities",
    "hardware_compatibility",
    "version_compatible",
    "tactic_sources",
)
_HOST_FIELDS = ("plugins", "passes", "converters", "float64", "backend", "library", "cuda", "host")
_NO_HOST = Recipe(format=0, model="", backend="", library="")


def on_host_of(recipe: Recipe, other: Recipe) -> Recipe:
    """The model, settings and ranges of `recipe`, for the host and tools of `other`."""
    settings = {name: getattr(other.settings, name) for name in (*HOST_SETTINGS, "least_block")}
    revision = other.partition.revision if other.partition else 0
    return structs.replace(
        recipe,
        settings=structs.replace(recipe.settings, **settings),
        partition=recipe.partition and structs.replace(recipe.partition, revision=revision),
        **{name: getattr(other, name) for name in _HOST_FIELDS},
    )


def version_key(recipe: Recipe) -> str:
    """Equal for the engines of one model, settings and ranges, whatever hosts they are for."""
    return fingerprint(on_host_of(recipe, _NO_HOST))
