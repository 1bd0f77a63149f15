"""Every key of the configuration file and of a sidecar, with its type and default."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Struct, structs

from trtd.base.errors import ConfigError, did_you_mean, quoted
from trtd.config.build import BuildConfig
from trtd.config.crontab import Crontab, parse_schedule
from trtd.config.decoding import Parse
from trtd.config.exports import AnyExport, Hooks, check_exports
from trtd.config.fleet import Pool, Remote, check_fleet
from trtd.config.images import Images
from trtd.config.metrics import Metrics
from trtd.config.profiles import Profile
from trtd.config.sources import Source, check_sources
from trtd.config.units import Window, parse_duration, parse_period, parse_size, parse_window

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
MOST_PROFILES = 256
_ALIAS = re.compile(r"[^./\0][^/\0]*(/[^./\0][^/\0]*)*")


def parse_name(value: object) -> str:
    if not isinstance(value, str) or not NAME.fullmatch(value):
        raise ValueError(
            f'"{value}" is not a valid name. Use up to 64 letters, digits, "_" and "-", '
            "starting with a letter or digit"
        )
    return value


def parse_profile_name(value: object) -> str:
    if (name := parse_name(value)).startswith("auto-"):
        raise ValueError(f'"{name}" starts with "auto-", which trtd keeps for itself. Rename it')
    return name


def parse_alias(value: object) -> str:
    if not isinstance(value, str) or not _ALIAS.fullmatch(value):
        raise ValueError(f'"{value}" is not a model name. Write one like "vision/resnet50"')
    return value


def parse_match(value: object) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError('write one model\'s name or a glob, in quotes, like "llm/**"')
    return value


def parse_jobs(value: object) -> int | None:
    if str(value).lower() == "auto":
        return None
    if str(value).isdecimal() and int(str(value)) > 0:
        return int(str(value))
    raise ValueError(f'"{value}" is neither "auto" nor a number of 1 or more')


def parse_version(value: object) -> str:
    # As a TOML number, 10.10 would arrive as 10.1.
    if isinstance(value, float) or not re.fullmatch(r"\d+(\.\d+){0,3}", str(value)):
        raise ValueError('write the version as text, like "10.13"')
    return str(value)


Name = Annotated[str, Parse(parse_name)]
Profiles = dict[Annotated[str, Parse(parse_profile_name)], Profile]
Duration = Annotated[float, Parse(parse_duration)]
Period = Annotated[float, Parse(parse_period)]
BackendChoice = Literal["auto", "tensorrt", "tensorrt-rtx", "onnxruntime"]


class Watch(Struct, frozen=True):
    settle: Duration = 2.0
    weights_wait: Duration = 600.0
    graph_wait: Duration = 30.0
    rescan: Period = 60.0
    include: tuple[str, ...] = ("**",)
    ignore: tuple[str, ...] = ()
    allowed_roots: tuple[Path, ...] = ()
    retire_after: Duration = 600.0


class Audit(Struct, frozen=True):
    schedule: Annotated[float | Crontab, Parse(parse_schedule)] = 900.0
    on_driver_change: Literal["rebuild", "verify"] = "rebuild"


class Workers(Struct, frozen=True):
    jobs: Annotated[int | None, Parse(parse_jobs)] = None
    timeout: Period = 7200.0
    window: Annotated[Window, Parse(parse_window)] | None = None
    local_builds: bool = True


class Storage(Struct, frozen=True):
    max_size: Annotated[int, Parse(parse_size)] = 100 << 30
    grace: Duration = 600.0


class TargetConfig(Struct, frozen=True):
    backend: BackendChoice = "auto"
    python: str | None = None
    command: tuple[str, ...] = ()
    expect_version: Annotated[str, Parse(parse_version)] | None = None
    gpus: tuple[Annotated[str, Parse(str)], ...] | None = None
    build: BuildConfig = BuildConfig()


class Override(Struct, frozen=True):
    match: Annotated[str, Parse(parse_match)]
    name: Annotated[str, Parse(parse_alias)] | None = None
    targets: tuple[Name, ...] | None = None
    build: BuildConfig = BuildConfig()
    profiles: Profiles = {}
    images: Images | None = None

    def __post_init__(self) -> None:
        _check_profiles(self.profiles)


class Config(Struct, frozen=True):
    models_dir: Path
    engines_dir: Path
    state_dir: Path
    watch: Watch = Watch()
    audit: Audit = Audit()
    workers: Workers = Workers()
    store: Storage = Storage()
    targets: dict[Name, TargetConfig] = {}
    build: BuildConfig = BuildConfig()
    profiles: Profiles = {}
    overrides: tuple[Override, ...] = ()
    metrics: Metrics = Metrics()
    hooks: Hooks = Hooks()
    exports: tuple[AnyExport, ...] = ()
    remote: Remote | None = None
    pool: Pool | None = None
    sources: tuple[Source, ...] = ()

    def __post_init__(self) -> None:
        _check_profiles(self.profiles)
        check_exports(self.exports, self.targets)
        check_fleet(self.remote, self.pool)
        check_sources(self.sources)
        for override in self.overrides:
            for name in override.targets or ():
                if name not in self.targets:
                    raise ValueError(
                        f'the override for "{override.match}" names the target "{name}", '
                        f"which has no [targets.{name}].{did_you_mean(name, self.targets)}"
                    )

    @property
    def downloads_dir(self) -> Path:
        return self.state_dir / "downloads"

    @property
    def shared_remote(self) -> Remote | None:
        """None where `[remote]` only holds keys for archives."""
        return self.remote if self.remote and self.remote.url else None

    @property
    def uses_fleet(self) -> bool:
        return bool(self.shared_remote) or not self.workers.local_builds

    def with_one_target(self, name: str | None) -> "Config":
        """For a command that works on one target: the one named, the only one, or "default"."""
        name = name or (next(iter(self.targets)) if len(self.targets) == 1 else "default")
        if name not in self.targets:
            raise ConfigError(f"Choose one of the targets {quoted(self.targets)} with --target.")
        # Overrides and exports may name the targets that go.
        overrides = tuple(structs.replace(override, targets=None) for override in self.overrides)
        targets = {name: self.targets[name]}
        return structs.replace(self, targets=targets, overrides=overrides, exports=())

    def builds(self) -> list[BuildConfig]:
        """Every `[build]` table in the operator's file."""
        of_targets = (target.build for target in self.targets.values())
        return [self.build, *of_targets, *(override.build for override in self.overrides)]


CurrentConfig = Callable[[], Config]  # For whatever must follow a reload.


class Sidecar(Struct, frozen=True):
    build: BuildConfig = BuildConfig()
    profiles: Profiles = {}
    images: Images = Images()

    def __post_init__(self) -> None:
        if self.build.plugins is not None:
            raise ValueError(
                "a sidecar cannot name plugins, since they run as code. "
                "Ask the operator to add them to trtd's configuration"
            )
        _check_profiles(self.profiles)


def _check_profiles(profiles: Profiles) -> None:
    if len(profiles) > MOST_PROFILES:
        raise ValueError(f"it has more than {MOST_PROFILES} profiles. Remove some")
