"""`compare`: one model in several precisions, side by side."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from pathlib import Path

import click
from msgspec import Struct

from trtd.app.single import Built, FailedGate
from trtd.base import logs
from trtd.base.accuracy import Accuracy
from trtd.base.errors import ConfigError, TrtdError, quoted
from trtd.base.precisions import PRECISIONS, Precision
from trtd.base.processes import end_on_sigterm
from trtd.base.text import escape_controls
from trtd.cli import options
from trtd.cli.build import (
    batch_option,
    calibration_option,
    dim_option,
    profile_option,
    with_progress,
)
from trtd.cli.build_settings import ShapeFlags
from trtd.cli.json_output import json_option, print_json
from trtd.cli.model_argument import given_model, named_config, to_build
from trtd.cli.options import Parsed
from trtd.config.build import BuildConfig, Calibration
from trtd.config.profiles import Span
from trtd.config.units import format_size
from trtd.store.manifest import Latency, Memory

_HEADINGS = (
    "PRECISION",
    "PROFILE",
    "SIZE",
    "WEIGHTS",
    "ACTIVATIONS",
    "COSINE",
    "AGREEMENT",
    "LATENCY",
    "KERNELS",
    "",
)


class Figures(Struct, frozen=True, kw_only=True):
    """`--json` prints these, so fields may be added but never changed."""

    precision: Precision
    profile: str | None = None  # None if nothing was built.
    key: str | None = None
    size: int | None = None
    memory: Memory = Memory()
    cosine: float | None = None  # None if nothing was converted, and the engine cannot run here.
    accuracy: Accuracy | None = None
    latency: Latency | None = None
    kernels: int | None = None
    fused_attention: bool | None = None
    error: str | None = None
    notes: tuple[str, ...] = ()


def _parse_precisions(text: str) -> list[str]:
    words = text.lower().replace(",", " ").split()
    if unknown := [word for word in words or [text] if word not in PRECISIONS]:
        raise ValueError(f'"{unknown[0]}" is not one of {quoted(PRECISIONS)}')
    return words


@click.command()
@click.argument("model")
@click.option(
    "--precision",
    "precisions",
    type=Parsed("list", _parse_precisions),
    multiple=True,
    default=["fp32,fp16"],
    help="With commas between them. Default: fp32,fp16",
)
@calibration_option
@batch_option
@dim_option
@profile_option
@json_option
@options.backend_option
@options.python_option
@options.target_option
@options.config_option
def compare(
    model: str,
    precisions: tuple[list[Precision], ...],
    calibration: Path | None,
    batch: Span | None,
    dims: tuple[tuple[str, Span | str], ...],
    profile: str | None,
    as_json: bool,
    target: str | None,
    config_file: str | None,
    **flags: str | None,
) -> None:
    """Compare precisions by size, memory, accuracy and latency.

    It also counts their kernels, and publishes nothing. MODEL is an .onnx file, or the name of a
    model in models_dir or a source.

    \b
    Example:
      trtd compare bert.onnx --precision fp32,fp16,int8 --calibration sentences.txt
    """
    given = given_model(model, config_file, flags)
    config = (given.config or named_config(config_file, flags)).with_one_target(target)
    samples = Calibration(Path(os.path.abspath(calibration))) if calibration else None
    shapes = ShapeFlags(batch, dict(dims), {}, {}, {})

    async def build(precision: Precision) -> dict[str, Built]:
        own, found = to_build(given, config, BuildConfig(precision, calibration=samples))
        return await with_progress(own, found, shapes, profile, to_compare=True)

    logs.configure()
    end_on_sigterm()
    wanted = dict.fromkeys(precision for given in precisions for precision in given)
    rows = asyncio.run(_measure(wanted, build))
    was_built = any(row.key for row in rows)
    if as_json:
        print_json({"model": model, "engines": rows, "error": None if was_built else rows[0].error})
    else:
        click.echo(escape_controls("\n".join(_table(rows))))
        click.echo(escape_controls("".join(_remarks(rows))), err=True, nl=False)
    if not was_built:
        raise SystemExit(1)


async def _measure(
    precisions: Iterable[Precision], build: Callable[[Precision], Awaitable[dict[str, Built]]]
) -> list[Figures]:
    """One at a time, so that no build disturbs another's latency."""
    rows: list[Figures] = []
    for precision in precisions:
        try:
            built = await build(precision)
        except FailedGate as failure:
            built = failure.built
        except ConfigError:
            raise
        except TrtdError as error:
            rows.append(Figures(precision=precision, error=str(error)))
            continue
        rows += (_figures(precision, profile, one) for profile, one in built.items())
    return rows


def _figures(precision: Precision, profile: str, built: Built) -> Figures:
    manifest = built.entry.manifest
    own = next((each for each in manifest.profiles if each.name == profile), None)
    return Figures(
        precision=precision,
        profile=profile,
        key=manifest.key,
        size=built.entry.size,
        memory=Memory(manifest.memory.weights, own.activations) if own else manifest.memory,
        cosine=built.verdict.cosine,
        accuracy=built.verdict.accuracy,
        latency=(own or manifest).latency,
        kernels=manifest.kernels,
        fused_attention=manifest.fused_attention,
        error=built.verdict.error,
        notes=tuple(dict.fromkeys(built.notes)),
    )


def _table(rows: Sequence[Figures]) -> Iterator[str]:
    lines = [_HEADINGS, *map(_cells, rows)]
    if len({row.profile for row in rows} - {None}) < 2:
        lines = [(first, *rest) for first, _, *rest in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        yield "  ".join(map(str.ljust, line, widths)).rstrip()


def _cells(row: Figures) -> tuple[str, ...]:
    sizes = (row.size, row.memory.weights, row.memory.activations)
    attention = {True: ", attention fused", False: ", attention not fused", None: ""}
    return (
        row.precision,
        row.profile or "-",
        *("-" if size is None else format_size(size) for size in sizes),
        "-" if row.cosine is None else f"{row.cosine:.6f}",
        f"{row.accuracy.agreement:.4f}" if row.accuracy else "-",
        str(row.latency or "-"),
        "-" if row.kernels is None else f"{row.kernels}{attention[row.fused_attention]}",
        ("fails its gate" if row.key else "not built") if row.error else "",
    )


def _remarks(rows: Sequence[Figures]) -> Iterator[str]:
    """Each once, with the precisions that it is true of."""
    remarks: dict[tuple[str, str], dict[str, None]] = {}
    for row in rows:
        if row.accuracy:
            remarks.setdefault(("accuracy", str(row.accuracy)), {})[row.precision] = None
    for row in rows:
        for note in row.notes:
            remarks.setdefault(("note", note), {})[row.precision] = None
    for row in rows:
        if row.error:
            remarks.setdefault(("error", row.error), {})[row.precision] = None
    for (kind, text), precisions in remarks.items():
        yield f"{kind} ({', '.join(precisions)}): {text}\n"
