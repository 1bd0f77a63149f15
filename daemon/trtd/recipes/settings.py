"""From the `[build]` table as written to the effective settings that a recipe holds."""

import re
from pathlib import Path
from typing import Literal

from msgspec import Struct, structs

from trtd.base.errors import ModelError
from trtd.base.precisions import PRECISIONS, HalfPrecision, Precision
from trtd.config.build import BuildConfig, CalibrationMethod, HardwareCompatibility
from trtd.config.profiles import Constant
from trtd.models.info import ModelInfo

_LEVEL_BY_TUNE = {"off": 0, "limited_workspace": 3, "fastest": 5}
_QUANTISED = frozenset({"QuantizeLinear", "DequantizeLinear"})
_QUANTISED_OTHERWISE = re.compile(r"Quantize|Integer|^QLinear|^Q(Att|Emb|Gemm)|^MatMul(NBits|Bnb4)")
_CONVERSION = (
    "precision",
    "weights_only",
    "fallback_precision",
    "io_precision",
    "keep_fp32",
    "calibration_method",
    "calibration_data",
    "fixed",
    "integer_inputs",
    "least_block",
)
_REPAIR = ("repair", "dynamic_batch", "precision_search")

# Keys that reach the recipe in another form, or not at all. Any other key of `BuildConfig` is
# copied into `Settings` by name, so a new one cannot be left out of the key by oversight.
_TRANSLATED = frozenset(
    {"tune", "calibration", "plugins", "verify", "partition", "cpu_nodes", "auto_shapes"}
    | {"on_demand", "on_demand_profiles", "on_demand_max_elements", "on_interface_change"}
    | {"combine_profiles", "precision_search_timeout"}
)


class Settings(Struct, frozen=True):
    """The defaults here are part of every stored key. Never change one."""

    precision: Precision = "fp32"
    keep_fp32: tuple[str, ...] = ()
    calibration_method: CalibrationMethod | None = None
    calibration_data: str | None = None
    workspace: int | None = None
    optimization_level: int = 3
    tf32: bool = True
    sparse_weights: bool = False
    tactic_sources: tuple[str, ...] = ()
    compute_capabilities: tuple[int, ...] = ()
    hardware_compatibility: HardwareCompatibility = "none"
    version_compatible: bool = False
    fixed: dict[str, Constant] = {}
    repair: bool = True  # A graph that builds is the same either way, so earlier keys stand.
    dynamic_batch: bool = False
    weights_only: bool = False
    fallback_precision: HalfPrecision | None = None
    io_precision: Literal["fp16"] | None = None
    precision_search: bool = True  # A graph that passes the gate is the same either way.
    integer_inputs: tuple[str, ...] = ()
    least_block: int | None = (
        None  # Of int4, if the backend has no smaller. It is no key of a file.
    )

    @property
    def may_drop_fallback(self) -> bool:
        """What is not quantised goes back to fp32, if the gate or the builder refuses fp16."""
        return self.fallback_precision == "fp16" and self.precision in ("fp32", "int8")

    def precisions(self) -> dict[str, Precision]:
        """Those that the engine computes in, by the key that asks for each."""
        fallback = self.fallback_precision
        return {"precision": self.precision} | (
            {"fallback_precision": fallback} if fallback else {}
        )

    def changed(self) -> list[str]:
        """The names of the settings that are not at their default."""
        return [n for n in self.__struct_fields__ if getattr(self, n) != getattr(_DEFAULTS, n)]

    def for_conversion(self) -> "Settings":
        return Settings(**{name: getattr(self, name) for name in _CONVERSION})

    def for_builder(self) -> list[str]:
        return [name for name in self.changed() if name not in (*_CONVERSION, *_REPAIR)]


_DEFAULTS = Settings()


