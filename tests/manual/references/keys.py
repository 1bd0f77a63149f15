"""Every key of the configuration, with the text under its field in `trtd.config`."""

import ast
import functools
import inspect
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Literal, NamedTuple, Union, get_args, get_origin

from msgspec import Struct, structs

from trtd.config.decoder import Parse
from trtd.config.schema import Config, Sidecar
from trtd.config.units import format_duration, format_size

# The page that explains each table.
PAGES = {
    "watch": "models.md",
    "audit": "staleness.md#the-audit",
    "workers": "operating.md#controlling-builds",
    "store": "operating.md#disk",
    "targets": "gpus.md#targets",
    "profiles": "shapes.md#writing-a-profile",
    "metrics": "metrics.md",
    "hooks": "hooks.md",
    "exports": "exports.md",
    "remote": "fleet.md#shared-cache",
    "pool": "fleet.md#builder-pool",
    "sources": "sources.md",
    "images": "samples.md#images",
    "audio": "samples.md#sound",
}
TYPES = {bool: "boolean", int: "integer", float: "number", str: "text", Path: "path"}
# By the function that reads the key, where its Python type would say too little.
PARSED_TYPES = {
    "parse_duration": "duration",
    "parse_period": "duration",
    "parse_schedule": "duration or crontab line",
    "parse_size": "size",
    "parse_window": "text",
    "parse_jobs": "integer",
    "parse_span": "range",
    "parse_address": "address",
    "parse_pool_address": "address",
    "parse_command": "command",
}
TABLES = {field.name: field for root in (Config, Sidecar) for field in structs.fields(root)}


class Key(NamedTuple):
    name: str
    field: structs.FieldInfo
    meaning: str
    stated_default: str

    @property
    def default(self) -> object:
        factory = self.field.default_factory
        return factory() if callable(factory) else self.field.default


def lines() -> Iterator[str]:
    yield from ("", "### Top level", "")
    yield from (_entry(key) for key in _own_keys(Config, "") if not _tables_in(key.field.type))
    for name, field in TABLES.items():
        if tables := _tables_in(field.type):
            header = {dict: f"[{name}.NAME]", tuple: f"[[{name}]]"}.get(get_origin(field.type))
            title = f"`{header or f'[{name}]'}`"
            yield from (
                "",
                f"### [{title}]({PAGES[name]})" if name in PAGES else f"### {title}",
                "",
            )
            yield from _entries(tables)


def keys_of(table: type[Struct], prefix: str = "") -> Iterator[Key]:
    """A table within it is spelt out, unless it has a section of its own."""
    for key in _own_keys(table, prefix):
        if (inner := _tables_in(key.field.type)) and key.name not in TABLES:
            yield from keys_of(inner[0], f"{key.name}.")
        else:
            yield key


def _entries(tables: list[type[Struct]]) -> Iterator[str]:
    """Several tables differ by their `kind`, and a key that some lack names the others."""
    owners: dict[str, list[tuple[type[Struct], Key]]] = {}
    for table in tables:
        for key in keys_of(table):
            owners.setdefault(key.name, []).append((table, key))
    for found in owners.values():
        key = max((key for _, key in found), key=lambda key: key.meaning)
        kind = ", ".join(dict.fromkeys(_type_of(key.field.type) for _, key in found))
        if len(found) < len(tables):
            kinds = (get_args(table.__annotations__["kind"])[0] for table, _ in found)
            kind += f"; for {', '.join(kinds)}"
        yield _entry(key, kind)


def _entry(key: Key, kind: str = "") -> str:
    assert key.meaning, f"Describe the key {key.name} in a string under its field."
    kind = kind or _type_of(key.field.type)
    if key.stated_default:
        return f"- `{key.name}` ({kind}): {key.meaning} Default: {key.stated_default}."
    if key.field.required:
        return f"- `{key.name}` ({kind}; required): {key.meaning}"
    if key.default in (None, "", (), {}) or isinstance(key.default, Struct):
        return f"- `{key.name}` ({kind}): {key.meaning}"
    return f"- `{key.name}` ({kind}): {key.meaning} Default: `{_toml(key.default, kind)}`."


def _toml(value: object, kind: str) -> str:
    if kind.startswith("duration"):
        value = format_duration(value)
    elif kind == "size":
        value = format_size(value).replace(" ", "")
    return json.dumps(value)


def _type_of(kind: object) -> str:
    origin, args = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return _type_of(next(arg for arg in args if arg is not NoneType))
    if origin is Literal:
        return ", ".join(f'`"{word}"`' for word in args)
    if origin is Annotated and isinstance(args[1], Parse):
        return PARSED_TYPES.get(args[1].read.__name__) or _type_of(args[0])
    if origin is Annotated and args[1].le is not None:
        return f"{args[1].ge} to {args[1].le}"
    if origin is Annotated:
        return _type_of(args[0])
    return (
        "list"
        if origin is tuple
        else "table"
        if origin is dict or _tables_in(kind)
        else TYPES[kind]
    )


def _tables_in(kind: object) -> list[type[Struct]]:
    if hasattr(kind, "__struct_fields__") and get_origin(kind) is None:
        return [kind]
    inner = () if get_origin(kind) is Annotated else get_args(kind)
    return [table for each in inner for table in _tables_in(each)]


def _own_keys(table: type[Struct], prefix: str) -> Iterator[Key]:
    bases = table.__mro__[: table.__mro__.index(Struct)]
    for field in structs.fields(table):
        texts = (_texts_in(base).get(field.name) for base in bases)
        meaning, _, default = next(filter(None, texts), "").partition(" Default: ")
        yield Key(prefix + field.name, field, meaning, default.removesuffix("."))


@functools.cache
def _texts_in(table: type[Struct]) -> dict[str, str]:
    """Python keeps no string that follows a field, so it is read from the source."""
    body = ast.parse(inspect.getsource(table)).body[0].body
    return {
        field.target.id: " ".join(after.value.value.split())
        for field, after in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }
