"""The optimisation profiles of a recipe, of which a combined plan has several."""

from __future__ import annotations

from trtd.runtime.protocol import ProfileRanges, Recipe


def profiles_of(recipe: Recipe) -> list[ProfileRanges]:
    """In the order of their indexes."""
    alone = ProfileRanges(name="", shapes=recipe["shapes"], values=recipe["values"])
    return recipe.get("profiles") or [alone]


def index_in_use(recipe: Recipe) -> int:
    """Of the profile whose ranges are the recipe's own."""
    ranges = [(each["shapes"], each["values"]) for each in profiles_of(recipe)]
    return ranges.index((recipe["shapes"], recipe["values"]))
