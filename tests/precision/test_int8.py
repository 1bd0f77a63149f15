import tracemalloc

import numpy as np
import onnx
import pytest

from tests.precision.conversion import batches
from tests.precision.graphs import dense_model, normal, text_model
from trtd.runtime.failures import Refused

METHODS = ["minmax", "entropy", "percentile"]


def test_weights_are_signed_symmetric_and_scaled_per_output_channel(conversion):
    text = """g (float[batch, 32] x) => (float[batch, 4] y) {
        h = MatMul(x, w1) r = Gemm<transB = 1>(h, w2) y = MatMul(r, w3) }"""
    model = text_model(text, w1=normal(32, 64), w2=normal(16, 64), w3=normal(16, 4))
    conversion.put(model).convert("int8", calibration=conversion.data(x=normal(8, 32)))
    weights = conversion.weights()
    assert weights["w3"].dtype == np.float32  # The output layer is spared.
    assert np.abs(weights["w1__trtd_int8_axis1.q"]).max(axis=0).tolist() == [127] * 64
    assert np.abs(weights["w2__trtd_int8_axis0.q"]).max(axis=1).tolist() == [127] * 16
    zeros = [values for name, values in weights.items() if name.endswith(".zero")]
    assert [(each.dtype, each.any()) for each in zeros] == [(np.int8, False)] * 4


@pytest.mark.parametrize(
    ("method", "least", "most"), [("minmax", 50, 50), ("entropy", 3, 10), ("percentile", 3, 6)]
)
def test_only_minmax_lets_an_outlier_set_the_range(conversion, method, least, most):
    samples = normal(64, 4096)
    samples[40, 0] = -50
    text = "g (float[batch, 4096] x) => (float[batch, 2] y) { y = MatMul(x, w) }"
    conversion.put(text_model(text, w=normal(4096, 2))).convert(
        "int8", [], conversion.data(x=samples), method
    )
    assert least <= round(127 * conversion.weights()["x__trtd_int8.scale"].item(), 3) <= most


@pytest.mark.parametrize("method", METHODS)
def test_calibration_holds_a_few_samples_however_many_there_are(conversion, method):
    text = "g (float[batch, 64, 256] x) => (float[batch, 64, 2] y) { y = MatMul(x, w) }"
    samples = normal(200, 64, 256)
    conversion.put(text_model(text, w=normal(256, 2)))
    data = conversion.data(x=samples)
    tracemalloc.start()
    try:
        conversion.convert("int8", [], data, method)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < samples.nbytes / 5


@pytest.mark.parametrize("method", METHODS)
def test_zero_weights_and_zero_data_still_give_positive_scales(conversion, method):
    text = "g (float[batch, 4] x) => (float[batch, 2] y) { [only] y = MatMul(x, w) }"
    conversion.put(text_model(text, w=np.zeros((4, 2), np.float32)))
    notes = conversion.convert("int8", [], conversion.data(x=np.zeros((3, 4))), method)
    assert 'int8: the calibration data gave only zeros to "only"' in notes
    assert min(each.min() for name, each in conversion.weights().items() if "scale" in name) > 0


def test_layers_that_share_an_input_share_its_quantiser(conversion):
    text = """g (float[batch, 3, 8, 8] x) => (float[batch, 16, 8, 8] y) {
        alias = Identity(w) a = Conv(x, alias) b = ConvTranspose(x, v) y = Add(a, b) }"""
    data = conversion.data(x=normal(8, 3, 8, 8))
    conversion.put(text_model(text, w=normal(16, 3, 1, 1), v=normal(3, 16, 1, 1)))
    conversion.convert("int8", calibration=data)
    operators = [node.op_type for node in onnx.load(conversion.converted).graph.node]
    assert (operators.count("QuantizeLinear"), operators.count("DequantizeLinear")) == (1, 3)
    assert conversion.check(data, x=batches(3, 8, 8)).cosine > 0.999


