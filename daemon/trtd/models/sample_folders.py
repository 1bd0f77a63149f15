"""Lists the samples in a folder and in those below it."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from trtd.base import disk
from trtd.base.errors import ModelError
from trtd.base.sample_index import MOST_SAMPLES, Kind
from trtd.models.access import outside
from trtd.models.files import ModelFiles, Unreadable
from trtd.models.results import Incomplete

# Some of these cannot be read. They are listed so that each is named, and not passed over.
_IMAGES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".avif"}
    | {".ppm", ".pgm", ".heic", ".heif", ".jxl"}
)
_SOUNDS = frozenset({".wav", ".wave", ".flac", ".ogg", ".opus", ".mp3", ".m4a", ".aac"})


def is_sample(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in {".npz", *_IMAGES, *_SOUNDS}


def too_many_samples(folder: str) -> str:
    return f'"{folder}" holds over {MOST_SAMPLES} samples. Keep a few hundred of them.'


def list_samples(files: ModelFiles, folder: Path) -> tuple[Kind, list[Path]]:
    """Hidden files, and those of other kinds such as labels, are left out."""
    name = files.name_of(folder)
    paths = sorted(islice(_walk(files, folder), MOST_SAMPLES + 1))
    if len(paths) > MOST_SAMPLES:
        raise ModelError(too_many_samples(name))
    if not paths:
        reason = f'waiting for samples in "{name}", which holds no .npz files, images or sounds'
        raise Unreadable(Incomplete(reason))
    # Arrays and images may lie beside the sounds that they were made from.
    if not (others := [path for path in paths if path.suffix.lower() not in _SOUNDS]):
        return "audio", paths
    paths = others
    arrays = [path for path in paths if path.suffix.lower() == ".npz"]
    if arrays and len(arrays) < len(paths):
        raise ModelError(
            f'"{name}" holds both images and .npz files, such as "{files.name_of(arrays[0])}". '
            "Keep one kind."
        )
    return "npz" if arrays else "images", paths


def _walk(files: ModelFiles, top: Path) -> Iterator[Path]:
    pending, visited = [top], set()
    while pending:
        disk.stop_if_abandoned()
        folder = pending.pop()
        # A folder's stamp changes when a file comes or goes.
        files.seen[str(folder)], real = disk.stamp(folder), os.path.realpath(folder)
        if not files.allowed.permits(folder, real):
            raise ModelError(outside(files.name_of(folder), real))
        if real in visited:
            continue
        visited.add(real)
        if len(visited) > MOST_SAMPLES:
            raise ModelError(f'"{files.name_of(top)}" holds over {MOST_SAMPLES} folders. Thin it.')
        for entry in _entries(files, folder):
            if os.path.isdir(entry):
                pending.append(Path(entry))
            elif is_sample(entry.name):
                yield Path(entry)


def _entries(files: ModelFiles, folder: Path) -> Iterator[os.DirEntry[str]]:
    name = files.name_of(folder)
    try:
        with os.scandir(folder) as entries:
            yield from (entry for entry in entries if not entry.name.startswith("."))
    except PermissionError:
        raise ModelError(f'trtd may not list "{name}". Grant its user access.') from None
    except OSError as error:
        raise Unreadable(Incomplete(f'cannot list "{name}": {error.strerror}')) from None
