"""Every key of the configuration file and of a sidecar, with its type and default.

In this package, the text under a field is its entry in the manual: `make docs` copies it there.
Where the default is None, that text may end with "Default: WHAT IT COMES TO."
"""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from trtd.base.errors import ConfigError, did_you_mean, quoted
from trtd.base.sample_index import RATES
from trtd.config.build import BuildConfig
from trtd.config.crontab import Crontab, parse_schedule
from trtd.config.decoder import Parse
from trtd.config.exports import AnyExport, Hooks, check_exports
from trtd.config.fleet import Pool, Remote, check_fleet
from trtd.config.metrics import Metrics
from trtd.config.profiles import Profile
from trtd.config.sources import Source, check_sources
from trtd.config.units import Window, parse_duration, parse_period, parse_size, parse_window

LONGEST_SIDE = 8192
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
MOST_PROFILES = 256
_ALIAS = re.compile(r"[^./\0][^/\0]*(/[^./\0][^/\0]*)*")


def parse_sides(value: Any) -> tuple[int, int]:
    sides = value if isinstance(value, list) else [value, value]
    if len(sides) != 2 or not all(type(n) is int and 0 < n <= LONGEST_SIDE for n in sides):
        raise ValueError(f"it must be a side like 224, or [height, width], up to {LONGEST_SIDE}")
    return sides[0], sides[1]


def parse_per_channel(value: Any) -> tuple[float, ...]:
    numbers = value if isinstance(value, list) else [value]
    if not numbers or not all(type(n) in (int, float) and math.isfinite(n) for n in numbers):
        raise ValueError("it must be a number, or a list with one for each channel")
    return tuple(map(float, numbers))


def parse_scale(value: object) -> float:
    above, _, below = str(value).partition("/")
    try:
        scale = float(above) / float(below or 1)
    except (ValueError, ZeroDivisionError):
        scale = 0
    if not 0 < scale < math.inf:
        raise ValueError('it must be a number above 0, or a fraction in quotes like "1/255"')
    return scale


class Images(Struct, frozen=True):
    """None means "as the model's own files say"."""

    size: Annotated[tuple[int, int], Parse(parse_sides)] | None = None
    """One side, or `[height, width]`. Default: the input's static size."""
    resize: Literal["stretch", "crop", "letterbox"] | None = None
    """A crop keeps the centre, and a letterbox pads with grey. Default: stretch."""
    crop_fraction: Annotated[float, Meta(ge=0.25, le=1)] | None = None
    """The share of the shorter side that a crop keeps."""
    scale: Annotated[float, Parse(parse_scale)] | None = None
    """Each value is `(pixel * scale - mean) / std`. Default: 1/255."""
    mean: Annotated[tuple[float, ...], Parse(parse_per_channel)] | None = None
    """One number, or one for each channel."""
    std: Annotated[tuple[float, ...], Parse(parse_per_channel)] | None = None
    """Required with `mean`."""
    bits: Annotated[int, Meta(ge=8, le=16)] | None = None
    """How many bits of a 16-bit file are used. Default: guessed from the images."""
    channels: Literal["rgb", "bgr"] | None = None
    """Their order. Default: RGB."""

    def __post_init__(self) -> None:
        if (self.mean is None) != (self.std is None):
            raise ValueError("give both mean and std. With mean = 0 and std = 1, pixels are 0 to 1")
        if self.std and min(self.std) <= 0:
            raise ValueError("std must be above 0")
        if self.mean and self.std and self.scale is None and max(*self.mean, *self.std) > 2:
            raise ValueError("its mean and std are too large for pixels of 0 to 1. Add scale = 1")
        if self.crop_fraction and self.resize not in (None, "crop"):
            raise ValueError('crop_fraction needs resize = "crop"')


SamplingRate = Annotated[int, Meta(ge=RATES[0], le=RATES[1])]


