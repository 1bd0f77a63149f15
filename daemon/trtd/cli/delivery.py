"""Writes what `build` built, as it is or in a consumer's format."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trtd.base import audience, disk
from trtd.base.audience import Audience
from trtd.base.errors import ConfigError, TrtdError
from trtd.base.names import spellings
from trtd.exports.formats import FORMATS
from trtd.exports.formats.base import ADD_BELOW, ExportFile, Format, write_content
from trtd.recipes.recipe import Recipe
from trtd.store.entries import Entry
from trtd.store.manifest import Manifest


class PlainPlan(Format):
    consumer = "TensorRT"
    suffix = ".engine"
    loads_rtx = True

    def files(self, main: str, manifest: Manifest) -> list[ExportFile]:
        return [ExportFile(main, has_plan=True)]

    def warnings(self, manifest: Manifest) -> Iterator[str]:
        return iter(())

    def why_refused(self, recipe: Recipe) -> None:
        return None


_SEVERAL = "Pass --profile with the name after the @, or a folder"
BUILD_FORMATS: dict[str, Format] = {"plan": PlainPlan(), **FORMATS}


class Delivery(NamedTuple):
    source: Path
    output: str | None
    format: str

    def check(self, recipe: Recipe) -> None:
        if why := BUILD_FORMATS[self.format].why_refused(recipe):
            raise ConfigError(f"{self.source.name}: {why}")

    def deliver(self, entry: Entry, stem: str, is_one_of_several: bool) -> list[Path]:
        """The files that it wrote. The one to load is last."""
        if entry.manifest.kind == "plan":
            folder, files = self._placed(entry.manifest, stem, is_one_of_several)
            files = BUILD_FORMATS[self.format].caches(entry, entry.manifest.built_with.gpu) + files
        else:
            folder, files = self._as_saved_graph(entry.manifest, stem)
        for file in files:
            self._check(folder / file.name, file, is_alone=len(files) == 1)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            readers = audience.for_copy(self._model_files(entry.manifest.recipe), folder)
            for file in files:
                _write(file, entry, folder / file.name, readers)
        except OSError as error:
            raise TrtdError(
                f"Cannot write {folder / files[-1].name}: {error.strerror}. The engine is cached."
            ) from None
        return [folder / file.name for file in files]

    def warnings(self, manifest: Manifest, main: Path) -> Iterator[str]:
        format = BUILD_FORMATS[self.format]
        if why := format.why_unloadable(manifest.recipe.backend):
            yield f"{why} Build with --backend tensorrt, unless yours loads TensorRT-RTX plans."
        if format.goes_by_suffix and main.suffix != format.suffix:
            yield f"{format.consumer} knows it only by a name that ends in {format.suffix}."
        yield from (f"{self.source.name}: {text}" for text in format.warnings(manifest))

    def _model_files(self, recipe: Recipe) -> Iterator[Path]:
        yield self.source
        for location in recipe.external:
            paths = [self.source.parent / spelling for spelling in spellings(location)]
            yield next(filter(Path.exists, paths), paths[0])

    def _placed(
        self, manifest: Manifest, stem: str, is_one_of_several: bool
    ) -> tuple[Path, list[ExportFile]]:
        format, output = BUILD_FORMATS[self.format], self.output
        if not output or output.endswith("/") or os.path.isdir(output):
            return Path(output or "."), format.files(stem + format.suffix, manifest)
        folder, files = format.files_at(Path(output), stem, manifest)
        if is_one_of_several and folder != Path(output):
            raise ConfigError(f"It has several engines, such as {stem}. {_SEVERAL}: -o {output}/")
        return folder, files

    def _as_saved_graph(self, manifest: Manifest, stem: str) -> tuple[Path, list[ExportFile]]:
        """It names its weights' file, so it goes as a folder."""
        if self.format != "plan":
            raise ConfigError(
                f"--format {self.format} needs a plan, and {manifest.recipe.backend} makes none. "
                "Use --backend tensorrt or tensorrt-rtx."
            )
        names = sorted(manifest.files, key=lambda name: name == manifest.main)
        return Path(self.output or ".", f"{stem}.optimized"), [*map(ExportFile, names)]

    def _check(self, path: Path, file: ExportFile, is_alone: bool) -> None:
        if not path.exists():
            return
        if path.samefile(self.source):
            raise ConfigError(f"{path} would overwrite the model. Choose another --output.")
        if not is_alone and not path.is_file():
            raise ConfigError(f"{path} is not a plain file. Choose another --output.")
        is_named = self.output and path == Path(self.output)
        if file.is_extensible and not is_named and ADD_BELOW not in path.read_bytes():
            raise ConfigError(f"{path} is not trtd's. Move it away, or choose another --output.")


def _write(file: ExportFile, entry: Entry, path: Path, readers: Audience) -> None:
    with disk.output_file(path, readers) as sink:
        if entry.manifest.kind == "plan":
            write_content(file, entry, sink, path)
        else:
            with (entry.folder / file.name).open("rb") as original:
                disk.copy(original, sink)
