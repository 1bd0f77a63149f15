"""Where a file would lie once it is delivered, so that it is read as the daemon would read it."""

import operator
import os
from collections.abc import Collection
from itertools import takewhile
from pathlib import Path

from msgspec import structs

from trtd.base.errors import ConfigError, did_you_mean, quoted
from trtd.base.names import is_model_file, without_suffix
from trtd.config.layers import alias_for
from trtd.config.schema import Config
from trtd.models import checksums
from trtd.models.discovery import SUFFIX, ModelFile, find_models


def destination(config: Config, file: Path, name: str | None, served: Collection[str]) -> ModelFile:
    """The model that `file` is a version of: the one named, or else the one with its path."""
    models = find_models(config).models
    models = {each: ModelFile(each, each + SUFFIX) for each in served} | models
    if name:
        if found := models.get(name) or models.get(without_suffix(name)):
            return found
        hint = did_you_mean(name, models) or " `trtd status` lists the models."
        raise ConfigError(f'"{name}" is neither a file nor a model.{hint}')
    relative = file.name
    if file.is_relative_to(config.models_dir):
        relative = str(file.relative_to(config.models_dir))
        alike = [each for each in models.values() if each.file == relative]
    else:
        shared = {each: _shared_end(file, Path(each.file)) for each in models.values()}
        most = max(shared.values(), default=0)
        alike = [each for each, count in shared.items() if count == most > 0]
    if len(alike) > 1:
        names = quoted(sorted(each.name for each in alike))
        raise ConfigError(f"{file.name} could be a version of {names}. Say which with --against.")
    return alike[0] if alike else ModelFile(alias_for(config, without_suffix(relative)), relative)


def placed(
    config: Config, file: Path, model: ModelFile, folder: Path, over: Path | None = None
) -> tuple[Config, ModelFile]:
    """Makes `folder` a `models_dir` of links, in which `file` and its neighbours are `model`.

    It also has what would stay if they were delivered `over` an earlier file, such as a sidecar.
    """
    if not is_model_file(file.name):
        raise ConfigError(f"{file} does not end in {SUFFIX}. Rename it, or pass an ONNX file.")
    if file == model.path(config):
        return config, model
    (own := folder / model.file).parent.mkdir(parents=True)
    own.symlink_to(file)
    roots = [*config.watch.allowed_roots, config.models_dir, config.downloads_dir]
    for each in filter(None, (file, over)):
        sidecar = each.with_suffix(".toml")
        if sidecar.exists() and not own.with_suffix(".toml").exists():
            own.with_suffix(".toml").symlink_to(sidecar)
        # The folders above its own count as far as its path and the model's are the same.
        near = each.parents[: _shared_end(each.parent, Path(model.file).parent) + 1]
        for source, level in zip(near, own.parents, strict=False):
            _link_all(source, level)
        # The user named it, so it may be a link to anywhere, as in a Hugging Face cache.
        roots += [each.resolve().parent, *near]
    watch = structs.replace(config.watch, allowed_roots=tuple(roots))
    config = structs.replace(config, models_dir=folder, watch=watch)
    return config, ModelFile(model.name, model.file)


def _link_all(source: Path, folder: Path) -> None:
    """What is there already stays. Checksums are left out: they may be of a file it replaces."""
    for name in os.listdir(source) if source.is_dir() else ():
        link = folder / name
        if not name.endswith(checksums.SUFFIX) and not os.path.lexists(link):
            link.symlink_to(source / name)


def _shared_end(one: Path, other: Path) -> int:
    """How many of their last parts are the same."""
    same = map(operator.eq, reversed(one.parts), reversed(other.parts))
    return sum(takewhile(bool, same))
