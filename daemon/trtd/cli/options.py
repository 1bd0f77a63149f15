"""Options and arguments that several commands share."""

import contextlib
from collections.abc import Callable
from typing import Any

import click

from trtd.base.errors import TrtdError
from trtd.config.units import parse_duration
from trtd.control.messages import Selection
from trtd.status.location import folder_alone, locate
from trtd.status.reader import fetch
from trtd.status.stored import read_report
from trtd.store.layout import Layout


class Parsed(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """Reads a flag with the function that reads the same setting in a file."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _complete_slots(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    with ctx.scope(cleanup=False), contextlib.suppress(TrtdError):
        file, engines = ctx.params.get("config_file"), ctx.params.get("engines")
        if folder := folder_alone(file, engines):
            rows = fetch(folder, Selection()).engines
        else:
            rows = read_report(Layout.of(locate(file, engines))).engines
        names = {row.slot.label if "@" in typed else row.model for row in rows}
        return sorted(name for name in names if name.startswith(typed))
    return []


config_option = click.option(
    "--config", "config_file", metavar="FILE", type=click.Path(), help="The configuration file."
)
engines_option = click.option(
    "--engines",
    metavar="DIR",
    type=click.Path(readable=False),
    help="Read this engines_dir, with no configuration or daemon. Also TRTD_ENGINES.",
)
target_option = click.option("--target", metavar="NAME", help="Only this target.")
timeout_option = click.option(
    "--timeout", type=Parsed("duration", parse_duration), help="Give up after this long, like 10m."
)
backend_option = click.option(
    "--backend",
    type=click.Choice(["auto", "tensorrt", "tensorrt-rtx", "onnxruntime"], case_sensitive=False),
    help="What builds the engines.",
)
python_option = click.option(
    "--python", metavar="FILE", type=click.Path(), help="The interpreter whose TensorRT to use."
)
optional_selectors = click.argument(
    "selectors", metavar="[SEL]...", nargs=-1, shell_complete=_complete_slots
)
required_selectors = click.argument(
    "selectors", metavar="SEL...", nargs=-1, required=True, shell_complete=_complete_slots
)
one_selector = click.argument("selector", metavar="MODEL[@PROFILE]", shell_complete=_complete_slots)
