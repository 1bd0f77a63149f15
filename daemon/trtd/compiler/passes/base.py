"""What a pass is given."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class GraphPass:
    """A pass has a `call` method that rewrites the model in place.

    One that also derives from `onnx_ir.passes.InPlacePass` is given an `onnx_ir.Model`. A
    precision's pass, which runs last, is given an `OnnxModel`.
    """

    settings: Mapping[str, Any]
    calibration: Path | None
    notes: list[str] = field(default_factory=list)  # For the manifest.
