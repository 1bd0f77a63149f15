"""`inspect`: a model's inputs, and a sidecar to start from."""

import asyncio
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import click

from trtd.app.inspection import choose_shapes
from trtd.base.errors import ModelError, TrtdError, quoted
from trtd.base.text import escape_controls
from trtd.cli.json_output import json_option, print_json
from trtd.cli.model_argument import given_model
from trtd.cli.options import config_option
from trtd.config.profiles import Profile
from trtd.config.units import format_size
from trtd.models.access import AllowedPaths
from trtd.models.info import ModelInfo, Tensor, read_info
from trtd.recipes.settings import precision_of
from trtd.shapes.axes import describe, dynamic_axes
from trtd.shapes.fit import suggest_profile
from trtd.shapes.queries import ShapeAnswer


@click.command()
@click.argument("model", type=click.Path(readable=False))
@json_option
@config_option
def inspect(model: str, as_json: bool, config_file: str | None) -> None:
    """Show a model's inputs, and a sidecar to start from.

    MODEL is an .onnx file, or the name of a model in models_dir or a source. The whole output is
    valid TOML.

    \b
    Example:
      trtd inspect bert.onnx > bert.toml
    """
    file = given_model(model, config_file, {}).file
    anywhere = AllowedPaths((Path("/"),))
    try:
        with anywhere.open(file) as opened:
            info = read_info(opened)
    except ModelError as error:
        raise TrtdError(f"{file}: {error}") from None
    if as_json:
        print_json(_as_json(file, info))
        return
    _comment(_facts(file, info))
    if not dynamic_axes(info.inputs):
        _comment(["Every shape is fixed, so it needs no profile."])
        return
    answer = asyncio.run(choose_shapes(Path(os.path.abspath(file))))
    if answer.error or not answer.axes:
        _comment(["No ranges could be chosen:", *filter(None, [answer.error]), *answer.notes])
        return
    _comment(["Ranges are [min, opt, max]. These are what trtd chooses if there is no profile."])
    _comment(f"  {axis.name} = {axis.span}: {axis.reason}" for axis in answer.axes)
    _comment(answer.notes)
    lines = suggest_profile("default", Profile(), info.inputs, answer)
    if answer.switches:  # As a profile, the ranges of one branch would bind the others too.
        said = f"{quoted(answer.switches)} picks a branch, and these may suit only one of them."
        _comment([said, "With no profile, trtd chooses for each.", *lines])
    else:
        click.echo(escape_controls("\n".join(lines)))


def _as_json(file: Path, info: ModelInfo) -> dict[str, object]:
    answer, sidecar = ShapeAnswer(), None
    if dynamic_axes(info.inputs):
        answer = asyncio.run(choose_shapes(Path(os.path.abspath(file))))
    if axes := () if answer.error else answer.axes:
        sidecar = "\n".join([*suggest_profile("default", Profile(), info.inputs, answer), ""])
    inputs, outputs = (
        [{"name": t.name, "dtype": t.dtype, "shape": t.shape} for t in tensors]
        for tensors in (info.inputs, info.outputs)
    )
    return {
        "model": file,
        "size": file.stat().st_size,
        "opset": info.opset,
        "precision": precision_of(info),
        "external_data": [
            {"location": location, "missing": not os.path.exists(file.parent / location)}
            for location in info.external
        ],
        "metadata": info.metadata,
        "inputs": inputs,
        "outputs": outputs,
        "axes": [{"name": a.name, "range": list(a.span), "reason": a.reason} for a in axes],
        "switches": answer.switches,
        "sidecar": sidecar,
        "notes": [*filter(None, [answer.error]), *answer.notes],
    }


def _comment(lines: Iterable[str]) -> None:
    for line in lines:
        click.echo(escape_controls(f"# {line}".replace("\n", r"\n")).rstrip())


def _facts(file: Path, info: ModelInfo) -> Iterator[str]:
    size = format_size(file.stat().st_size)
    yield f"{file.name}: {size}, opset {info.opset}, {precision_of(info)}"
    for location in info.external:
        missing = "" if os.path.exists(file.parent / location) else " (missing)"
        yield f"External data: {location}{missing}"
    yield from ("", "Inputs", *_tensors(info.inputs), "Outputs", *_tensors(info.outputs), "")


def _tensors(tensors: tuple[Tensor, ...]) -> Iterator[str]:
    width = min(40, max((len(tensor.name) for tensor in tensors), default=0))
    return (f"  {t.name:{width}}  {t.dtype:8} {describe(t.shape)}" for t in tensors)
