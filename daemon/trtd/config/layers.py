"""Which settings apply to one model: the host's, the target's, the sidecar's, then overrides."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Literal

from msgspec import structs

from trtd.base.names import composed
from trtd.base.patterns import matches
from trtd.config.build import BuildConfig, Verify
from trtd.config.profiles import Profile, Span
from trtd.config.schema import Config, Images, LoadedConfig, Override, Sidecar

DEFAULT_BATCH = Span(1, 1, 8)

_UNNAMED = "a configuration file"

Source = Literal["nowhere", "host", "sidecar", "override", "flags", "miss"]

# The keys of `verify` that a sidecar may only tighten, and which of two values is the stricter.
_STRICTER: dict[str, Callable[[Any, Any], Any]] = {
    "min_cosine": max,
    "min_agreement": max,
    "max_samples": max,
    "max_drift": min,
}


@dataclass(frozen=True)
class Layers:
    builds: dict[str, BuildConfig]  # By target.
    profiles: dict[str, Profile]
    profiles_from: Source
    sidecar: Sidecar
    images: Images | None = None  # An override's, which replaces the sidecar's whole table.
    # By target: the sidecar's keys that would have loosened the operator's.
    overruled: dict[str, list[str]] = field(default_factory=dict)
    config_file: str = _UNNAMED  # For messages.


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
    builds, overruled = {}, {}
    for target in chosen:
        of_host = config.build.under(config.targets[target].build)
        of_operator = reduce(BuildConfig.under, (o.build for o in overrides), of_host)
        allowed, overruled[target] = _no_looser(sidecar.build, of_host, of_operator.verify)
        build = reduce(BuildConfig.under, [allowed, *(o.build for o in overrides)], of_host)
        has_samples = build.calibration and build.calibration.data  # A method alone does nothing.
        builds[target] = build if has_samples else structs.replace(build, calibration=None)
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
    file = config.file if isinstance(config, LoadedConfig) else _UNNAMED
    return Layers(builds, profiles, source, sidecar, images, overruled, file)


def _no_looser(
    own: BuildConfig, of_host: BuildConfig, test: Verify | None
) -> tuple[BuildConfig, list[str]]:
    """A sidecar's table without what would loosen the host's, and the keys that were left out.

    `test` is the operator's for this model, with overrides. Other samples could pass any limit.
    """
    keys = []
    if (own.on_interface_change, of_host.on_interface_change) == ("publish", "hold"):
        own, keys = structs.replace(own, on_interface_change=None), ["on_interface_change"]
    for key, stricter in _STRICTER.items():
        value, limit = getattr(own.verify, key, None), getattr(of_host.verify, key, None)
        is_looser = None not in (value, limit) and stricter(value, limit) != value
        if (key, value, limit) == ("min_agreement", 0, None):  # It passes what cannot be compared.
            is_looser = getattr(of_host.verify, "min_cosine", None) is not None
        if own.verify and is_looser:
            own = structs.replace(own, verify=structs.replace(own.verify, **{key: None}))
            keys.append(f"verify.{key}")
    if own.verify and test and test.data and own.verify.data not in (None, test.data):
        limits = (test.max_drift, test.min_cosine, test.min_agreement or None)
        if any(limit is not None for limit in limits):
            own = structs.replace(own, verify=structs.replace(own.verify, data=None))
            keys.append("verify.data")
    return own, keys
