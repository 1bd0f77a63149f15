"""The questions that every format answers for itself, and how its files are written."""

import hashlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, ClassVar, NamedTuple

from trtd.backends.tensorrt import TensorRt
from trtd.base import disk
from trtd.base.errors import TrtdError
from trtd.base.text import NotText, decode_text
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


class Loader(NamedTuple):
    """For each `[build]` key, what the consumer must be given. None if nothing will do."""

    version_compatible: str | None = None  # Such a plan holds host code, which must be allowed.
    plugins: str | None = None

    def why_refused(self, consumer: str, recipe: Recipe) -> str | None:
        if recipe.settings.version_compatible and not self.version_compatible:
            return (
                f"{consumer} cannot load a plan that was built with version_compatible, since it "
                "allows no host code in a plan. Build it with version_compatible = false."
            )
        if recipe.plugins and not self.plugins:
            return (
                f"{consumer} cannot load a plan that was built with plugins, since it loads no "
                "plugin libraries. If the model needs none, build it with plugins = []."
            )
        return None

    def needs(self, recipe: Recipe) -> Iterator[str]:
        if recipe.settings.version_compatible and self.version_compatible:
            yield f"it was built with version_compatible, so {self.version_compatible}."
        if recipe.plugins and self.plugins:
            yield f"it was built with plugins, so {self.plugins}."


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


def write_content(file: ExportFile, entry: Entry, sink: BinaryIO, replaces: Path) -> None:
    sink.write(file.head)
    if file.is_extensible:
        sink.write(split_additions(replaces)[1])
    if file.cache:
        with file.cache.open("rb") as cache:
            disk.copy(cache, sink)
    if file.has_plan:
        copy_plan(entry, sink)


def copy_plan(entry: Entry, sink: BinaryIO) -> None:
    with entry.main.open("rb") as plan:
        if disk.digest(plan, sink) != entry.manifest.files[entry.manifest.main].sha256:
            raise TrtdError("its engine does not match its digest. Run `trtd audit --deep`.")


def split_additions(path: Path) -> tuple[bytes, bytes]:
    """An extensible file as trtd's part and the user's, however an editor saved it."""
    try:
        text = decode_text(path.read_bytes() if path.is_file() else b"", "surrogateescape")
    except NotText:  # So it is not as trtd wrote it.
        text = ""
    head, line, rest = text.encode(errors="surrogateescape").partition(ADD_BELOW)
    return head + line + b"\n", rest.removeprefix(b"\n")
