"""Private copies of a model's files, so that a build reads exactly what its recipe names."""

import json
import os
from pathlib import Path

from trtd.base import disk, sample_index
from trtd.base.errors import ModelError
from trtd.models.access import AllowedPaths
from trtd.models.results import SampleSet, SourceFile, SourceModel
from trtd.models.spool import Spool


class SourceChanged(Exception):
    """The file is no longer the one that was read."""


def graph_name(sha256: str) -> str:
    # No external data can have this name: the graph would have to contain its own digest.
    return f"{sha256[:32]}.onnx"


def copy_model(model: SourceModel, folder: Path, spool: Spool | None = None) -> None:
    for name, source in (model.external | {graph_name(model.graph.sha256): model.graph}).items():
        if not (spool and spool.take(source.sha256, folder / name)):
            copy_file(source, model.allowed, folder / name)


def copy_samples(source: SourceFile, allowed: AllowedPaths, destination: Path) -> None:
    """`destination` becomes what `Dataset.open` takes: a file, or for a set a folder."""
    if not isinstance(source, SampleSet):
        copy_file(source, allowed, destination)
    elif not (index := destination / sample_index.INDEX).exists():
        for member in source.members.values():
            copy_file(member, allowed, destination / member.sha256)
        names = {member.sha256: name for name, member in source.members.items()}
        (destination / sample_index.NAMES).write_text(json.dumps(names))
        index.write_bytes(source.index)


def copy_file(source: SourceFile, allowed: AllowedPaths, destination: Path) -> None:
    if isinstance(source, SampleSet):
        destination.write_bytes(source.index)
        return
    try:
        original = allowed.open(Path(source.path))
    except (OSError, ModelError) as error:
        raise SourceChanged(source.path) from error
    destination.parent.mkdir(parents=True, exist_ok=True)
    with original, open(destination, "w+b", opener=_for_the_owner) as copy:
        if disk.copy_and_digest(original, copy) != source.sha256:
            raise SourceChanged(source.path)


def _for_the_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
