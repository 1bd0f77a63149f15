"""`build`: one file to one engine, with no daemon and no configuration."""

import asyncio
import os
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar

import click

from trtd.app.activity import Activity
from trtd.app.single import Built, build_single
from trtd.base import disk, logs
from trtd.base.console import warn
from trtd.base.modes import whole_profile
from trtd.base.precisions import PRECISIONS, Precision
from trtd.base.processes import end_on_sigterm
from trtd.base.text import escape_controls
from trtd.cli import display, options
from trtd.cli.build_settings import (
    Setting,
    ShapeFlags,
    Shapes,
    merged,
    parse_named_dim,
    parse_setting,
    parse_trtexec_shapes,
)
from trtd.cli.delivery import BUILD_FORMATS, Delivery
from trtd.cli.json_output import json_option, print_json
from trtd.cli.model_argument import given_model, named_config, to_build
from trtd.cli.options import Parsed
from trtd.cli.trtexec import TakesTrtexecFlags, flagged_precisions, trtexec_options
from trtd.config.profiles import Span, parse_span
from trtd.config.schema import Config
from trtd.config.units import format_duration, format_size, parse_size
from trtd.models.discovery import ModelFile
from trtd.recipes.gates import lowest_precision
from trtd.recipes.recipe import Recipe
from trtd.status.wording import short_accuracy, short_ranges

T = TypeVar("T")

POLL = 0.1

_SHAPES = Parsed("shapes", parse_trtexec_shapes)
batch_option = click.option(
    "--batch", type=Parsed("range", parse_span), help="The first axis, like 1,8,32."
)
dim_option = click.option(
    "--dim",
    "dims",
    type=Parsed("name=range", parse_named_dim),
    multiple=True,
    help="A named axis, like sequence_length=1,128,512.",
)
profile_option = click.option(
    "--profile", metavar="NAME", help="Only this one of the sidecar's profiles."
)
calibration_option = click.option(
    "--calibration",
    type=click.Path(exists=True, path_type=Path),
    help="Sample inputs: an .npz or .txt file, or a folder of .npz files, images or sounds.",
)


