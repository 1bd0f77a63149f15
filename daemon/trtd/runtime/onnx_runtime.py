"""Saves ONNX Runtime's optimised graph for this CPU, so that loading need not optimise again."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxruntime as ort

from trtd.runtime import parent_link, protocol
from trtd.runtime.checks import Engine
from trtd.runtime.failures import Refused, Unavailable

if TYPE_CHECKING:
    from trtd.runtime.checks import Arrays

_DTYPES = {"float": "float32", "double": "float64"}
_OUT_OF_MEMORY = re.compile(r"bad_alloc|Failed to allocate", re.I)
_NOISE = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from \S+ failed:)?")


def build(request: protocol.BuildRequest) -> protocol.BuildResult:
    parent_link.report("optimising the graph")
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(Path(protocol.OUT, "model.onnx").absolute())
    # Weights beside the graph are mapped at load rather than parsed, and may pass 2 GB.
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "model.onnx.data"
    )
    session = _session(request["model"], options, "ONNX Runtime cannot load the model")
    return {
        "inputs": _bindings(session.get_inputs()),
        "outputs": _bindings(session.get_outputs()),
        "starved": False,
        "timings_refused": False,
        "weights": None,
        "activations": [],
        "kernels": None,
        "fused_attention": None,
        "batchable": None,
        "false_range": None,
    }


def load(request: protocol.RunRequest) -> Engine:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return _Loaded(_session(request["engine"], options, "the saved graph does not load"))


def load_graph(path: Path) -> Engine:
    """For a graph that has no engine, and so has yet to be optimised."""
    return _Loaded(_session(str(path), ort.SessionOptions(), "ONNX Runtime cannot load it"))


class _Loaded:
    def __init__(self, session: ort.InferenceSession) -> None:
        self._session = session

    def inputs(self) -> list[protocol.Binding]:
        return _bindings(self._session.get_inputs())

    def numpy_type(self, binding: protocol.Binding) -> str:
        return binding["dtype"]

    def prepare(self) -> None:
        """A session is ready as it is."""

    def select(self, profile: int) -> None:
        """A session takes any shape."""

    def save_kernels(self, file: Path) -> bool:
        return False

    def run(self, inputs: Arrays, case: str) -> Arrays:
        try:
            outputs = self._session.run(None, inputs)
        except Exception as error:  # Its exceptions share no base of their own.
            if _OUT_OF_MEMORY.search(str(error)):
                raise Unavailable(f"there is too little free memory for {case}") from None
            hint = "Check the profile's shapes."
            if "Unexpected input data type" in str(error):
                hint = "Give each input the type that the model declares."
            raise Refused(f"the graph does not run on {case}: {_tidy(error)}. {hint}") from None
        return dict(zip((o.name for o in self._session.get_outputs()), outputs, strict=True))


def _session(path: str, options: ort.SessionOptions, failure: str) -> ort.InferenceSession:
    # Without VNNI, products of uint8 and int8 saturate. It then makes the weights unsigned.
    options.add_session_config_entry("session.x64quantprecision", "1")
    try:
        return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        if _OUT_OF_MEMORY.search(str(error)):
            raise Unavailable(f"{failure}: out of memory") from None
        raise Refused(f"{failure}: {_tidy(error)}. Export it again without that.") from None


def _bindings(tensors: list[Any]) -> list[protocol.Binding]:
    return [
        {
            "name": tensor.name,
            "dtype": _dtype(tensor.type),
            "shape": [axis if isinstance(axis, int) else -1 for axis in tensor.shape],
            "is_shape_tensor": False,
        }
        for tensor in tensors
    ]


def _dtype(onnx_type: str) -> str:
    name = onnx_type.removeprefix("tensor(").rstrip(")")
    return _DTYPES.get(name, name)


def _tidy(error: Exception) -> str:
    return _NOISE.sub("", " ".join(str(error).split()))[:600].rstrip(".")