def effective(
    build: BuildConfig, info: ModelInfo, data_digests: dict[Path, str]
) -> tuple[Settings, list[str]]:
    """The settings, spelt one way only, and a note for each that has no effect on this model."""
    given = {name: value for name, value in build.given().items() if name not in _TRANSLATED}
    given.setdefault("optimization_level", _LEVEL_BY_TUNE[build.tune or "limited_workspace"])
    given["compute_capabilities"] = tuple(sorted(set(build.compute_capabilities or ())))
    # The last entry for each source wins.
    sources = {source[1:]: source for source in build.tactic_sources or ()}
    given["tactic_sources"] = tuple(sorted(sources.values()))

    precision, notes = _precision(build, info)
    given |= _conversion(build, precision, info, notes)
    is_converted = precision != "fp32" or bool(given["fallback_precision"])
    patterns = sorted(set(build.keep_fp32 or ()))
    given["keep_fp32"] = tuple(p for p in patterns if info.node_patterns[p] and is_converted)
    if patterns and not is_converted:
        notes.append("keep_fp32 has no effect: the graph is not converted")
    if build.calibration and (idle := _why_uncalibrated(build, precision, info)):
        notes.append(f"calibration has no effect on the engine: {idle}")
    elif build.calibration and build.calibration.data:
        given["calibration_data"] = data_digests[build.calibration.data]
        if needs_calibration(build, info):
            given["calibration_method"] = build.calibration.method or "minmax"
    return structs.replace(_DEFAULTS, **given), notes


def precision_of(info: ModelInfo) -> Precision:
    if info.operators & _QUANTISED:
        return "int8"
    return "fp16" if info.main_dtype in ("float16", "bfloat16") else "fp32"


def came_quantised(info: ModelInfo) -> bool:
    return bool(info.operators & _QUANTISED) or any(
        map(_QUANTISED_OTHERWISE.search, info.operators)
    )


def needs_calibration(build: BuildConfig, info: ModelInfo) -> bool:
    quantises_activations = PRECISIONS[build.precision or "fp32"].needs_calibration
    return quantises_activations and not build.weights_only and precision_of(info) != "int8"


def _precision(build: BuildConfig, info: ModelInfo) -> tuple[Precision, list[str]]:
    """fp32 stands for the graph as it is."""
    if build.precision == "int8" and precision_of(info) == "int8":
        return "fp32", ["the graph already has Q/DQ nodes, so trtd adds none"]
    if (build.precision, info.main_dtype) in (("fp16", "float16"), ("bf16", "bfloat16")):
        return "fp32", [f"the graph is already {build.precision}, so it is built as it is"]
    if needs_calibration(build, info) and not build.calibration:
        raise ModelError(
            f'precision "{build.precision}" needs sample inputs, since the graph has no Q/DQ '
            "nodes. Give `trtd build` --calibration FILE, or add under [build]: "
            'calibration = { data = "samples.npz" }, or weights_only = true'
        )
    return build.precision or "fp32", []


def _conversion(
    build: BuildConfig, precision: Precision, info: ModelInfo, notes: list[str]
) -> dict[str, object]:
    """A key that does not bear on this precision is left at its default. Adds to `notes`."""
    row = PRECISIONS[precision]
    has_rest = row.is_quantised or _has_own_rest(build, precision, info)
    fallback = build.fallback_precision or row.fallback
    if not row.is_quantised and build.precision != "fp32":
        fallback = fallback or "fp16"
    idle = {
        "weights_only": build.weights_only and not row.is_quantised,
        "fallback_precision": build.fallback_precision in ("fp16", "bf16") and not has_rest,
    }
    notes += [f"{key} has no effect: trtd quantises nothing" for key in idle if idle[key]]
    return {
        "precision": precision,
        "weights_only": bool(build.weights_only) and row.needs_calibration,
        "fallback_precision": fallback if has_rest and fallback != "fp32" else None,
        "io_precision": "fp16" if build.io_precision == "fp16" else None,
        "precision_search": build.precision_search is not False or precision == "fp32",
    }


def _has_own_rest(build: BuildConfig, precision: Precision, info: ModelInfo) -> bool:
    """Whether it came quantised, with the rest in fp32, and no precision converts it."""
    is_half = info.main_dtype in ("float16", "bfloat16")
    return precision == "fp32" and came_quantised(info) and not is_half and not build.partition


def _why_uncalibrated(build: BuildConfig, precision: Precision, info: ModelInfo) -> str | None:
    if not PRECISIONS[precision].is_quantised or precision_of(info) == "int8":
        return "nothing is quantised"
    if build.partition:
        return "its samples are not inputs of the pieces"
    is_used = precision == "int4" or needs_calibration(build, info)
    return None if is_used else "only weights are quantised"
