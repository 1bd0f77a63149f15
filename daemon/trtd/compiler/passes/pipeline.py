"""Runs a recipe's passes in order."""

import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trtd.compiler.graph.storage import read_model, write_model
from trtd.compiler.passes.base import Context
from trtd.runtime.failures import Refused


def run_passes(
    model: Path, out: Path, names: Sequence[str], settings: Mapping[str, Any], data: Path | None
) -> list[str]:
    """Write `out/model.onnx`, and `model.onnx.data` if needed. Returns notes for the manifest."""
    rewritten, context = read_model(model), Context(settings, data)
    for name in names:
        try:
            importlib.import_module(f".{name}", __package__).apply(rewritten, context)
        except (Refused, MemoryError, OSError):
            raise
        except Exception as error:
            raise RuntimeError(f'the pass "{name}" failed: {error!r}') from error
    write_model(rewritten, out)
    return context.notes
