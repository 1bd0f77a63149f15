"""Reads one model: its sidecar, its interface, and the digest of every file that it needs."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from trtd.base import audience, disk
from trtd.base.errors import ConfigError, ModelError
from trtd.base.logs import report_bug
from trtd.base.text import printable
from trtd.config.decoder import decode
from trtd.config.layers import Layers, layer, overrides_for
from trtd.config.schema import Config, Images, Sidecar
from trtd.config.syntax import parse_toml
from trtd.models import checksums, hints
from trtd.models.access import AllowedPaths, leads_out
from trtd.models.copies import Copy
from trtd.models.discovery import ModelFile
from trtd.models.files import ModelFiles, NotYet, Unreadable
from trtd.models.hints import Hints
from trtd.models.images import ImageKeys
from trtd.models.info import ModelInfo
from trtd.models.results import (
    Access,
    BeingWritten,
    Incomplete,
    Invalid,
    ReadResult,
    SampleSet,
    SourceFile,
    SourceModel,
)
from trtd.models.samples import SampleKeys, read_samples
from trtd.models.spool import Spool


def read_model(
    config: Config,
    found: ModelFile,
    known: Mapping[str, SourceFile],
    sidecar: Sidecar | None = None,
    spool: Spool | None = None,
) -> ReadResult:
    """Files in `known` whose stamps still hold are not read again. `sidecar` replaces the file."""
    allowed, copy = AllowedPaths.of(config), Copy.of(config, found.source) if found.source else None
    reader = _Reader(
        found.path(config), known, allowed.with_folder(copy.folder) if copy else allowed
    )
    began, layers = time.time(), None
    outcome: SourceModel | BeingWritten | Incomplete | Invalid
    try:
        if found.refusal:
            raise ModelError(found.refusal)
        if copy:
            reader.refuse_local_sidecar(config.models_dir, found)
        layers = layer(config, found.stem, sidecar or reader.sidecar(f"{found.stem}.toml"))
        if copy and not all(
            p.is_relative_to(copy.files) for p in layers.sidecar.build.data_files()
        ):
            raise ModelError("its sidecar names data outside its source. Use a path within it.")
        outcome = reader.model(layers, _sample_keys(config, found, layers), spool)
    except NotYet as pause:
        outcome = pause.outcome
    except ConfigError as error:
        outcome = Invalid(str(error))
    except ModelError as error:
        outcome = Invalid(f"{found.name if found.refusal else found.file}: {error}")
    except disk.Abandoned:
        raise
    except Exception as error:  # One odd file must not stop the others.
        outcome = Invalid(f"{found.file}: {report_bug(error, found.file)}")
    trusted = tuple(f for f in reader.files if abs(f.stamp.age(began)) > disk.RACY_SECONDS)
    missing = not found.refusal and not os.path.lexists(reader.path)
    access = None if missing else reader.access(None if copy else config.engines_dir)
    return ReadResult(
        found, outcome, layers, reader.seen, tuple(reader.files), trusted, missing,
        access, access.audience() if access else None,
    )  # fmt: skip


def _sample_keys(config: Config, found: ModelFile, layers: Layers) -> SampleKeys:
    overrides = reversed(overrides_for(config, found.stem))
    audio = next((each.audio for each in overrides if each.audio), layers.sidecar.audio)
    return SampleKeys(_image_keys(found, layers), audio)


def _image_keys(found: ModelFile, layers: Layers) -> ImageKeys:
    own = layers.sidecar.images
    # The user may not be able to write a sidecar to a source.
    if layers.images or (found.source and own == Images()):
        place = f'[[overrides]] with match = "{found.stem}"'
        return ImageKeys(layers.images or own, place, "[overrides.images]")
    return ImageKeys(own, f"{PurePosixPath(found.stem).name}.toml")


class _Reader(ModelFiles):
    weights: tuple[Path, ...] = ()  # The external data that it has come to.

    def access(self, engines_dir: Path | None) -> Access | None:
        """With no `engines_dir` folders do not count: those above a download are trtd's own."""
        paths, of_files = (self.path, *self.weights), audience.EVERYONE
        for path in paths:
            try:
                found = os.stat(path)
            except PermissionError:  # A folder keeps trtd out, and that folder decides.
                continue
            except OSError:
                if path == self.path or self.seen.get(str(path)):
                    return None
                continue
            stamp = disk.Stamp.of(found)
            if self.seen.setdefault(str(path), stamp) != stamp:
                return None
            of_files &= audience.of(path, found)
        folders = audience.folders_above(paths, engines_dir) if engines_dir else ()
        return Access(str(self.path), of_files, frozenset(folders))

    def refuse_local_sidecar(self, models_dir: Path, found: ModelFile) -> None:
        """It cannot apply: the settings would change whenever `models_dir` was not mounted."""
        path = self.as_spelt(f"{found.stem}.toml", models_dir)
        self.seen[str(path)] = stamp = disk.stamp(path)
        if stamp:
            raise ModelError(
                f"{path} cannot apply, since a source's model has its sidecar in that source. "
                f'Move it there, or move its tables to [[overrides]] with match = "{found.stem}".'
            )

    def sidecar(self, label: str) -> Sidecar:
        content = self.optional(str(self.as_spelt(f"{self.path.stem}.toml")))
        if content is not None:
            return decode(parse_toml(content, label), Sidecar, label, self.path.parent)
        if self.optional(f"{self.path}.toml") is not None:
            misnamed = f"{self.path.name}.toml"
            raise ModelError(f'its sidecar is misnamed "{misnamed}". Rename it to {label}.')
        return Sidecar()

    def model(self, layers: Layers, keys: SampleKeys, spool: Spool | None) -> SourceModel:
        builds = layers.builds.values()
        patterns = frozenset(pattern for build in builds for pattern in build.node_patterns())
        graph = self.source(self.path, "the model", patterns, spool)
        assert graph.info
        external = {
            location: self.external(location, size, spool)
            for location, size in graph.info.external.items()
        }
        data_files = {path for build in builds for path in build.data_files()}
        data = {path: read_samples(self, path, graph.info, keys) for path in sorted(data_files)}
        own = {Path(file.path): file.sha256 for file in (graph, *external.values())}
        listings = [self.check_sum(path, own) for path in own]
        is_vouched_for = any(listed.issuperset(own.values()) for listed in listings)
        for path, file in data.items():
            members = file.members.values() if isinstance(file, SampleSet) else [file]
            self.check_sum(path, {Path(each.path): each.sha256 for each in members})
        model = SourceModel(
            graph, graph.info, external, data, self.allowed, is_vouched_for=is_vouched_for
        )
        shapes = (tensor.shape or () for tensor in graph.info.inputs)
        if all(isinstance(axis, int) for shape in shapes for axis in shape[1:]):
            return model  # Nothing beside it has a say in its batch.
        return replace(model, hints=self.hints(graph.info), encoder=self.encoder())

    def hints(self, info: ModelInfo) -> Hints:
        facts, notes = {hints.METADATA: hints.metadata_numbers(info.metadata)}, []
        for name in hints.FILES:
            try:
                if (content := self.content_beside(name)) is not None:
                    facts[name] = hints.numbers_in(content)
            except (ValueError, ModelError, Unreadable) as error:
                notes.append(f"{name} was not used to choose shapes: {error}".rstrip("."))
        return Hints(facts, tuple(notes))

    def encoder(self) -> SourceFile | None:
        for path in hints.encoders_of(self.path):
            with suppress(ModelError, Unreadable):
                return self.source(path, "its encoder", frozenset())
        return None

    def check_sum(self, subject: Path, own: Mapping[Path, str]) -> set[str]:
        """Returns the digests that the subject's checksum file lists."""
        listing = self.as_spelt(f"{subject.name}{checksums.SUFFIX}", subject.parent)
        if (content := self.optional(str(listing))) is None:
            return set()
        found = checksums.first_mismatch(subject, content, own, self.exists, self.listed_digest)
        source = self.name_of(listing)
        if isinstance(found, Path):
            what = "the model" if found == self.path else f'"{self.name_of(found)}"'
            raise NotYet(Incomplete(f'waiting for {what} to match "{source}"'))
        if found:
            name = printable(found[:200])
            raise NotYet(Incomplete(f'waiting for "{name}", which "{source}" lists'))
        return set[str]().union(*checksums.parse(content).values())

    def exists(self, path: Path) -> bool:
        return self.allowed.contains(str(path)) and os.path.isfile(path)

    def listed_digest(self, path: Path) -> str:
        read = (file for file in self.files if file.path == str(path))
        return (next(read, None) or self.source(path, "the listed file")).sha256

    def external(self, location: str, size: int, spool: Spool | None) -> SourceFile:
        if leads_out(location):
            raise ModelError(
                f'its external data "{location}" is outside the model\'s folder. '
                "Export it with the data beside or below the model."
            )
        path = self.as_spelt(location)
        self.weights += (path,)
        stamp = disk.stamp(path)
        if stamp and stamp.size < size and os.path.isfile(path):
            self.seen[str(path)] = stamp
            with self.open(path, "external data"):
                reason = f'waiting for external data "{location}": {stamp.size} of {size} bytes'
            raise NotYet(Incomplete(reason))
        return self.source(path, "external data", spool=spool)
