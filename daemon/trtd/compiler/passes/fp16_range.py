"""What fp16 can hold. Needs only NumPy."""

import numpy as np

from trtd.runtime.arrays import Array

FP16_MAX = 65504.0
MASK_BELOW = -1e9  # a value this low stands in for minus infinity


def peak(values: Array) -> float:
    """The largest magnitude, without a copy of the values. NaN if there is one."""
    return float(np.maximum(values.max(initial=0), -values.min(initial=0)))


def too_large(values: Array) -> Array:
    outside: Array = np.isfinite(values) & (np.abs(values) > FP16_MAX)
    return outside
