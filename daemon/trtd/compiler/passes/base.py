"""A pass is a module of this package whose `apply` rewrites a model in place."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trtd.compiler.graph.normalisation import normalise
from trtd.compiler.precision.interface import narrow_interface
from trtd.compiler.precision.layers import Format


@dataclass
class Context:
    settings: Mapping[str, Any]
    calibration: Path | None
    notes: list[str] = field(default_factory=list)  # For the manifest.


Pass = Callable[[ir.Model, Context], None]


def precision_pass(convert: Pass) -> Pass:
    """`convert` is given the normal form, and `io_precision` is applied to what it leaves."""

    def apply(model: ir.Model, context: Context) -> None:
        normalise(model, context.settings["keep_fp32"])
        convert(model, context)
        if context.settings.get("io_precision"):
            context.notes += narrow_interface(model.graph)

    return apply


def quantising_pass(format: Format) -> Pass:
    def convert(model: ir.Model, context: Context) -> None:
        # Calibration's readers of samples are slow to import, and 16 bits do not need them.
        from trtd.compiler.precision.quantisation import quantise

        context.notes += quantise(model, format, context.settings, context.calibration)

    return precision_pass(convert)
