"""The `[build]` table and the shapes that the flags of `build` add up to."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin

from msgspec import structs

from trtd.base.errors import ConfigError
from trtd.config.build import BuildConfig
from trtd.config.decoder import decode
from trtd.config.profiles import InputRanges, Profile, Range, Span, parse_dim, parse_numbers
from trtd.config.syntax import parse_toml
from trtd.models.info import ModelInfo, Tensor

_LISTS = {
    field.name
    for field in structs.fields(BuildConfig)
    if any(get_origin(kind) is tuple for kind in get_args(field.type))
}
Shapes = dict[str, tuple[int, ...]]


class Setting(NamedTuple):
    flag: str
    key: tuple[str, ...]
    value: object  # None if the flag was not given.


def parse_setting(text: str) -> Setting:
    """`KEY=VALUE` as in a file, except that text needs no quotes and a list no brackets."""
    name, equals, typed = (part.strip() for part in text.partition("="))
    if not equals or not name or not typed:
        raise ValueError(f'"{text}" is not KEY=VALUE. Write it like tf32=false')
    first, *rest = _key(name.removeprefix("build."))
    key = (first.replace("-", "_"), *rest)
    if key[0] in _LISTS and not typed.startswith("["):
        return Setting(f"--set {name}", key, [_word(item) for item in typed.split(",")])
    return Setting(f"--set {name}", key, _value(typed, key[0] in _LISTS))


def merged(settings: Iterable[Setting]) -> BuildConfig:
    table: dict[str, Any] = {}
    set_by: dict[tuple[str, ...], str] = {}
    for flag, key, value in (leaf for setting in settings for leaf in _leaves(setting)):
        inner: Any = table
        for part in key[:-1]:
            inner = inner.setdefault(part, {}) if isinstance(inner, dict) else None
        if not isinstance(inner, dict) or _folded(inner.setdefault(key[-1], value)) != _folded(
            value
        ):
            other = set_by.get(key) or set_by[key[:1]]
            raise ConfigError(f"{other} and {flag} disagree about {key[0]}. Keep one.")
        set_by[key] = set_by[key[:1]] = flag
    return decode(table, BuildConfig, "--set", Path.cwd())


def _leaves(setting: Setting) -> list[Setting]:
    flag, key, value = setting
    if isinstance(value, dict) and value:
        parts = (Setting(flag, (*key, name), item) for name, item in value.items())
        return [leaf for part in parts for leaf in _leaves(part)]
    return [] if value is None else [setting]


def _folded(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _key(name: str) -> list[str]:
    return [part.strip('"') for part in re.findall(r'"[^"]*"|[^.]+', name)] or [name]


def _word(text: str) -> str:
    return text.strip().strip("\"'")


def _value(typed: str, is_list: bool) -> object:
    if typed.lower() in ("true", "false"):
        return typed.lower() == "true"
    try:
        table = parse_toml(f"value = {typed}".encode(errors="surrogateescape"), "--set")
    except ConfigError:
        # A shell takes the quotes out of ["a", "b"].
        if is_list and typed.endswith("]"):
            return [_word(item) for item in typed[1:-1].split(",")]
        return typed
    return table["value"] if len(table) == 1 else typed


def parse_named_dim(text: str) -> tuple[str, Span | str]:
    name, equals, value = text.rpartition("=")
    if not equals or not name:
        raise ValueError(f'"{text}" has no name. Write it like sequence_length=1,128,512')
    return name.strip(), parse_dim(value)


def parse_trtexec_shapes(text: str) -> Shapes:
    shapes = {}
    for part in text.split(","):
        name, colon, shape = part.strip().rpartition(":")
        if not colon or not name:
            raise ValueError(f'"{part}" names no input. Write it like x:1x3x224x224,y:1x4')
        shapes[name.strip("'\"")] = parse_numbers(shape)
    return shapes


@dataclass(frozen=True)
class ShapeFlags:
    batch: Span | None
    dims: dict[str, Span | str]
    min: Shapes
    opt: Shapes
    max: Shapes

    def profile(self, info: ModelInfo) -> Profile | None:
        """What the flags say, or None if there are none."""
        inputs = {name: self._ranges(name, info) for name in self.min | self.opt | self.max}
        return Profile(self.batch, self.dims, inputs) if self.batch or self.dims or inputs else None

    def _ranges(self, name: str, info: ModelInfo) -> InputRanges:
        opt = self.opt.get(name) or self.max.get(name) or self.min[name]
        given = Range(self.min.get(name, opt), opt, self.max.get(name, opt))
        if not len(given.min) == len(given.opt) == len(given.max):
            raise ConfigError(f'The shapes of "{name}" differ in rank. Give each one every axis.')
        if any(tensor.name == name and _takes_values(tensor, opt) for tensor in info.inputs):
            return InputRanges(values=given)
        return InputRanges(shape=given)


def _takes_values(tensor: Tensor, numbers: tuple[int, ...]) -> bool:
    """As in trtexec, a shape tensor's "shape" is its values."""
    shape = tensor.shape or (1,)
    # Several numbers cannot be the shape of a list, so they are values even for floats.
    is_typed = tensor.dtype.startswith("int") or (len(numbers) > 1 and "float" in tensor.dtype)
    return is_typed and shape == (len(numbers),) and shape != numbers
