"""The daemon's side of each backend: what it can honour, and what its plans depend on.

The side that loads a library is in `trtd.runtime`.
"""

from trtd.backends.base import Backend
from trtd.backends.onnxruntime import OnnxRuntime
from trtd.backends.rtx import TensorRtRtx
from trtd.backends.tensorrt import TensorRt

_BACKENDS = {backend.name: backend for backend in (TensorRt(), TensorRtRtx(), OnnxRuntime())}

AUTO = (TensorRt.name, TensorRtRtx.name)


def backend_named(name: str) -> Backend:
    return _BACKENDS[name]
