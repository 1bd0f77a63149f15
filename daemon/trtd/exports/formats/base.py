"""The questions that every format answers for itself."""

import hashlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar, NamedTuple

from trtd.backends.tensorrt import TensorRt
from trtd.exports.formats.loader import Loader
from trtd.recipes.recipe import Recipe
from trtd.store.entries import Entry
from trtd.store.manifest import Binding, Manifest

# Ends the part of an extensible file that trtd writes.
ADD_BELOW = b"# Add your own lines below this one. trtd keeps them, and rewrites those above."


class ExportFile(NamedTuple):
    name: str
    head: bytes = b""
    has_plan: bool = False  # The plan follows `head`.
    is_extensible: bool = False  # `head` ends with `ADD_BELOW`, and the user's lines follow.
    cache: Path | None = None  # A runtime cache to copy. The consumer may rewrite the copy.


class Format(ABC):
    consumer: ClassVar[str]
    suffix: ClassVar[str]  # Of the main file, which is the one that the consumer is given.
    loads_rtx: ClassVar[bool] = False
    goes_by_suffix: ClassVar[bool] = False  # The consumer knows the format by the suffix alone.

    @abstractmethod
    def files(self, main: str, manifest: Manifest) -> list[ExportFile]:
        """The main file comes last. The name of any other changes whenever its content does."""

    def files_at(
        self, output: Path, stem: str, manifest: Manifest
    ) -> tuple[Path, list[ExportFile]]:
        """The folder and the files for `build -o OUTPUT`, where that is not a folder already."""
        return output.parent, self.files(output.name, manifest)

    def caches(self, entry: Entry, gpu: str | None) -> list[ExportFile]:
        """What saves the consumer time on this kind of GPU, and goes beside its files."""
        return []

    def warnings(self, manifest: Manifest) -> Iterable[str]:
        """Why the consumer may load these files and still not work as expected."""
        yield from self.loader(manifest.recipe).needs(manifest.recipe)
        if manifest.profiles:
            yield f'{self.consumer} uses only its first profile, "{manifest.profiles[0].name}".'

    def loader(self, recipe: Recipe) -> Loader:
        return Loader()

    def why_refused(self, recipe: Recipe) -> str | None:
        return self.loader(recipe).why_refused(self.consumer, recipe)

    def why_unloadable(self, backend: str) -> str | None:
        if backend == TensorRt.name or self.loads_rtx:
            return None
        return f"{self.consumer} loads classic TensorRT plans, and {backend} built this one."


def versioned_name(main: str, digest: str, suffix: str) -> str:
    """Plain ASCII with no "..", which ONNX Runtime refuses, and nothing to quote in a config."""
    stem = re.sub(r"[^A-Za-z0-9_-]", "_", main.rpartition(".")[0] or main)[:64]
    version = hashlib.sha256(os.fsencode(f"{main}\0{digest}")).hexdigest()[:16]
    return f"{stem}.{version}{suffix}"


def plan_beside(main: str, manifest: Manifest) -> ExportFile:
    """Named by its content, so that no main file can be read with another's plan."""
    digest = manifest.files[manifest.main].sha256
    return ExportFile(versioned_name(main, digest, ".engine"), has_plan=True)


def usual_shape(binding: Binding) -> tuple[int, ...]:
    return binding.range.opt if binding.range else binding.shape
