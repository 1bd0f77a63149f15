"""Writes a graph with its weights, under a new name, in a form that ONNX Runtime loads."""

from pathlib import Path

import onnx.parser
import onnxruntime

from trtd.compiler.graph.model import OnnxModel

_EMPTY = '<ir_version: {}, opset_import: ["": 17]> g (float x) => (float y) {{ y = Relu(x) }}'
_KNOWN_IR_VERSION = 10


def save(source: Path, out: Path, name: str) -> None:
    model = OnnxModel.read(source)
    # Exporters stamp the newest IR version they know, whether or not the graph needs it.
    while model.proto.ir_version > _KNOWN_IR_VERSION and not _is_known(model.proto.ir_version):
        model.proto.ir_version = min(model.proto.ir_version - 1, onnx.IR_VERSION)
    model.save(out, name, f"{name}.data")


def _is_known(ir_version: int) -> bool:
    probe = onnx.parser.parse_model(_EMPTY.format(ir_version)).SerializeToString()
    try:
        onnxruntime.InferenceSession(probe, providers=["CPUExecutionProvider"])
    except Exception:  # ONNX Runtime's errors have no other common base.
        return False
    return True
