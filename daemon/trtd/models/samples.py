"""Reads what `calibration.data` or `verify.data` names: an .npz file, a .txt file or a folder."""

import hashlib
import importlib.metadata
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from trtd.base import disk
from trtd.base.errors import ModelError
from trtd.base.sample_index import REVISION, Kind, SampleIndex, TextPreparation
from trtd.config.schema import Audio
from trtd.models import audio, hints, images, sample_folders
from trtd.models.files import ModelFiles, Unreadable
from trtd.models.info import ModelInfo
from trtd.models.results import Incomplete, SampleSet, SourceFile

LARGEST_TEXT = 64 << 20
LARGEST_TOKENIZER = 64 << 20  # Gemma's has half of that.
_TOKENIZER = "tokenizer.json"
_LIBRARIES: dict[Kind, tuple[str, ...]] = {
    "npz": (),
    "text": ("tokenizers",),
    "images": ("pillow",),
    "audio": ("soundfile", "soxr"),
}
_POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "model_max_length")


class SampleKeys(NamedTuple):
    images: images.ImageKeys
    audio: Audio


def read_samples(files: ModelFiles, path: Path, info: ModelInfo, keys: SampleKeys) -> SourceFile:
    if os.path.isdir(path):
        return _folder(files, path, info, keys)
    if path.suffix.lower() in (".txt", ".tsv"):
        return _texts(files, path)
    return files.source(path, "the data file")


def libraries_for(kind: Kind) -> dict[str, str]:
    try:
        return {name: importlib.metadata.version(name) for name in _LIBRARIES[kind]}
    except importlib.metadata.PackageNotFoundError as error:
        raise ModelError(f"its samples need {error.name}. Install trtd again.") from None


def _folder(files: ModelFiles, folder: Path, info: ModelInfo, keys: SampleKeys) -> SampleSet:
    kind, paths = sample_folders.list_samples(files, folder)
    members = {files.name_of(path): files.source(path, "the sample") for path in paths}
    index = _index(kind, members)
    if kind == "npz":
        return _sample_set(folder, members, index)
    if kind == "audio":
        index["audio"], note = audio.preparation(files, info, keys.audio)
    else:
        index["images"], note = images.preparation(files, info, keys.images, members.values())
    return _sample_set(folder, members, index, (note,))


def _texts(files: ModelFiles, path: Path) -> SampleSet:
    name = files.name_of(path)
    members = {name: _source(files, path, "the data file", LARGEST_TEXT, "Shorten it")}
    if not (found := files.beside(_TOKENIZER)):
        reason = f'waiting for "{_TOKENIZER}" beside the model, to tokenise "{name}"'
        raise Unreadable(Incomplete(reason))
    cure = "Give the samples as .npz files"
    tokenizer = _source(files, found, "the tokenizer", LARGEST_TOKENIZER, cure)
    index = _index("text", members)
    index["text"] = _text_preparation(files, tokenizer)
    return _sample_set(path, members | {_TOKENIZER: tokenizer}, index)


def _source(files: ModelFiles, path: Path, role: str, largest: int, cure: str) -> SourceFile:
    with files.open(path, role) as (_, stamp):
        if stamp.size > largest:
            raise ModelError(f'"{files.name_of(path)}" is larger than {largest >> 20} MiB. {cure}.')
    return files.source(path, role)


def _text_preparation(files: ModelFiles, tokenizer: SourceFile) -> TextPreparation:
    facts: dict[str, int] = {}
    for name in ("tokenizer_config.json", "config.json"):
        with suppress(ValueError):  # The choice of shapes reports it.
            facts |= hints.numbers_in(files.content_beside(name) or b"{}")
    limits = [n for key, n in facts.items() if key.rpartition(".")[2] in _POSITION_KEYS and n > 0]
    most, pad_id = min(limits, default=None), facts.get("pad_token_id")
    # RoBERTa and its kin count positions from 2, in a table that is 2 longer for it.
    if most and pad_id == 1 and most % 8 == 2:
        most -= 2
    return TextPreparation(tokenizer=tokenizer.sha256, most_tokens=most, pad_id=pad_id)


def _index(kind: Kind, samples: Mapping[str, SourceFile]) -> SampleIndex:
    return SampleIndex(
        files={},
        kind=kind,
        revision=REVISION,
        libraries=libraries_for(kind),
        # By content, which also mixes the classes of a folder that is sorted by class.
        samples=sorted(file.sha256 for file in samples.values()),
        text=None,
        images=None,
    )


def _sample_set(
    path: Path, members: dict[str, SourceFile], index: SampleIndex, notes: tuple[str, ...] = ()
) -> SampleSet:
    sizes = {file.sha256: file.stamp.size for file in members.values()}
    content = msgspec.json.encode({**index, "files": sizes}, order="sorted")
    stamp, sha256 = disk.Stamp(0, len(content), 0, 0), hashlib.sha256(content).hexdigest()
    return SampleSet(str(path), stamp, sha256, index=content, members=members, notes=notes)
