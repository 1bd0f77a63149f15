"""Which configuration a command means, and so which daemon."""

import contextlib
import os
from pathlib import Path

import click
import msgspec
from msgspec import structs

from trtd.base import console, disk
from trtd.base.errors import ConfigError
from trtd.config.loader import Origin, find_file, load, state_home
from trtd.config.schema import Config
from trtd.store.layout import Layout
from trtd.store.locks import is_running

_FLAGS = ("models", "engines", "state", "backend", "python")


def named_file(option: str | None) -> str | None:
    """The file given after the command, before it, or in the environment."""
    before = click.get_current_context().find_root().params.get("config")
    name = option or before or os.environ.get("TRTD_CONFIG")
    return os.path.abspath(name) if name else None


def origin_of(file: str | None, **flags: str | None) -> Origin:
    given = {name: flags.get(name) or os.environ.get(f"TRTD_{name.upper()}") for name in _FLAGS}
    for name, value in given.items():
        if value and name != "backend" and (name != "python" or "/" in value):
            given[name] = os.path.abspath(os.path.expanduser(value))
    return Origin(file, **{name: value or None for name, value in given.items()})


def folder_alone(option: str | None, engines: str | None) -> Path | None:
    """For a reader that is told of `engines_dir` and of no configuration."""
    # The variable has always been laid over a file in a usual place. The flag passes that by,
    # since such a file may be another site's.
    origin = origin_of(named_file(option) or (None if engines else find_file()), engines=engines)
    if origin.file or origin.models or not origin.engines:
        return None
    return Path(origin.engines)


def locate(option: str | None, engines: str | None = None, *, warn: bool = True) -> Config:
    origin = located(option, engines)
    try:
        return load(origin)
    except ConfigError as error:
        # The daemon goes on with its old settings, so a typo must not cut its consumers off.
        if not _is_alive(origin):
            raise
        if warn:
            console.warn(str(error))
        return load(origin, folders_only=True)


def located(option: str | None, engines: str | None = None) -> Origin:
    """The configuration file, or the flags of the last `trtd run` where they are what counts."""
    origin = origin_of(named_file(option) or find_file(), engines=engines)
    last = None if origin.has_flags() else _last_run()
    if last and not origin.file:
        return last
    # Flags are laid over a file, so a daemon from another file is another project's.
    if last and last.file == origin.file and _is_alive(last):
        return last
    return origin


def record_last_run(origin: Origin, once: bool) -> None:
    """Let other commands find a daemon that was started with flags."""
    last, trail = _last_run(), _last_run_file()
    with contextlib.suppress(OSError):  # A service's user may have no home; it has a file.
        if not origin.has_flags():
            if last and last.file == origin.file:
                trail.unlink()
        elif not (once and last and _is_alive(last)):
            disk.make_folder(trail.parent)
            disk.replace_file(trail, msgspec.json.encode(origin), trail.parent, durable=False)


def without_models(origin: Origin) -> Config:
    """For commands that need targets and folders, and can do without `models_dir`."""
    return load(
        origin if origin.file or origin.models else structs.replace(origin, models=os.devnull)
    )


def _last_run_file() -> Path:
    return state_home() / "last-run.json"


def _last_run() -> Origin | None:
    try:
        return msgspec.json.decode(_last_run_file().read_bytes(), type=Origin)
    except (OSError, msgspec.DecodeError):
        return None


def _is_alive(origin: Origin) -> bool:
    try:
        return is_running(Layout.of(load(origin, folders_only=True)))
    except ConfigError:
        return False
