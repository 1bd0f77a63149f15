"""The model that `build`, `compare` and `inspect` are given: a file, or a configured one's name."""

import os
import shlex
from pathlib import Path
from typing import NamedTuple

import click
from msgspec import structs

from trtd.base.errors import ConfigError, TrtdError
from trtd.base.names import is_model_file, suggest_model, without_suffix
from trtd.base.text import escape_controls
from trtd.config.build import BuildConfig
from trtd.config.loader import Origin, find_file, load
from trtd.config.schema import Config, Override
from trtd.models.checkpoints import why_not_a_model
from trtd.models.discovery import SUFFIX, Listing, ModelFile, find_models
from trtd.models.hints import folders_of
from trtd.status.location import located, named_file, origin_of, without_models
from trtd.store.layout import Layout
from trtd.store.locks import is_running

Flags = dict[str, str | None]


class GivenModel(NamedTuple):
    file: Path
    config: Config | None = None  # Set, with `found`, if it was given by its name.
    found: ModelFile | None = None


def given_model(typed: str, config_file: str | None, flags: Flags) -> GivenModel:
    """A file wins over a model of its name, and a folder does not."""
    origin, listing = located(config_file), Listing()
    is_file = os.path.exists(typed) and not os.path.isdir(typed)
    if not is_file and (origin.file or origin.models):
        given = origin_of(None, **flags)
        chosen = {name: getattr(given, name) or getattr(origin, name) for name in flags}
        config = load(origin := structs.replace(origin, **chosen))
        listing = _listing(origin, config, typed)
        if found := listing.models.get(typed) or listing.models.get(without_suffix(typed)):
            return GivenModel(found.path(config), config, found)
    if not os.path.exists(typed):
        if why := listing.why_unseen(typed):
            raise TrtdError(f'"{typed}" cannot be read. {why}')
        hint = suggest_model(typed, listing.models) or " Pass an .onnx file."
        raise ConfigError(
            f'"{typed}" is neither a file nor a model in models_dir or a source.{hint}'
        )
    if why := why_not_a_model(Path(typed)):
        raise ConfigError(why)
    return GivenModel(Path(typed))


def _listing(origin: Origin, config: Config, typed: str) -> Listing:
    """Fetches the source that the name may be in, if this host has no copy of it."""
    listing = find_models(config)
    is_alias = typed not in listing.models and any(o.name == typed for o in config.overrides)
    unfetched = listing.unseen.keys() & {source.name for source in config.sources}
    if not unfetched or not (is_alias or typed.partition("/")[0] in unfetched):
        return listing
    if is_running(Layout.of(config)):
        wait = shlex.join(["trtd", "wait", typed])
        raise TrtdError(f'The running trtd has yet to fetch "{typed}". Run `{wait}` first.')
    from trtd.cli import once

    once.fetch(origin, config, typed)
    return find_models(config)


def to_build(model: GivenModel, config: Config, settings: BuildConfig) -> tuple[Config, ModelFile]:
    """With `settings` laid over all others."""
    if model.found and model.found.source:
        return _with_settings(config, settings), model.found
    file = model.file
    if not is_model_file(file.name):
        raise ConfigError(f"{file} does not end in {SUFFIX}. Rename it, or pass an ONNX file.")
    file = Path(os.path.abspath(file))
    root = config.models_dir if file.is_relative_to(config.models_dir) else file.parent
    # The user named these files, so they may be links to anywhere, as in a Hugging Face cache.
    config = _with_settings(config, settings, file.resolve().parent, *folders_of(file))
    relative = str(file.relative_to(root))
    return structs.replace(config, models_dir=root), ModelFile(without_suffix(relative), relative)


def named_config(config_file: str | None, flags: Flags) -> Config:
    """One file gets a configuration only if that is named."""
    origin = origin_of(named_file(config_file), **flags)
    if not origin.file and (usual := find_file()):
        ignored = f"note: {usual} is ignored. To use it, add --config {shlex.quote(usual)}"
        click.echo(escape_controls(ignored), err=True)
    return without_models(origin)


def _with_settings(config: Config, settings: BuildConfig, *roots: Path) -> Config:
    named = [path.resolve() for path in settings.data_files()]
    allowed = (*config.watch.allowed_roots, *roots, *named)
    return structs.replace(
        config,
        watch=structs.replace(config.watch, allowed_roots=allowed),
        overrides=(*config.overrides, Override("**", build=settings)),
    )
