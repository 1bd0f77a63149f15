"""The precisions. Each has a pass of the same name, which fp32 needs only for `io_precision`."""

from typing import TYPE_CHECKING, Literal, NamedTuple

HalfPrecision = Literal["fp16", "bf16"]

FP16_MAX = 65504.0
MASK_BELOW = -1e9  # A value this low stands in for minus infinity.

_RECALIBRATE = (
    "Calibrate on more typical data or by another method, name the sensitive nodes in "
    'keep_fp32, or use precision = "fp16"'
)


class PrecisionInfo(NamedTuple):
    min_cosine: float  # The accuracy gate's defaults.
    min_agreement: float
    hint: str  # What to try when the gate fails.
    least_capability: int = 0  # Of the GPUs that have it.
    is_quantised: bool = False
    needs_calibration: bool = False  # Unless only its weights are quantised.
    weights_only_cosine: float | None = None  # The default with `weights_only`.
    fallback: HalfPrecision | None = None  # The default for what is not quantised, if not fp32.
    revision: int = 1  # Raise it when the graphs that its pass writes mean something else.


# Highest first. fp32 allows for TF32, which multiplies with no more digits than fp16 has.
PRECISIONS: dict[str, PrecisionInfo] = {
    "fp32": PrecisionInfo(0.999, 0.998, "Try tf32 = false"),
    # A fallback precision is written by the same code, so raise the quantised ones with these two.
    "fp16": PrecisionInfo(
        0.99, 0.998, 'Name the sensitive nodes in keep_fp32, or use precision = "fp32"', revision=3
    ),
    "bf16": PrecisionInfo(
        0.99,
        0.98,
        'Name the sensitive nodes in keep_fp32, or use precision = "fp16"',
        80,
        revision=2,
    ),
    "int8": PrecisionInfo(
        0.9,
        0.9,
        _RECALIBRATE,
        is_quantised=True,
        needs_calibration=True,
        weights_only_cosine=0.99,
        fallback="fp16",
        revision=4,
    ),
    "fp8": PrecisionInfo(
        0.95,
        0.9,
        _RECALIBRATE,
        89,
        is_quantised=True,
        needs_calibration=True,
        weights_only_cosine=0.98,
        fallback="fp16",
        revision=3,
    ),
    "int4": PrecisionInfo(
        0.9,
        0.9,
        'Give it more samples in calibration.data, or use precision = "int8" with '
        "weights_only = true",
        80,
        is_quantised=True,
        fallback="fp16",
        revision=2,
    ),
}

if TYPE_CHECKING:
    Precision = str
else:  # What configurations and messages are checked against.
    Precision = Literal[tuple(PRECISIONS)]
