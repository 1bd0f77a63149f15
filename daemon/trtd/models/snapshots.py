"""Private copies of a model's files, so that a build reads exactly what its recipe names."""

from pathlib import Path

from trtd import disk
from trtd.errors import ModelError
from trtd.models.opening import Bounds
from trtd.models.reading import Model, SourceFile


class SourceChanged(Exception):
    """The file is no longer the one that was read."""


def graph_name(model: Model) -> str:
    # No external data can have this name: the graph would have to contain its own digest.
    return f"{model.graph.sha256[:32]}.onnx"


def copy_model(model: Model, folder: Path) -> None:
    for location, source in model.external.items():
        copy_file(source, model.bounds, folder / location)
    copy_file(model.graph, model.bounds, folder / graph_name(model))


def copy_file(source: SourceFile, bounds: Bounds, destination: Path) -> None:
    try:
        original = bounds.open(Path(source.path))
    except (OSError, ModelError) as error:
        raise SourceChanged(source.path) from error
    destination.parent.mkdir(parents=True, exist_ok=True)
    with original, destination.open("wb") as copy:
        if disk.digest(original, copy) != source.sha256:
            raise SourceChanged(source.path)
