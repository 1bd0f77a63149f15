"""What TensorRT-RTX's compiler makes of converted graphs."""

import re

import numpy as np
import onnx
import tensorrt_rtx as trt

from tests.precision.graphs import normal, text_model
from trtd.runtime.kernels import read_kernels
from trtd.runtime.messages import LOGGER

ATTENTION = """g (float[batch, 64, 128] x) => (float[batch, 64, 128] y) {
    t = Tanh(x)
    q = MatMul(t, wq) k = MatMul(t, wk) v = MatMul(t, wv)
    qs = Reshape(q, heads) ks = Reshape(k, heads) vs = Reshape(v, heads)
    qt = Transpose<perm = [0, 2, 1, 3]>(qs) kt = Transpose<perm = [0, 2, 3, 1]>(ks)
    vt = Transpose<perm = [0, 2, 1, 3]>(vs)
    scores = MatMul(qt, kt) shares = Softmax(scores) mixed = MatMul(shares, vt)
    back = Transpose<perm = [0, 2, 1, 3]>(mixed) joined = Reshape(back, rows)
    y = MatMul(joined, wo)
}"""


def attention_model() -> onnx.ModelProto:
    weights = {f"w{x}": normal(128, 128, seed=ord(x)) / 16 for x in "qkvo"}
    shapes = {"heads": np.array([0, 0, 2, 64]), "rows": np.array([0, 0, 128])}
    return text_model(ATTENTION, **weights, **shapes)


def compiled(model, plan, profiles=1, verbosity=trt.ProfilingVerbosity.LAYER_NAMES_ONLY):
    builder = trt.Builder(LOGGER)
    network, config = builder.create_network(), builder.create_builder_config()
    parser = trt.OnnxParser(network, LOGGER)
    assert parser.parse_from_file(str(model))
    config.profiling_verbosity = verbosity
    name, (_, *rest) = network.get_input(0).name, network.get_input(0).shape
    for most in range(profiles):
        profile = builder.create_optimization_profile()
        profile.set_shape(name, [1, *rest], [2, *rest], [8 + most, *rest])
        config.add_optimization_profile(profile)
    plan.write_bytes(builder.build_serialized_network(network, config))
    return read_kernels(plan, network, profiles)


def test_a_plan_gives_the_kernels_that_the_detailed_log_lists(conversion, tmp_path, monkeypatch):
    said, plan = [], tmp_path / "plan"
    monkeypatch.setattr(type(LOGGER), "log", lambda _, severity, text: said.append(text))
    conversion.put(attention_model()).convert("fp16")
    compiled(conversion.converted, plan, verbosity=trt.ProfilingVerbosity.DETAILED)
    (listed,) = (text for text in said if text.startswith("Layers:"))
    count = len(re.findall(r"LayerType: (?!shape_call|signal|wait)", listed))

    assert compiled(conversion.converted, plan) == (count, True)
    assert compiled(conversion.converted, plan, profiles=2) == (count, True)
    assert compiled(conversion.original, plan).fused_attention is False
    conversion.put(text_model("g (float[n, 4] x) => (float[n, 4] y) { y = Softmax(x) }"))
    assert compiled(conversion.original, plan) == (1, None)
