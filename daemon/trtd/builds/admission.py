"""What a model's settings ask of a new version before it may replace the one that is serving."""

from dataclasses import dataclass

from trtd.config.build import BuildConfig, Verify
from trtd.config.layers import Layers
from trtd.config.profiles import Profile
from trtd.models.results import SourceFile, SourceModel


@dataclass(frozen=True)
class Admission:
    holds_interface: bool = False  # A change of inputs, outputs or chosen ranges must be accepted.
    # trtd chose each range that this leaves out.
    written: Profile = Profile()  # noqa: RUF009  (frozen)
    samples: SourceFile | None = None  # For the drift.
    verify: Verify = Verify()  # noqa: RUF009

    @property
    def has_drift_limit(self) -> bool:
        return self.verify.limits_drift


def admission_for(
    model: SourceModel, layers: Layers, profile: str, build: BuildConfig
) -> Admission:
    verify = build.verify or Verify()
    written = Profile() if layers.profiles_from == "nowhere" else layers.profiles[profile]
    samples = model.data[verify.data] if verify.data else None
    return Admission(build.holds_interface, written, samples, verify)
