"""Writes small graphs in ONNX's text form, and runs them."""

import copy
from dataclasses import dataclass

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import onnxruntime
from onnx import helper, numpy_helper

from trtd.compiler.repair.rewriter import Rewriter

SIZES = {"N": 3, "T": 5, "P": 2, "H": 10, "W": 12}
_DOMAINS = {"com.microsoft": 1, "ai.onnx.ml": 3, "local": 1}


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    feed: dict[str, np.ndarray]


def rand(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def ints(low, high, *shape, dtype=np.int64):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def i64(*values):
    return np.array(values, np.int64)


def f32(value):
    return np.array(value, np.float32)


def graph(text, opset=17, feed=None, **weights):
    """An input that `feed` lacks is made up, with the sizes in `SIZES`."""
    domains = "".join(f', "{d}": {v}' for d, v in _DOMAINS.items() if f"{d}." in text)
    header = f'<ir_version: 10, opset_import: ["": {opset}{domains}]>'
    model = onnx.parser.parse_model(f"{header} g {text}")
    for name, value in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    for index, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{index}"
    return Case(model, made_up(model) | (feed or {}))


def made_up(model):
    feed = {}
    for seed, value in enumerate(model.graph.input):
        tensor = value.type.tensor_type
        shape = [dim.dim_value or SIZES.get(dim.dim_param, 2) for dim in tensor.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        top = {"uint8": 256, "bool": 2}.get(dtype.name, 4)
        made = rand(*shape, seed=seed) if dtype.kind == "f" else ints(0, top, *shape)
        feed[value.name] = np.asarray(made, dtype)
    return feed


def run(model, feed):
    """`model` is a model or a path."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def rewritten(case, refused=()):
    rewriter = Rewriter(ir.from_proto(copy.deepcopy(case.model)))
    rewriter.run(refused, suspected=())
    return rewriter


def assert_close(actual, expected, tolerance=1e-4):
    """Floats may differ by this share of their output's largest value."""
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (wanted.dtype, wanted.shape), name
        scale = np.abs(wanted).max(initial=0) if wanted.dtype.kind == "f" else 0
        if scale:
            np.testing.assert_allclose(actual[name], wanted, 0, tolerance * scale, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], wanted, err_msg=name)
