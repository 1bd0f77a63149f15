"""The user's calibration or verify data, in whatever form it came."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from trtd.base import sample_index
from trtd.base.modes import FixedInputs
from trtd.compiler.graph.inputs import Input
from trtd.compiler.samples.arrays import ArrayFile
from trtd.compiler.samples.source import Case, Fitting, Shapes, Source
from trtd.runtime.protocol import Range

__all__ = ["Case", "Dataset", "least_batches"]


@dataclass(frozen=True)
class Dataset:
    title: str  # what errors call it
    sources: tuple[Source, ...]

    @classmethod
    def open(cls, path: Path, inputs: Sequence[Input], title: str) -> "Dataset":
        """`path` is an .npz file, or a folder as `sample_index` describes."""
        choice = Path(f"{path}{sample_index.FIXED}")
        fixed = FixedInputs(*json.loads(choice.read_bytes()) if choice.exists() else ({}, {}))
        if not path.is_dir():
            return cls(title, tuple(filter(len, [ArrayFile.open(path, inputs, title, fixed)])))
        return cls(title, tuple(filter(len, _sources(path, inputs, title, fixed))))

    @property
    def count(self) -> int:
        return sum(map(len, self.sources))

    def cases(
        self, batches: Mapping[str, int] | None = None, ranges: Mapping[str, Range] | None = None
    ) -> Iterator[Case]:
        """All the samples, in the smallest batches that the model and `batches` allow.

        Texts are also cut or padded to lie within `ranges`.
        """
        for source in self.sources:
            yield from source.cases(Fitting(batches or {}, ranges or {}))

    def shapes(self) -> list[Shapes]:
        return [shapes for source in self.sources for shapes in source.shapes()]


def least_batches(shapes: Mapping[str, Range]) -> dict[str, int]:
    """For `Dataset.cases`: the smallest batch of each input that a profile allows."""
    return {name: max(shape["min"][0], 1) for name, shape in shapes.items() if shape["min"]}


def _sources(
    folder: Path, inputs: Sequence[Input], title: str, fixed: FixedInputs
) -> Iterator[Source]:
    index: sample_index.SampleIndex = json.loads((folder / sample_index.INDEX).read_bytes())
    names = json.loads((folder / sample_index.NAMES).read_bytes())
    files = [(folder / digest, f'"{names[digest]}" in {title}') for digest in index["samples"]]
    if text := index["text"]:
        from trtd.compiler.samples.texts import Texts  # Most jobs need not load its library.

        yield Texts.open(*files[0], folder / text["tokenizer"], text, inputs)
    elif steps := index["images"]:
        from trtd.compiler.samples.images import ImageFiles

        yield ImageFiles.open(files, steps, inputs)
    elif "audio" in index:
        from trtd.compiler.samples.audio import AudioFiles

        yield AudioFiles.open(files, index["audio"], inputs)
    else:
        yield from (
            ArrayFile.open(path, inputs, name, fixed, in_folder=True) for path, name in files
        )
