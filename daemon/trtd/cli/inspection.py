"""`inspect`: a model's inputs, and a sidecar to start from."""

import os
from collections.abc import Iterator
from pathlib import Path

import click

from trtd.cli.options import config_option
from trtd.config.profiles import Profile
from trtd.config.units import format_size
from trtd.errors import ModelError, TrtdError
from trtd.models.limits import Limits, read_limits
from trtd.models.opening import Bounds
from trtd.models.outline import Outline, Tensor, read_outline
from trtd.recipes.axes import describe, dynamic_places
from trtd.recipes.settings import precision_of
from trtd.recipes.starter import starter
from trtd.text import harmless


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@config_option  # Unused, but a script may pass it to every command.
def inspect(file: Path, config_file: str | None) -> None:
    """Show a model's inputs, and a sidecar to start from.

    The whole output is valid TOML.

    \b
    Example:
      trtd inspect bert.onnx > bert.toml
    """
    anywhere = Bounds((Path("/"),))
    try:
        with anywhere.open(file) as opened:
            outline = read_outline(opened)
    except ModelError as error:
        raise TrtdError(f"{file}: {error}") from None
    limits = read_limits(file.absolute(), outline, anywhere)
    for line in _facts(file, outline, limits):
        click.echo(harmless(f"# {line}".replace("\n", r"\n")).rstrip())
    if dynamic_places(outline.inputs):
        click.echo(harmless("\n".join(starter("default", Profile(), outline.inputs, limits))))


def _facts(file: Path, outline: Outline, limits: Limits) -> Iterator[str]:
    size = format_size(file.stat().st_size)
    yield f"{file.name}: {size}, opset {outline.opset}, {precision_of(outline)}"
    for location in outline.external:
        missing = "" if os.path.exists(file.parent / location) else " (missing)"
        yield f"External data: {location}{missing}"
    yield from ("", "Inputs", *_tensors(outline.inputs), "Outputs", *_tensors(outline.outputs), "")
    if not dynamic_places(outline.inputs):
        yield "Every shape is fixed, so it needs no profile, unless an input is a shape tensor."
        return
    yield "Ranges are [min, opt, max]. These are guesses: set them to what you will send."
    if limits.positions:
        yield f"Its config.json allows {limits.positions} positions at most."


def _tensors(tensors: tuple[Tensor, ...]) -> Iterator[str]:
    width = min(40, max((len(tensor.name) for tensor in tensors), default=0))
    return (f"  {t.name:{width}}  {t.dtype:8} {describe(t.shape)}" for t in tensors)
