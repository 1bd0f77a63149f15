"""Everything that decides an engine's content, as plain data. Its SHA-256 is the key."""

import functools
import hashlib

import msgspec
from msgspec import Struct, structs

from trtd.base.modes import FixedInputs, Intervals
from trtd.config.profiles import Range
from trtd.recipes.settings import Settings
from trtd.runtime import protocol

CONVERTER = "converter"


class Partition(Struct, frozen=True):
    """How a model is cut. Its entry then holds graphs, and each piece has a recipe of its own."""

    revision: int
    cpu_nodes: tuple[str, ...] = ()
    data: str | None = None  # The digest of the samples that are traced.


class ProfileRanges(Struct, frozen=True):
    name: str
    shapes: dict[str, Range] = {}
    values: dict[str, Range] = {}


class Recipe(Struct, frozen=True, kw_only=True):
    """Defaults are left out of the key, so a field added later rebuilds nothing."""

    format: int
    model: str
    external: dict[str, str] = {}
    shapes: dict[str, Range] = {}
    values: dict[str, Range] = {}
    settings: Settings = Settings()
    plugins: tuple[str, ...] = ()
    passes: tuple[tuple[str, int], ...] = ()  # Each one's name and revision.
    converters: dict[str, str] = {}  # The versions of what the passes use.
    backend: str
    library: str
    cuda: int | None = None
    host: dict[str, str | int] = {}
    partition: Partition | None = None
    # Of a combined plan, by index. `shapes` and `values` are then those of the first.
    profiles: tuple[ProfileRanges, ...] = ()
    float64: int = 0  # The revision of its review, if the model has any and the backend narrows it.
    # Of a model that trtd has split: the values that each of these `fixed` inputs stands for.
    mode: dict[str, Intervals] = {}

    @property
    def key(self) -> str:
        return fingerprint(self)

    @property
    def fixed_inputs(self) -> FixedInputs:
        return FixedInputs(self.settings.fixed, self.mode)

    def has_model_of(self, other: "Recipe") -> bool:
        return (self.model, self.external) == (other.model, other.external)

    def for_profile(self, name: str) -> "Recipe":
        """With the ranges that this profile has in a combined plan. Its key names no entry."""
        own = next((each for each in self.profiles if each.name == name), self)
        return structs.replace(self, shapes=own.shapes, values=own.values)

    def conversion(self) -> "Recipe | None":
        """The recipe of the converted graph, which all profiles and targets share."""
        if not self.converters:
            return None
        return Recipe(
            format=self.format,
            model=self.model,
            external=self.external,
            settings=self.settings.for_conversion(),
            passes=self.passes,
            converters=self.converters,
            backend=CONVERTER,
            library="",
        )

    def with_defaults(self) -> protocol.Recipe:
        fields = structs.asdict(self) | {"settings": structs.asdict(self.settings)}
        spelt: protocol.Recipe = msgspec.to_builtins(fields)
        return spelt


def fingerprint(value: Struct) -> str:
    return hashlib.sha256(msgspec.json.encode(_without_defaults(value), order="sorted")).hexdigest()


def _without_defaults(value: object) -> object:
    # msgspec's `omit_defaults` compares by identity, which an equal value need not have.
    if not isinstance(value, Struct):
        return value
    defaults = _defaults(value.__class__)
    return {
        name: _without_defaults(item)
        for name, item in structs.asdict(value).items()
        if item != defaults[name]
    }


@functools.cache
def _defaults(kind: type[Struct]) -> dict[str, object]:
    return {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in structs.fields(kind)
    }
