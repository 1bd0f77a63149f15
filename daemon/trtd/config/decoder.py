"""Turns TOML tables into the schema's structs. An error names the file, the key and the cure.

The walk is ours, since msgspec's own errors omit the keys of tables.
"""

import functools
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, cast, get_args, get_origin

import msgspec
from msgspec import Struct

from trtd.base.errors import ConfigError, did_you_mean, quoted
from trtd.base.secrets import HIDDEN, hide, looks_secret
from trtd.config.syntax import toml_key

S = TypeVar("S", bound=Struct)

_PLAIN = {
    bool: "true or false, without quotes",
    int: "a whole number, without quotes",
    float: "a number, without quotes",
    str: "text, in quotes",
}


class Parse(NamedTuple):
    """Annotates a field with the function that reads it, which raises ValueError with a cure."""

    read: Callable[[Any], object]


def decode(table: dict[str, Any], schema: type[S], label: str, folder: Path) -> S:
    """Read `table`, which came from the file called `label`. Relative paths start at `folder`."""
    return cast(S, _Decoder(label, folder, schema).value(table, schema, ""))


@functools.cache
def _fields(schema: type[Struct]) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.name: field for field in msgspec.structs.fields(schema)}


class _Decoder(NamedTuple):
    label: str
    folder: Path
    root: type[Struct]

    def value(self, raw: Any, kind: Any, key: str) -> object:
        try:
            return self._value(raw, kind, key)
        except ValueError as error:
            where = f"{self.label}: {key}" if key else self.label
            fault = _without_secret(str(error), raw)
            raise ConfigError(f"{where}: {fault.rstrip('.')}.".replace("?.", "?")) from None

    def _value(self, raw: Any, kind: Any, key: str) -> object:
        origin, args = get_origin(kind), get_args(kind)
        if origin in (Union, UnionType):
            members = [arg for arg in args if arg is not NoneType]
            return self._value(raw, _by_kind(raw, members) if members[1:] else members[0], key)
        if origin is Annotated and isinstance(args[1], Parse):
            return args[1].read(raw)
        if origin is Literal:
            if (word := str(raw).strip().lower()) in args:
                return word
            raise ValueError(f'"{raw}" is not one of {quoted(args)}')
        if origin is dict:
            return {
                str(self.value(name, args[0], key)): self.value(item, args[1], _dotted(key, name))
                for name, item in _table(raw).items()
            }
        if origin is tuple:
            if not isinstance(raw, list):
                raise ValueError("it must be a list, in square brackets")
            return tuple(self.value(item, args[0], f"{key}[{i}]") for i, item in enumerate(raw))
        if kind is Path:
            if not isinstance(raw, str) or not raw or "\0" in raw:
                raise ValueError("it must be a path, in quotes")
            return Path(os.path.abspath(self.folder / os.path.expanduser(raw)))
        if _is_struct(kind):
            return self._struct(_table(raw), kind, key)
        return _plain(raw, kind)

    def _struct(self, table: dict[str, Any], schema: type[S], key: str) -> S:
        fields = _fields(schema)
        for name in table:
            if name not in fields:
                hint = _hint_for_unknown(name.lower(), schema, key, self.root)
                shown = _dotted(key, name) if not looks_secret(name) else f"{key}.{HIDDEN}"
                raise ConfigError(f'{self.label}: unknown key "{shown.lstrip(".")}".{hint}')
        for name, field in fields.items():
            if field.required and name not in table:
                raise ValueError(f'the key "{name}" is required. Add it')
        return schema(
            **{
                name: self.value(raw, fields[name].type, _dotted(key, name))
                for name, raw in table.items()
            }
        )


def _without_secret(fault: str, raw: object) -> str:
    """A parser may quote what it was given, and Python's own errors quote a part of it."""
    if not looks_secret(text := str(raw)):
        return fault
    parts = (part for part in re.findall(r"'([^']+)'", fault) if part in text)
    return hide(fault, [text, *parts])


def _by_kind(raw: object, schemas: list[type[Struct]]) -> type[Struct]:
    kinds = {get_args(_fields(schema)["kind"].type)[0]: schema for schema in schemas}
    if (kind := str(_table(raw).get("kind")).strip().lower()) not in kinds:
        raise ValueError(f"its kind must be one of {quoted(kinds)}")
    return kinds[kind]


def _plain(raw: object, kind: Any) -> object:
    base = get_args(kind)[0] if get_origin(kind) is Annotated else kind
    if type(raw) is not base and (base, type(raw)) != (float, int):
        raise ValueError(f"it must be {_PLAIN[base]}")
    return msgspec.convert(raw, kind)


def _hint_for_unknown(name: str, schema: type[Struct], key: str, root: type[Struct]) -> str:
    fields = _fields(schema)
    if name not in fields:
        # Below this table first: "precision" in [targets.a] means [targets.a.build].
        for section, keys in (*_sections(schema, re.sub(r"\[\d+\]", "", key)), *_sections(root)):
            if name in keys and section:
                return f" It belongs under [{section}]."
            if name in keys:
                return " It belongs at the top, above every [section]."
    return did_you_mean(name, fields) or f" Valid keys: {quoted(fields, 30)}."


def _sections(schema: type[Struct], key: str = "") -> Iterator[tuple[str, Collection[str]]]:
    """The header and keys of `schema`'s own table, and of each one directly below it."""
    yield key, _fields(schema)
    for name, field in _fields(schema).items():
        header = _dotted(key, name)
        if get_origin(field.type) is dict:
            header += ".NAME"
        elif get_origin(field.type) is tuple:
            header = f"[{header}]"
        for kind in (field.type, *get_args(field.type)):
            if _is_struct(kind):
                yield header, _fields(kind)


def _is_struct(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, Struct)


def _table(raw: object) -> dict[str, Any]:
    if not isinstance(raw, dict):
        raise ValueError("it must be a table: a [section], or { key = value }")
    return raw


def _dotted(key: str, name: str) -> str:
    return f"{key}.{toml_key(name)}" if key else toml_key(name)