@click.command(cls=TakesTrtexecFlags)
@click.argument("model", type=click.Path(readable=False))
@click.option(
    "-o",
    "--output",
    "--saveEngine",
    "output",
    type=click.Path(),
    help="A file or folder. Default: ./NAME.engine",
)
@click.option(
    "--format",
    type=click.Choice(BUILD_FORMATS, case_sensitive=False),
    default="plan",
    help="Which consumer the files are for.",
)
@batch_option
@dim_option
@click.option("--minShapes", "min_shapes", type=_SHAPES, help="The smallest, like x:1x3,y:1x4.")
@click.option("--optShapes", "--shapes", "opt_shapes", type=_SHAPES, help="Those to tune for.")
@click.option("--maxShapes", "max_shapes", type=_SHAPES, help="The largest.")
@profile_option
@click.option(
    "--precision",
    type=click.Choice(PRECISIONS, case_sensitive=False),
    help="Convert the model to this, and check its accuracy.",
)
@calibration_option
@click.option(
    "--workspace", type=Parsed("size", parse_size), help="The builder's limit, like 4GiB."
)
@click.option("--dynamic-batch", is_flag=True, help="Free the batch of a static export.")
@click.option(
    "--save-onnx",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write the graph that the builder was given.",
)
@click.option(
    "--set",
    "assignments",
    metavar="KEY=VALUE",
    type=Parsed("setting", parse_setting),
    multiple=True,
    help="Any [build] key, like tf32=false. May be repeated.",
)
@trtexec_options
@json_option
@options.backend_option
@options.python_option
@options.target_option
@options.config_option
def build(
    model: str,
    output: str | None,
    format: str,
    batch: Span | None,
    dims: tuple[tuple[str, Span | str], ...],
    min_shapes: Shapes | None,
    opt_shapes: Shapes | None,
    max_shapes: Shapes | None,
    profile: str | None,
    precision: Precision | None,
    calibration: Path | None,
    workspace: int | None,
    dynamic_batch: bool,
    save_onnx: Path | None,
    assignments: tuple[Setting, ...],
    pool_size: int | None,
    level: int | None,
    no_tf32: bool,
    as_json: bool,
    target: str | None,
    config_file: str | None,
    **flags: Any,
) -> None:
    """Build one model, and print where it went.

    MODEL is an .onnx file, or the name of a model in models_dir or a source. Its sidecar applies,
    and flags win over it. For a file, a configuration applies only if you name one.

    \b
    Examples:
      trtd build bert.onnx --dim sequence_length=1,128,512 --precision fp16
      trtd build yolo11n.onnx --format ultralytics -o yolo11n.engine
      trtd build --onnx=resnet50.onnx --saveEngine=resnet50.plan --fp16
    """
    if as_json and output and _is_standard_output(output):
        raise click.UsageError("--json needs standard output for itself. Give -o a file.")
    higher = flagged_precisions(flags)
    lowest = higher.pop() if higher else None
    settings = merged(
        [
            Setting("--precision", ("precision",), precision),
            Setting(f"--{lowest}", ("precision",), lowest),
            Setting(
                "--calibration",
                ("calibration", "data"),
                calibration and os.path.abspath(calibration),
            ),
            Setting("--workspace", ("workspace",), _in_bytes(workspace)),
            Setting("--memPoolSize", ("workspace",), _in_bytes(pool_size)),
            Setting("--builderOptimizationLevel", ("optimization_level",), level),
            Setting("--noTF32", ("tf32",), False if no_tf32 else None),
            Setting("--dynamic-batch", ("dynamic_batch",), dynamic_batch or None),
            *assignments,
        ]
    )
    for name in higher:
        click.echo(
            f"note: --{name} has no effect beside --{lowest}: an engine has one precision", err=True
        )
    given = given_model(model, config_file, flags)
    file, config = given.file, given.config or named_config(config_file, flags)
    config, found = to_build(given, config.with_one_target(target), settings)
    shapes = ShapeFlags(batch, dict(dims), min_shapes or {}, opt_shapes or {}, max_shapes or {})
    logs.configure()
    end_on_sigterm()
    delivery = Delivery(file, output, format)
    work = with_progress(config, found, shapes, profile, save_onnx, check=delivery.check)
    built = asyncio.run(work)
    for note in dict.fromkeys(note for one in built.values() for note in one.notes):
        having = [name for name, one in built.items() if note in one.notes]
        of_mode = len(having) < len(built) and having[0] != whole_profile(having[0])
        where = f"{', '.join(having)}: " if of_mode else ""
        click.echo(escape_controls(f"note: {where}{note}"), err=True)
    for summary in dict.fromkeys(
        r.summary for one in built.values() for r in one.entry.manifest.repairs
    ):
        click.echo(escape_controls(f"repaired: {summary}"), err=True)
    # A combined plan is written once, under the name of its first profile.
    later = {p.name for one in built.values() for p in one.entry.manifest.profiles if p.index}
    built = {name: one for name, one in built.items() if name not in later}
    results, base = [], os.path.basename(given.found.name) if given.found else file.stem
    for name, one in built.items():
        stem = base if len(built) == 1 else f"{base}@{name}"
        paths = delivery.deliver(one.entry, stem, is_one_of_several=len(built) > 1)
        warnings = list(delivery.warnings(one.entry.manifest, paths[-1]))
        for text in warnings:
            warn(text)
        click.echo(_outcome(name, one), err=True)
        if as_json:
            results.append(_result(name, one, paths, warnings))
        else:
            click.echo(paths[-1])
    if as_json:
        print_json({"model": file, "format": format, "engines": results})


def _is_standard_output(path: str) -> bool:
    return path != os.devnull and disk.identity(path) == disk.identity("/dev/stdout") is not None


def _in_bytes(size: int | None) -> str | None:
    return None if size is None else f"{size}B"


def _outcome(profile: str, built: Built) -> str:
    recipe, accuracy = built.entry.manifest.recipe, built.verdict.accuracy
    took = format_duration(built.time.seconds)
    facts = (
        format_size(built.entry.size),
        lowest_precision(recipe, built.spec.model.info, built.entry.manifest.rest_in_fp32),
        short_accuracy(accuracy) if accuracy else None,
        short_ranges(built.entry.manifest.inputs_for(profile)),
    )
    how = "Found in the cache" if built.was_cached else f"Built in {took}"
    return f"{how}: {', '.join(filter(None, facts))}"


def _result(
    profile: str, built: Built, paths: list[Path], warnings: list[str]
) -> dict[str, object]:
    manifest = built.entry.manifest
    return {
        "profile": profile,
        "path": os.path.abspath(paths[-1]),
        "files": list(map(os.path.abspath, paths)),
        "key": manifest.key,
        "cached": built.was_cached,
        "accuracy": built.verdict.accuracy,
        "notes": built.notes,
        "warnings": warnings,
        "manifest": manifest,
    }


async def with_progress(
    config: Config,
    found: ModelFile,
    shapes: ShapeFlags,
    only: str | None,
    onnx_file: Path | None = None,
    to_compare: bool = False,
    check: Callable[[Recipe], None] = lambda recipe: None,
) -> dict[str, Built]:
    activity = Activity(config, found.name)
    work = build_single(config, found, shapes.profile, only, activity, onnx_file, to_compare, check)
    return await following(work, activity)


async def following(work: Coroutine[None, None, T], activity: Activity) -> T:
    task = asyncio.create_task(work)
    with display.following() as update:
        while not (await asyncio.wait([task], timeout=POLL))[0]:
            if rows := activity.rows():
                update(rows)
    return task.result()
