"""`--json`: one object on standard output, with a schema number, even if the command fails."""

from collections.abc import Mapping

import click
import msgspec

from trtd.base.text import printable

SCHEMA = 1
_ASKED = "trtd.json"


def _remember_json(ctx: click.Context, param: click.Parameter, asked: bool) -> bool:
    ctx.meta[_ASKED] = asked
    return asked


def expect_json(ctx: click.Context, command: click.Command, words: list[str]) -> None:
    """Click reads no flag at all from a line that it cannot parse."""
    has_option = any(param.callback is _remember_json for param in command.params)
    ctx.meta[_ASKED] = has_option and "--json" in words


json_option = click.option(
    "--json", "as_json", is_flag=True, is_eager=True, callback=_remember_json, help="Print JSON."
)


def print_json(fields: Mapping[str, object]) -> None:
    print_document({"schema": SCHEMA, "error": None, **fields})


def print_document(document: object) -> None:
    """For a report that has a schema number of its own."""
    try:
        encoded = msgspec.json.encode(document, enc_hook=str)
    except UnicodeEncodeError:  # Rare, and mending would slow a large `status` down.
        encoded = msgspec.json.encode(_valid(msgspec.to_builtins(document, enc_hook=str)))
    click.echo(msgspec.json.format(encoded))


def print_json_error(ctx: click.Context, message: str) -> None:
    if ctx.meta.get(_ASKED):
        print_json({"error": message})


def _valid(value: object) -> object:
    """A path may hold bytes that are not UTF-8."""
    if isinstance(value, dict):
        return {key: _valid(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_valid, value))
    return printable(value) if isinstance(value, str) else value
