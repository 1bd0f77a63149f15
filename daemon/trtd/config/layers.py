"""Which settings apply to one model: the host's, the target's, the sidecar's, then overrides."""

from dataclasses import dataclass
from functools import reduce
from typing import Literal

from msgspec import structs

from trtd.base.names import composed
from trtd.base.patterns import matches
from trtd.config.build import BuildConfig
from trtd.config.profiles import Profile, Span
from trtd.config.schema import Config, Images, Override, Sidecar

DEFAULT_BATCH = Span(1, 1, 8)

Source = Literal["nowhere", "host", "sidecar", "override", "flags", "miss"]


@dataclass(frozen=True)
class Layers:
    builds: dict[str, BuildConfig]  # By target.
    profiles: dict[str, Profile]
    profiles_from: Source
    sidecar: Sidecar
    images: Images | None = None  # An override's, which replaces the sidecar's whole table.


def overrides_for(config: Config, name: str) -> list[Override]:
    return [override for override in config.overrides if applies(override, name)]


def applies(override: Override, name: str) -> bool:
    name, pattern = composed(name), composed(override.match)
    return matches(name, pattern) or matches(f"{name}.onnx", pattern)


def alias_for(config: Config, name: str) -> str:
    return next((o.name for o in reversed(overrides_for(config, name)) if o.name), name)


def layer(config: Config, name: str, sidecar: Sidecar) -> Layers:
    """`name` is the model's path under `models_dir` less the suffix, never its alias."""
    overrides = overrides_for(config, name)
    chosen = next((o.targets for o in reversed(overrides) if o.targets is not None), config.targets)
    own = [sidecar.build, *(override.build for override in overrides)]
    builds = {
        target: reduce(BuildConfig.under, [config.targets[target].build, *own], config.build)
        for target in chosen
    }
    candidates: list[tuple[dict[str, Profile], Source]] = [
        *((override.profiles, "override") for override in reversed(overrides)),
        (sidecar.profiles, "sidecar"),
        (config.profiles, "host"),
        ({"default": Profile(batch=DEFAULT_BATCH)}, "nowhere"),
    ]
    profiles, source = next(candidate for candidate in candidates if candidate[0])
    forced = next((o.build.precision for o in reversed(overrides) if o.build.precision), None)
    if forced and source != "override":
        # The operator's choice, or a flag's, wins over that of a profile from an earlier layer.
        profiles = {
            key: structs.replace(p, precision=forced) if p.precision else p
            for key, p in profiles.items()
        }
    images = next((o.images for o in reversed(overrides) if o.images), None)
    return Layers(builds, profiles, source, sidecar, images)
