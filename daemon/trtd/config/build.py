"""The `[build]` table as written. None means "not set here", so that layers can be merged."""

import re
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from trtd.base.precisions import Precision
from trtd.config.decoder import Parse
from trtd.config.profiles import Fixed
from trtd.config.units import parse_period, parse_size

CalibrationMethod = Literal["minmax", "entropy", "percentile"]
HardwareCompatibility = Literal["none", "ampere_plus", "same_compute_capability"]

# Each learned profile is an engine to build and keep, for as many elements as a client asks.
DEFAULT_LEARNED_PROFILES = 16
DEFAULT_MOST_ELEMENTS = 1 << 26
DEFAULT_SEARCH_SECONDS = 600.0


def parse_capability(value: object) -> int:
    match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", str(value).strip().lower())
    if not match:
        raise ValueError(f'"{value}" is not a compute capability. Write one like 86 or "8.6"')
    return int(match[1] + match[2])


def parse_tactic_source(value: object) -> str:
    text = str(value).strip().lower()
    if not re.fullmatch(r"[+-]\w+", text):
        raise ValueError(f'"{value}" must start with + or -, like "+cudnn" or "-jit_convolutions"')
    return text


class Calibration(Struct, frozen=True):
    data: Path | None = None
    method: CalibrationMethod | None = None


class Verify(Struct, frozen=True):
    data: Path | None = None
    min_cosine: Annotated[float, Meta(ge=-1, le=1)] | None = None
    min_agreement: Annotated[float, Meta(ge=0, le=1)] | None = None
    max_samples: Annotated[int, Meta(ge=1)] | None = None
    max_drift: Annotated[float, Meta(ge=0, le=1)] | None = None

    @property
    def limits_drift(self) -> bool:
        """No drift is over 1, so that is how an override lifts the host's limit."""
        return self.max_drift is not None and self.max_drift < 1


class BuildConfig(Struct, frozen=True):
    precision: Precision | None = None
    weights_only: bool | None = None
    fallback_precision: Literal["fp32", "fp16", "bf16"] | None = None
    io_precision: Literal["fp32", "fp16"] | None = None
    precision_search: bool | None = None
    precision_search_timeout: Annotated[float, Parse(parse_period)] | None = None
    keep_fp32: tuple[str, ...] | None = None
    calibration: Calibration | None = None
    verify: Verify | None = None
    workspace: Annotated[int, Parse(parse_size)] | None = None
    tune: Literal["off", "limited_workspace", "fastest"] | None = None
    optimization_level: Annotated[int, Meta(ge=0, le=5)] | None = None
    tf32: bool | None = None
    sparse_weights: bool | None = None
    tactic_sources: tuple[Annotated[str, Parse(parse_tactic_source)], ...] | None = None
    compute_capabilities: tuple[Annotated[int, Parse(parse_capability)], ...] | None = None
    hardware_compatibility: HardwareCompatibility | None = None
    version_compatible: bool | None = None
    plugins: tuple[Path, ...] | None = None
    auto_shapes: bool | None = None
    combine_profiles: bool | None = None
    fixed: Fixed | None = None
    integer_inputs: tuple[str, ...] | None = None
    repair: bool | None = None
    dynamic_batch: bool | None = None
    partition: bool | None = None
    cpu_nodes: tuple[str, ...] | None = None
    on_demand: bool | None = None
    on_demand_profiles: Annotated[int, Meta(ge=1, le=256)] | None = None
    on_demand_max_elements: Annotated[int, Meta(ge=1)] | None = None
    on_interface_change: Literal["publish", "hold"] | None = None

    @property
    def learns_pieces(self) -> bool:
        """A trace cannot bound shapes that depend on data, so pieces learn unless told not to."""
        return bool(self.partition) and self.on_demand is not False

    @property
    def holds_interface(self) -> bool:
        return self.on_interface_change != "publish"

    @property
    def most_learned(self) -> int:
        return self.on_demand_profiles or DEFAULT_LEARNED_PROFILES

    @property
    def most_elements(self) -> int:
        return self.on_demand_max_elements or DEFAULT_MOST_ELEMENTS

    def given(self) -> dict[str, object]:
        return _given(self)

    def under(self, winner: "BuildConfig") -> "BuildConfig":
        """The tables `verify` and `calibration` merge key by key too."""
        given = winner.given()
        for key in ("verify", "calibration"):
            if (own := getattr(self, key)) and key in given:
                given[key] = structs.replace(own, **_given(getattr(winner, key)))
        return structs.replace(self, **given)

    def node_patterns(self) -> tuple[str, ...]:
        return (*(self.keep_fp32 or ()), *(self.cpu_nodes or ()))

    def data_files(self) -> list[Path]:
        return [part.data for part in (self.calibration, self.verify) if part and part.data]


def _given(table: Struct) -> dict[str, object]:
    return {key: value for key, value in structs.asdict(table).items() if value is not None}
