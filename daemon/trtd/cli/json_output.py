"""`--json`: one object on standard output, with a schema number, even if the command fails."""

from collections.abc import Mapping

import click
import msgspec

from trtd.base.text import printable

SCHEMA = 1
_OWED = "trtd.json"  # Set while the object has yet to be printed.


def _remember_json(ctx: click.Context, param: click.Parameter, asked: bool) -> bool:
    ctx.meta[_OWED] = asked
    return asked


def expect_json(ctx: click.Context, words: list[str]) -> None:
    """Click reads no flag at all from a line that it cannot parse."""
    ctx.meta[_OWED] = "--json" in words


json_option = click.option(
    "--json",
    "as_json",
    is_flag=True,
    is_eager=True,
    callback=_remember_json,
    help="Print one JSON object.",
)


def print_json(fields: Mapping[str, object]) -> None:
    click.get_current_context().meta[_OWED] = False
    click.echo(msgspec.json.format(json_line(fields)))


def json_line(fields: Mapping[str, object]) -> bytes:
    document = {"schema": SCHEMA, "error": None, **fields}
    try:
        return msgspec.json.encode(document, enc_hook=str)
    except UnicodeEncodeError:  # Rare, and mending would slow a large `status` down.
        return msgspec.json.encode(_valid(msgspec.to_builtins(document, enc_hook=str)))


def print_json_error(ctx: click.Context, message: str) -> None:
    """On one line, since it may end the lines of `status --watch`."""
    if ctx.meta.pop(_OWED, False):
        click.echo(json_line({"error": message}))


def _valid(value: object) -> object:
    """A path may hold bytes that are not UTF-8."""
    if isinstance(value, dict):
        return {key: _valid(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_valid, value))
    return printable(value) if isinstance(value, str) else value