def test_layers_inside_a_body_are_noted(conversion):
    text = """g (float[1, 4] x, bool flag) => (float[1, 4] y) {
        h = MatMul(x, w)
        y = If(flag) <then_branch = a () => (float[1, 4] t) { [inner] t = MatMul(h, w) },
                      else_branch = b () => (float[1, 4] e) { e = Relu(h) }> }"""
    data = conversion.data(x=normal(2, 4), flag=np.array([True, False]))
    notes = conversion.put(text_model(text, w=normal(4, 4))).convert("int8", calibration=data)
    assert notes[1] == 'int8: layers inside If, Loop or Scan stay in fp32: "inner"'


def test_int8_without_data_is_refused(conversion):
    with pytest.raises(Refused, match="int8 needs calibration data"):
        conversion.put(dense_model()).convert("int8")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Relu(x)", "nothing to quantise"),
        ("h = local.Mystery(x) y = MatMul(h, w)", "ONNX Runtime, which cannot load it: .*Mystery"),
        (
            "i = Constant<value_ints = [9]>() h = Gather(x, i) y = MatMul(h, w)",
            "does not run on the calibration data: [^/]*out of",
        ),
    ],
)
def test_a_model_that_cannot_be_calibrated_is_refused(conversion, body, message):
    conversion.put(text_model(f"g (float[n, 4] x) => (float[m, 4] y) {{ {body} }}", w=normal(4, 4)))
    with pytest.raises(Refused, match=message):
        conversion.convert("int8", calibration=conversion.data(x=normal(2, 4)))


def quantised_inputs(conversion):
    """Of each named node, the positions that come through Q/DQ nodes."""
    nodes = onnx.load(conversion.converted).graph.node
    restored = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    found = {n.name: [at for at, x in enumerate(n.input) if x in restored] for n in nodes if n.name}
    return {name: places for name, places in found.items() if places}


def test_residual_inputs_are_quantised_but_no_stream_that_only_norms_read(conversion):
    text = """g (float[batch, 16, 4, 4] x) => (float[batch, 16, 4, 4] y) {
        [a] a = Conv(x, w) ar = Relu(a) [skip] s = Add(ar, x)
        [b] b = Conv(s, w) [c] c = Conv(b, w) [side] side = Conv(s, w) [join] j = Add(side, c)
        n = Softmax(j) [d] d = Conv(n, w) [stream] t = Add(j, d)
        [last] y = Conv(t, w) }"""
    data = conversion.data(x=normal(8, 16, 4, 4))
    conversion.put(text_model(text, w=normal(16, 16, 1, 1))).convert("int8", calibration=data)
    layers = {name: [0, 1] for name in ("a", "b", "c", "side", "d")}
    assert quantised_inputs(conversion) == layers | {"skip": [1], "join": [0]}
    conversion.convert("int8", calibration=data, kept_in_fallback=["a", "side"])
    assert quantised_inputs(conversion).keys() == {"b", "c", "d"}


@pytest.mark.parametrize(
    ("precision", "fast"), [("int8", {"plain", "large", "depthwise", "few"}), ("fp8", {"plain"})]
)
def test_layers_with_no_fast_kernel_are_left_out(conversion, precision, fast):
    text = """g (float[batch, 16, 12, 12] x) => (float[batch, 5, 4, 4] y) {
        [plain] a = Conv(x, w) [large] b = Conv(a, large) [depthwise] c = Conv<group = 16>(b, each)
        [few] d = Conv(c, few) [odd] e = Conv(d, odd) [narrow] f = MatMul(e, m)
        y = MatMul(f, m) }"""
    shapes = {"w": (16, 16, 1, 1), "large": (16, 16, 7, 7), "each": (16, 1, 3, 3), "m": (4, 4)}
    shapes |= {"few": (7, 16, 1, 1), "odd": (5, 7, 1, 1)}
    conversion.put(text_model(text, **{name: normal(*shape) for name, shape in shapes.items()}))
    conversion.convert(precision, calibration=conversion.data(x=normal(4, 16, 12, 12)))
    assert quantised_inputs(conversion).keys() == fast
