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
    """Samples to calibrate on."""
    method: CalibrationMethod | None = None
    """Where activations are clipped. Default: minmax."""


class Verify(Struct, frozen=True):
    data: Path | None = None
    """Samples for the accuracy gate, repairs and partitioning. Default: `calibration.data`, or else
    generated inputs."""
    min_cosine: Annotated[float, Meta(ge=-1, le=1)] | None = None
    """The least cosine similarity to the original. Default: by precision."""
    min_agreement: Annotated[float, Meta(ge=0, le=1)] | None = None
    """The least agreement with the original. Default: by precision."""
    max_samples: Annotated[int, Meta(ge=1)] | None = None
    """How many samples the gate runs. Default: 10,000."""
    max_drift: Annotated[float, Meta(ge=0, le=1)] | None = None
    """A version is held if its drift is higher, or cannot be measured. 1 is no limit."""

    @property
    def limits_drift(self) -> bool:
        """No drift is over 1, so that is how an override lifts the host's limit."""
        return self.max_drift is not None and self.max_drift < 1


class BuildConfig(Struct, frozen=True):
    precision: Precision | None = None
    """What to convert the graph to. If it is not set, a model that came quantised still gets its
    `fallback_precision`. Default: `"fp32"`."""
    weights_only: bool | None = None
    """For int8 and fp8, leave the activations unquantised. Default: `false`."""
    fallback_precision: Literal["fp32", "fp16", "bf16"] | None = None
    """For what is not quantised, also in a model that came quantised. Default: fp16."""
    io_precision: Literal["fp32", "fp16"] | None = None
    """`"fp16"` converts the fp32 inputs and outputs. Default: `"fp32"`."""
    precision_search: bool | None = None
    """If the gate fails, keep a few layers in a higher precision. Default: `true`."""
    precision_search_timeout: Annotated[float, Parse(parse_period)] | None = None
    """The time limit for that search. Default: 10 minutes."""
    keep_fp32: tuple[str, ...] | None = None
    """Globs of nodes to leave unconverted, by name, output or operator."""
    calibration: Calibration | None = None
    verify: Verify | None = None
    workspace: Annotated[int, Parse(parse_size)] | None = None
    """The builder's limit on scratch GPU memory."""
    tune: Literal["off", "limited_workspace", "fastest"] | None = None
    """A preset for `optimization_level`: 0, 3 or 5. Default: `"limited_workspace"`."""
    optimization_level: Annotated[int, Meta(ge=0, le=5)] | None = None
    """How long the builder searches for kernels. It overrides `tune`. Default: `3`."""
    tf32: bool | None = None
    """Let fp32 products use TF32. Default: `true`."""
    sparse_weights: bool | None = None
    """Use sparse kernels for 2:4 sparse weights. Default: `false`."""
    tactic_sources: tuple[Annotated[str, Parse(parse_tactic_source)], ...] | None = None
    """Kernel sources to add or remove, like `"+cudnn"`."""
    compute_capabilities: tuple[Annotated[int, Parse(parse_capability)], ...] | None = None
    """The GPUs that a TensorRT-RTX engine is for, like `86`. Default: 8.0 and later, and this
    host's."""
    hardware_compatibility: HardwareCompatibility | None = None
    """Which other GPUs a classic engine runs on. Default: `"none"`."""
    version_compatible: bool | None = None
    """Let later versions of classic TensorRT load the engine. Default: `false`."""
    plugins: tuple[Path, ...] | None = None
    """Plugin libraries to load for the build."""
    auto_shapes: bool | None = None
    """Choose the ranges that no profile gives. Default: on for a model with no profile."""
    combine_profiles: bool | None = None
    """Build one plan for all the profiles. Default: off."""
    fixed: Fixed | None = None
    """Inputs to turn into constants, with their values."""
    integer_inputs: tuple[str, ...] | None = None
    """Float inputs that hold sizes. A plan takes them as int64."""
    repair: bool | None = None
    """Rewrite a graph that TensorRT refuses. Default: `true`."""
    dynamic_batch: bool | None = None
    """Make a static batch dynamic. Default: `false`."""
    partition: bool | None = None
    """Run the nodes that TensorRT refuses on ONNX Runtime. Default: `false`."""
    cpu_nodes: tuple[str, ...] | None = None
    """Globs of more nodes to run there, by name or operator."""
    on_demand: bool | None = None
    """Build a profile for shapes that a client misses. Default: on only for pieces."""
    on_demand_profiles: Annotated[int, Meta(ge=1, le=256)] | None = None
    """How many of those a model keeps for each target. Default: `16`."""
    on_demand_max_elements: Annotated[int, Meta(ge=1)] | None = None
    """The most elements in such a request. Default: `67108864`."""
    on_interface_change: Literal["publish", "hold"] | None = None
    """What to do with a version that changes inputs, outputs or chosen ranges. Default:
    `"hold"`."""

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
