"""Runs a recipe's passes in order."""

import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trtd.base.precisions import PRECISIONS
from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.passes.interface import narrow_interface
from trtd.runtime.failures import Refused


def run_passes(
    model: Path, out: Path, names: Sequence[str], settings: Mapping[str, Any], data: Path | None
) -> list[str]:
    """Write `out/model.onnx`, and `model.onnx.data` if needed. Returns notes for the manifest."""
    notes: list[str] = []

    def call(name: str, subject: object) -> None:
        try:
            module = importlib.import_module(f".{name}", __package__)
            module.Pass(settings, data, notes).call(subject)
        except (Refused, MemoryError, OSError):
            raise
        except Exception as error:
            raise RuntimeError(f'the pass "{name}" failed: {error!r}') from error

    if on_ir := [name for name in names if name not in PRECISIONS]:
        import onnx_ir  # Slow to import, and a precision alone does not need it.

        loaded = onnx_ir.load(model, "protobuf")
        for name in on_ir:
            call(name, loaded)
        rewritten = OnnxModel(onnx_ir.to_proto(loaded), model.parent)
    else:
        rewritten = OnnxModel.read(model)
    for name in filter(PRECISIONS.__contains__, names):
        rewritten = rewritten.in_normal_form(settings["keep_fp32"])
        call(name, rewritten)
        if settings.get("io_precision"):
            notes += narrow_interface(rewritten.graph)
    rewritten.save(out)
    return notes