class Audio(Struct, frozen=True):
    """None means "as the model's own files say"."""

    sampling_rate: SamplingRate | None = None
    """The model's rate. Default: that of its files, or else of the sounds."""
    scale: Annotated[float, Parse(parse_scale)] | None = None
    """The value of the loudest sound. Default: 1."""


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
    """How long a model must be unchanged before its engine is published."""
    weights_wait: Duration = 600.0
    """How long a partly updated model waits for its external data."""
    graph_wait: Duration = 30.0
    """How long new external data waits for its graph."""
    rescan: Period = 60.0
    """The time between scans. A file event starts one sooner."""
    include: tuple[str, ...] = ("**",)
    """Globs of the models to build."""
    ignore: tuple[str, ...] = ()
    """Globs of the models and folders to skip."""
    allowed_roots: tuple[Path, ...] = ()
    """Other folders that links and a sidecar's paths may point into."""
    retire_after: Duration = 600.0
    """How long a slot outlives its model, profile or target."""


class Audit(Struct, frozen=True):
    schedule: Annotated[float | Crontab, Parse(parse_schedule)] = 900.0
    """When to check the engines against the host."""
    on_driver_change: Literal["rebuild", "verify"] = "rebuild"
    """With `"verify"`, trtd rebuilds only the engines that fail a load test."""


class Workers(Struct, frozen=True):
    jobs: Annotated[int | None, Parse(parse_jobs)] = None
    """The most parallel builds. A GPU runs one at a time. Default: `"auto"`."""
    timeout: Period = 7200.0
    """The time limit for a build, without its time in the queue."""
    window: Annotated[Window, Parse(parse_window)] | None = None
    """Local hours, like `"01:00-05:00"`. Outside them, a rebuild waits if the present model has a
    loadable engine."""
    local_builds: bool = True
    """With `false`, this host only waits for engines from elsewhere."""


class Storage(Struct, frozen=True):
    max_size: Annotated[int, Parse(parse_size)] = 100 << 30
    """Above this, trtd evicts what is neither published nor pinned."""
    grace: Duration = 600.0
    """The least time that a replaced engine is kept."""


class TargetConfig(Struct, frozen=True):
    backend: BackendChoice = "auto"
    """`"auto"` prefers `tensorrt`, and keeps the choice that it first published with."""
    python: str | None = None
    """The consumer's interpreter, 3.10 or later. It does not need trtd. Default: trtd's own."""
    command: tuple[str, ...] = ()
    """A prefix that runs `python` elsewhere, as in a container."""
    expect_version: Annotated[str, Parse(parse_version)] | None = None
    """With a library whose version does not start with this, the target builds nothing."""
    gpus: tuple[Annotated[str, Parse(str)], ...] | None = None
    """UUIDs, or numbers as in `nvidia-smi`. `[]` uses none. Default: all."""
    build: BuildConfig = BuildConfig()
    """`[build]` keys for this target."""


class Override(Struct, frozen=True):
    match: Annotated[str, Parse(parse_match)]
    """A glob of models, by name or file name."""
    name: Annotated[str, Parse(parse_alias)] | None = None
    """Another name to publish the model under."""
    targets: tuple[Name, ...] | None = None
    """The targets to build for. Default: all."""
    build: BuildConfig = BuildConfig()
    """`[build]` keys."""
    profiles: Profiles = {}
    """Profiles, by name."""
    images: Images | None = None
    """It replaces the sidecar's whole `[images]`."""
    audio: Audio | None = None
    """It replaces the sidecar's whole `[audio]`."""

    def __post_init__(self) -> None:
        _check_profiles(self.profiles)


class Config(Struct, frozen=True):
    models_dir: Path
    """The folder to watch. The next two must be outside it."""
    engines_dir: Path
    """Where engines are stored and published. Default: trtd/engines, in `$XDG_STATE_HOME` or
    `~/.local/state`."""
    state_dir: Path
    """Where history, logs and running builds go. Default: state, beside `engines_dir`."""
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

    @property
    def usual_target(self) -> str:
        """The one that is meant where none is named, so that adding a target changes nothing."""
        return next(iter(self.targets)) if len(self.targets) == 1 else "default"

    def with_one_target(self, name: str | None) -> "Config":
        """For a command that works on one target: the one named, the only one, or "default"."""
        name = name or self.usual_target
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


class LoadedConfig(Config, frozen=True):
    """Apart from `Config`, whose every field is a key that users may write."""

    file: str = ""


CurrentConfig = Callable[[], Config]  # For whatever must follow a reload.


class Sidecar(Struct, frozen=True):
    build: BuildConfig = BuildConfig()
    profiles: Profiles = {}
    images: Images = Images()
    audio: Audio = Audio()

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
