"""`path`: it needs only read access, and no daemon."""

import contextlib
import json
import math
import os
import re
import time
from pathlib import Path

import click
from msgspec import structs

from trtd.base import audience
from trtd.base.console import warn
from trtd.base.errors import TrtdError
from trtd.base.modes import Values, whole_profile
from trtd.base.names import composed, is_model_file
from trtd.cli.options import Parsed, config_option, engines_option, one_selector, target_option
from trtd.config.profiles import parse_numbers
from trtd.config.schema import Config
from trtd.config.units import parse_duration
from trtd.control.messages import Selection
from trtd.status.location import folder_alone, locate
from trtd.status.reader import fetch
from trtd.status.report import Row
from trtd.status.selection import only
from trtd.status.stored import UNREPORTED

POLL = 0.1
PUBLISH_POLLS = 20


def _parse_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, shape = text.rpartition("=")
    if not name:
        raise ValueError(f'"{text}" names no input. Write it like x=4x3x224x224')
    return name, parse_numbers(shape)


def _parse_value(text: str) -> tuple[str, tuple[float, ...]]:
    name, _, value = text.rpartition("=")
    if name:
        with contextlib.suppress(ValueError):
            words = re.split(r"[,x]", value.lower().strip("[]() "))
            numbers = tuple(json.loads(word) for word in words)
            if all(isinstance(n, int | float) and math.isfinite(n) for n in numbers):
                return name, numbers
    raise ValueError(
        f'"{text}" is not an input and its value. Write it like sr=16000, use_cache=true or '
        "size=480,640"
    )


@click.command()
@one_selector
@target_option
@click.option("--usable", is_flag=True, help="Accept a stale engine, if this host can load it.")
@click.option("--resolve", is_flag=True, help="Print the entry's own path, which never changes.")
@click.option(
    "--shape",
    "shapes",
    metavar="INPUT=SHAPE",
    type=Parsed("shape", _parse_shape),
    multiple=True,
    help="Pick the profile by an input's shape, like x=4x3x224x224. May be repeated.",
)
@click.option(
    "--value",
    "values",
    metavar="INPUT=VALUE",
    type=Parsed("value", _parse_value),
    multiple=True,
    help="Pick the engine by an input's value, like sr=16000. May be repeated.",
)
@click.option(
    "--wait",
    type=Parsed("duration", parse_duration),
    help="With --shape or --value: how long to wait for an engine that covers it, like 10m.",
)
@engines_option
@config_option
def path(
    selector: str,
    target: str | None,
    usable: bool,
    resolve: bool,
    shapes: tuple[tuple[str, tuple[int, ...]], ...],
    values: tuple[tuple[str, tuple[float, ...]], ...],
    wait: float | None,
    engines: str | None,
    config_file: str | None,
) -> None:
    """Print the file to load. Exits 1 unless it is current.

    \b
    Example:
      serve --engine "$(trtd path --usable vision/resnet50@small)"
      trtd path vision/resnet50 --shape pixels=4x3x224x224
      trtd path silero_vad --value sr=16000
    """
    if wait is not None and not (shapes or values):
        raise click.UsageError("--wait goes with --shape or --value. Otherwise use `trtd wait`.")
    began = time.monotonic()
    config = folder_alone(config_file, engines) or locate(config_file, engines)
    report = fetch(config, Selection((selector,), target), recheck=True)
    rows = (report.offered if usable else report.wanted) or list(report.engines)
    if shapes or values:
        left = None if wait is None else max(began + wait - time.monotonic(), 0.0)
        row = _covering(config, rows, selector, dict(shapes), dict(values), left)
    else:
        row = only([row for row in rows if not row.detail.idle] or rows, selector)
        if row.profile and whole_profile(row.profile) != row.profile and "=" not in selector:
            # The only mode is still for some values alone, so the client's rule decides.
            row = _covering(config, rows, selector, {}, {}, None)
    problem = next((t.problem for t in report.targets if t.name == row.target), None)
    if not row.path or not (row.loadable if usable else row.is_current):
        raise TrtdError(_refusal(row, problem, usable))
    if audience.is_refused(row.path):
        raise TrtdError(audience.not_allowed(row.path))
    if problem:
        warn(problem)
    click.echo(os.path.realpath(row.path) if resolve else row.path)


def _covering(
    config: Config | Path,
    rows: list[Row],
    selector: str,
    shapes: dict[str, tuple[int, ...]],
    values: Values,
    wait: float | None,
) -> Row:
    """The row whose profile covers the shapes. The client chooses, so the two cannot differ."""
    from trtd.client._lookup import find
    from trtd.client._site import Site

    one_each = {(row.target, row.model): structs.replace(row, profile=None) for row in rows}
    target, model, _ = only(list(one_each.values()), selector).slot
    named, _, last = composed(selector).rpartition("@")
    profile = last if named == composed(model) or is_model_file(named) else None
    site = (
        Site(config, None)
        if isinstance(config, Path)
        else Site(config.engines_dir, config.state_dir)
    )
    engine = find(site, model, profile, shapes, values, target, wait)
    selection = Selection((f"{model}@{engine.profile}",), target)
    # A link appears a moment before the daemon's row says so.
    for _ in range(PUBLISH_POLLS):
        row = fetch(config, selection, recheck=True).engines[0]
        if row.path:
            break
        time.sleep(POLL)
    return row


def _refusal(row: Row, problem: str | None, usable: bool) -> str:
    fault = "not known to be loadable" if usable else "stale"
    if row.reason == UNREPORTED:
        return f"{row.slot.label} has an engine, {row.path}, but {UNREPORTED}."
    has = f"an engine that is {fault}" if row.path else "no engine"
    return f"{row.slot.label} has {has}: {row.error or row.reason or problem or row.state}"
