"""Makes a small model, data to calibrate it, and ONNX Runtime's outputs at each bound."""

from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from trtd.compiler.graph.session import Session
from trtd.compiler.graph.storage import read_model
from trtd.runtime.arrays import Array, save_arrays
from trtd.runtime.selftest import BATCHES, CALIBRATION, IMAGE, INPUT, MODEL

_FILTERS, _FEATURES = 32, 32


def write_sample(folder: Path) -> None:
    random = np.random.default_rng(0)

    def images(count: int) -> Array:
        return random.random((count, *IMAGE), np.float32)

    (folder / MODEL).write_bytes(_model(random).SerializeToString())
    np.savez(folder / CALIBRATION, x=images(32))
    session = Session(read_model(folder / MODEL))
    for bound, batch in BATCHES.items():
        inputs = {INPUT: images(batch)}
        save_arrays(folder / f"{bound}.inputs.npz", inputs)
        save_arrays(folder / f"{bound}.expected.npz", session.run(inputs))


def _model(random: np.random.Generator) -> ModelProto:
    """A convolution and a matrix product, which are what precisions and timed kernels are for."""
    channels, pixels = IMAGE[0], IMAGE[1] * IMAGE[2]
    weights: dict[str, Array] = {
        "kernel": random.normal(0, 0.1, (_FILTERS, channels, 3, 3)).astype(np.float32),
        "flat": np.array([0, _FILTERS, pixels], np.int64),
        "matrix": random.normal(0, 0.1, (pixels, _FEATURES)).astype(np.float32),
    }
    nodes = [
        helper.make_node("Conv", [INPUT, "kernel"], ["convolved"], "conv", pads=[1] * 4),
        helper.make_node("Tanh", ["convolved"], ["active"], "tanh"),
        helper.make_node("Reshape", ["active", "flat"], ["rows"], "reshape"),
        helper.make_node("MatMul", ["rows", "matrix"], ["y"], "matmul"),
    ]
    graph = helper.make_graph(
        nodes,
        "selftest",
        [helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, ["batch", *IMAGE])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", _FILTERS, _FEATURES])],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
