"""The shapes that trtd would choose for one file, worked out with no store."""

import tempfile
from pathlib import Path

from msgspec import structs

from trtd.base.errors import ConfigError, ModelError
from trtd.builds.environment import open_environment
from trtd.config.decoder import decode
from trtd.config.profiles import Profile
from trtd.config.schema import Config, Sidecar, TargetConfig, Watch
from trtd.config.syntax import parse_toml
from trtd.models.access import AllowedPaths
from trtd.models.discovery import ModelFile
from trtd.models.files import LARGEST_SIDECAR, ModelFiles
from trtd.models.reader import read_model
from trtd.models.results import BeingWritten, Incomplete, Invalid, ReadResult, SourceModel
from trtd.shapes.queries import ShapeAnswer, axis_queries, query_for
from trtd.store.layout import Layout


async def choose_shapes(file: Path) -> ShapeAnswer:
    """`file` is absolute. Its sidecar's profiles are left out, and its samples count."""
    with tempfile.TemporaryDirectory(prefix="trtd-") as name:
        folder, anywhere = Path(name), Watch(allowed_roots=(Path("/"),))
        models = file.parent
        config = Config(models, folder, folder, anywhere, targets={"default": TargetConfig()})
        reading, notes = _read(config, file)
        if not isinstance(model := reading.outcome, SourceModel):
            return ShapeAnswer(error=_cause(model))
        assert reading.layers
        build = structs.replace(reading.layers.builds["default"], fixed=None)
        query = query_for(model, axis_queries(Profile(), model.info.inputs), {}, build)
        async with open_environment(config, Layout.of(config)) as builds:
            answer = await builds.analyser.answered(lambda ask: ask(query, model))
    assert answer
    return structs.replace(answer, notes=(*notes, *model.hints.notes, *answer.notes))


def _read(config: Config, file: Path) -> tuple[ReadResult, tuple[str, ...]]:
    """The output may be meant to replace the sidecar, so a fault in that gives only a note."""
    found, label = ModelFile(file.stem, file.name), f"{file.stem}.toml"
    known = {}
    try:
        sidecar = _sidecar_so_far(file, label, AllowedPaths.of(config))
    except (ConfigError, ModelError) as error:
        cause = str(error)
    except OSError as error:
        cause = str(error.strerror)
    else:
        reading = read_model(config, found, {}, sidecar)
        if isinstance(reading.outcome, SourceModel) or sidecar == Sidecar():
            return reading, ()
        cause, known = _cause(reading.outcome), {each.path: each for each in reading.files}
    note = f"{label} was not used to choose shapes: {cause.removeprefix(f'{label}: ')}"
    return read_model(config, found, known, Sidecar()), (note.rstrip("."),)


def _sidecar_so_far(file: Path, label: str, allowed: AllowedPaths) -> Sidecar:
    """Read even if it has a writer: the shell holds it open when our output is redirected to it."""
    try:
        with allowed.open(ModelFiles(file, {}, allowed).as_spelt(label)) as opened:
            content = opened.read(LARGEST_SIDECAR + 1)
    except FileNotFoundError:
        return Sidecar()
    if len(content) > LARGEST_SIDECAR:
        raise ModelError(f"it is larger than {LARGEST_SIDECAR >> 20} MiB")
    return decode(parse_toml(content, label), Sidecar, label, file.parent)


def _cause(outcome: BeingWritten | Incomplete | Invalid) -> str:
    return outcome.message if isinstance(outcome, Invalid) else outcome.reason
