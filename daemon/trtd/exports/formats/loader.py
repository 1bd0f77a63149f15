"""Whether a consumer can load a plan that needs more than TensorRT's plain runtime."""

from collections.abc import Iterator
from typing import NamedTuple

from trtd.recipes.recipe import Recipe


class Loader(NamedTuple):
    """For each `[build]` key, what the consumer must be given. None if nothing will do."""

    version_compatible: str | None = None  # Such a plan holds host code, which must be allowed.
    plugins: str | None = None

    def why_refused(self, consumer: str, recipe: Recipe) -> str | None:
        if recipe.settings.version_compatible and not self.version_compatible:
            return (
                f"{consumer} cannot load a plan that was built with version_compatible, since it "
                "allows no host code in a plan. Build it with version_compatible = false."
            )
        if recipe.plugins and not self.plugins:
            return (
                f"{consumer} cannot load a plan that was built with plugins, since it loads no "
                "plugin libraries. If the model needs none, build it with plugins = []."
            )
        return None

    def needs(self, recipe: Recipe) -> Iterator[str]:
        if recipe.settings.version_compatible and self.version_compatible:
            yield f"it was built with version_compatible, so {self.version_compatible}."
        if recipe.plugins and self.plugins:
            yield f"it was built with plugins, so {self.plugins}."
