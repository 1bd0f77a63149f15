"""Finds and reads the configuration, and checks its folders and what it needs of this host."""

import importlib.util
import itertools
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from trtd.base.errors import ConfigError
from trtd.config.decoder import decode
from trtd.config.exports import Export
from trtd.config.keys import read_private_key
from trtd.config.schema import Config, LoadedConfig, TargetConfig
from trtd.config.syntax import parse_keys, parse_toml

SYSTEM_FILE = Path("/etc/trtd/config.toml")
_FOLDERS = ("models_dir", "engines_dir", "state_dir")


class Origin(Struct, frozen=True):
    """Where a configuration comes from. Paths are absolute, so it means the same anywhere."""

    file: str | None = None
    models: str | None = None
    engines: str | None = None
    state: str | None = None
    backend: str | None = None
    python: str | None = None

    def has_flags(self) -> bool:
        return self != Origin(self.file)


def state_home() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "trtd"


def usual_files() -> list[Path]:
    user = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return [Path("trtd.toml"), user / "trtd/config.toml", SYSTEM_FILE]


def find_file() -> str | None:
    return next((os.path.abspath(path) for path in usual_files() if os.path.lexists(path)), None)


def load(origin: Origin, *, folders_only: bool = False) -> Config:
    """`folders_only` reads just the lines that name folders, past any fault in the rest."""
    if not origin.file and not origin.models:
        raise ConfigError(
            f"No configuration in {', '.join(map(str, usual_files()))}. "
            "To read engines, `status`, `path` and `wait` need only --engines DIR. "
            "Otherwise pass --config FILE, or start with: trtd run --models DIR"
        )
    label = origin.file or "the command line"
    folder = Path(origin.file).parent if origin.file else Path.cwd()
    table = _read(Path(origin.file), folders_only) if origin.file else {}
    _apply_flags(table, origin, label)
    config = decode(table, Config, label, folder)
    _check_folders(config, label)
    targets = {name: _anchor_python(target, folder) for name, target in config.targets.items()}
    hooks = structs.replace(config.hooks, directory=config.hooks.directory or folder)
    config = structs.replace(config, targets=targets, hooks=hooks)
    return LoadedConfig(**structs.asdict(config), file=origin.file) if origin.file else config


def _read(file: Path, folders_only: bool) -> dict[str, Any]:
    try:
        content = file.read_bytes()
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}. Pass a readable file to --config.") from None
    if folders_only:
        return parse_keys(content, str(file), _FOLDERS)
    return parse_toml(content, str(file))


def _apply_flags(table: dict[str, Any], origin: Origin, label: str) -> None:
    table.update(
        _given(models_dir=origin.models, engines_dir=origin.engines, state_dir=origin.state)
    )
    engines = table.setdefault("engines_dir", str(state_home() / "engines"))
    table.setdefault("state_dir", os.path.join(str(engines), os.pardir, "state"))

    targets = table["targets"] = table.get("targets") or {"default": {}}
    if flags := _given(backend=origin.backend, python=origin.python):
        first, *others = targets.values() if isinstance(targets, dict) else [None]
        if others or not isinstance(first, dict):
            raise ConfigError(
                f"{label}: --backend and --python need exactly one target. Set them in the file."
            )
        first.update(flags)


def _given(**flags: str | None) -> dict[str, str]:
    return {key: value for key, value in flags.items() if value}


def _check_folders(config: Config, label: str) -> None:
    for inner, outer, why in (
        ("engines_dir", "models_dir", "trtd never writes there"),
        ("state_dir", "models_dir", "trtd never writes there"),
        ("state_dir", "engines_dir", "every user can read that"),
        ("models_dir", "engines_dir", "that holds engines only"),
    ):
        path, around = getattr(config, inner), getattr(config, outer)
        if is_inside(path, around):
            raise ConfigError(
                f"{label}: {inner} ({path}) is inside {outer}, and {why}. Choose another folder."
            )
    in_state_dir = [
        "jobs",
        "logs",
        "tuning",
        *([config.downloads_dir.name] if config.sources else []),
    ]
    for key, used in itertools.product(("models_dir", "engines_dir"), in_state_dir):
        if is_inside(getattr(config, key), config.state_dir / used):
            raise ConfigError(
                f"{label}: {key} is inside {config.state_dir / used}, which trtd uses for itself. "
                "Choose another state_dir."
            )
    shared = config.remote.folder if config.remote else None
    if shared and is_inside(shared, config.models_dir):
        raise ConfigError(
            f"{label}: remote.url is inside models_dir, and trtd never writes there. "
            "Choose another folder."
        )
    own = {key: getattr(config, key) for key in _FOLDERS}
    check_repositories(config.exports, own, label)


def _anchor_python(target: TargetConfig, folder: Path) -> TargetConfig:
    # A bare name is looked up on PATH, and under `command` the path is the container's.
    if not target.python or "/" not in target.python or target.command:
        return target
    python = os.path.abspath(folder / os.path.expanduser(target.python))
    return structs.replace(target, python=python)


def is_inside(path: Path, folder: Path) -> bool:
    """Links are followed, and a folder is inside itself."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def check_repositories(exports: tuple[Export, ...], own: Mapping[str, Path], label: str) -> None:
    """Triton takes every folder in a repository for a model, so none may overlap another folder."""
    repositories = [(f"exports[{n}].{e.folder_key}", e.folder) for n, e in enumerate(exports)]
    for (key, path), (other_key, other) in (
        *itertools.product(repositories, own.items()),
        *itertools.combinations(repositories, 2),
    ):
        if is_inside(path, other) or is_inside(other, path):
            raise ConfigError(
                f"{label}: {key} ({path}) overlaps {other_key} ({other}). "
                "Give the repository a folder of its own."
            )


def require_extra(config: Config) -> None:
    if remote := config.shared_remote:
        require_package("[remote]", "obstore", "fleet")
        if remote.signing_key and (remote.is_writable or not remote.trusted_keys):
            read_private_key(remote.signing_key)
    for source in config.sources:
        if not source.repository:
            require_package(f'The source "{source.name}"', "obstore", "fleet")
    if config.pool:
        require_package("[pool]", "temporalio", "fleet")


def require_package(subject: str, package: str, extra: str) -> None:
    if not importlib.util.find_spec(package):
        raise ConfigError(
            f"{subject} needs {package}, which is not installed. "
            f"Run: {sys.executable} -m pip install 'trtd[{extra}]'"
        )
