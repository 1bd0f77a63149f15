"""Whichever TensorRT this worker loaded. Classic and RTX have the same builder interface."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import tensorrt as trt
else:
    trt = sys.modules.get("tensorrt_rtx") or sys.modules["tensorrt"]

__all__ = ["IS_RTX", "dtype_name", "trt"]

IS_RTX = trt.__name__ == "tensorrt_rtx"

_DTYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}


def dtype_name(dtype: trt.DataType) -> str:
    return _DTYPES.get(dtype.name, dtype.name.lower())
