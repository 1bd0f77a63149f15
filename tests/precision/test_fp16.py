import numpy as np
import onnx
import pytest

from tests.precision.bench import batches, run, span
from tests.precision.graphs import dense_model, normal, text_model

BRANCHES = """g (float[4] x, bool flag) => (float[4] y) {
    outer = Relu(x)
    [choose] y = If(flag) <
        then_branch = a () => (float[4] t) { [inner] u = Mul(outer, w) t = Tanh(u) },
        else_branch = b () => (float[4] t) { u = Add(outer, w) t = Sigmoid(u) }>
}"""
CALLS = """g (float[4] x) => (float[4] y) { [call] h = local.Block(x) y = Relu(h) }
    <domain: "local", opset_import: ["" : 17]>
    Block (a) => (b) { [inner] t = Tanh(a) b = Mul(t, a) }"""


def test_every_layer_and_weight_becomes_fp16(bench):
    assert bench.put(dense_model()).convert("fp16") == []
    assert bench.fp16_operators() == ["MatMul", "Relu", "Gemm"]
    assert {each.dtype for each in bench.weights().values()} == {np.dtype(np.float16)}


@pytest.mark.parametrize(
    ("keep_fp32", "halved"),
    [
        ([], ["Relu", "Mul", "Tanh", "Add", "Sigmoid"]),
        (["inner", "Sigmoid"], ["Relu", "Tanh", "Add"]),
        (["choose"], ["Relu"]),
    ],
)
def test_bodies_are_converted_and_can_be_exempted(bench, keep_fp32, halved):
    bench.put(text_model(BRANCHES, w=normal(4))).convert("fp16", keep_fp32)
    assert bench.fp16_operators() == halved
    assert bench.check().cosine > 0.9999


@pytest.mark.parametrize(
    ("keep_fp32", "halved"),
    [([], ["Tanh", "Mul", "Relu"]), (["inner"], ["Mul", "Relu"]), (["call"], ["Relu"])],
)
def test_functions_are_converted_and_can_be_exempted(bench, keep_fp32, halved):
    bench.put(text_model(CALLS)).convert("fp16", keep_fp32)
    assert bench.fp16_operators() == halved
    assert bench.check().cosine > 0.9999


@pytest.mark.parametrize("weight", [1e5, -3e7, 1e-9])
def test_a_node_whose_weights_do_not_fit_stays_in_fp32_with_a_note(bench, weight):
    text = "g (float[4] x) => (float[4] y) { r = Relu(x) [scale] y = Mul(r, w) }"
    notes = bench.put(text_model(text, w=np.full(4, weight, np.float32))).convert("fp16")
    assert notes == [
        'fp16: some nodes stay in fp32 because their weights are outside fp16\'s range: "scale"'
    ]
    np.testing.assert_allclose(run(bench.converted, x=np.ones(4, np.float32))[0], weight, 1e-6)


@pytest.mark.parametrize("stand_in", [-1e9, np.finfo(np.float32).min])
def test_an_attention_mask_is_clamped_with_a_note_and_still_masks(bench, stand_in):
    text = """g (float[4] x, float[4] padding) => (float[4] y) {
        [mask] bias = Mul(padding, lowest) scores = Add(x, bias) y = Softmax(scores) }"""
    notes = bench.put(text_model(text, lowest=np.array(stand_in, np.float32))).convert("fp16")
    assert notes == ['fp16: constants that stand in for infinity were clamped, at "mask"']
    assert bench.fp16_operators() == ["Mul", "Add", "Softmax"]
    (y,) = run(bench.converted, x=np.full(4, -50, np.float32), padding=np.float32([0, 0, 1, 1]))
    assert y.tolist() == [0.5, 0.5, 0, 0]


@pytest.mark.parametrize(("reader", "keep_fp32"), [("Div", []), ("Mul", ["Mul"])])
def test_a_huge_constant_is_spared_also_when_read_through_identity(bench, reader, keep_fp32):
    text = f"g (float[4] x) => (float[4] y) {{ same = Identity(huge) y = {reader}(x, same) }}"
    bench.put(text_model(text, huge=np.array(-1e9, np.float32))).convert("fp16", keep_fp32)
    x = np.ones(4, np.float32)
    np.testing.assert_array_equal(run(bench.converted, x=x), run(bench.original, x=x))


def test_an_epsilon_does_not_become_zero(bench):
    text = """g (float[4] x) => (float[4] y) {
        eps = Constant<value_float = 1e-12>() d = Add(x, eps) y = Div(x, d) }"""
    bench.put(text_model(text)).convert("fp16")
    finding = bench.check(bench.data(x=np.zeros((4, 4))))
    assert (finding.error, bench.fp16_operators()) == (None, ["Add", "Div"])


def test_sizes_computed_in_floats_stay_exact(bench):
    text = """g (float[n] x) => (float[m] y) <float one = {1}> {
        r = Relu(x) shape = Shape(r) size = Cast<to = 1>(shape) same = Mul(size, one)
        back = Cast<to = 7>(same) y = Reshape(r, back) }"""
    bench.put(text_model(text)).convert("fp16")
    assert bench.fp16_operators() == ["Relu", "Reshape"]
    assert bench.check(x=span([1], [4097], [4097])).error is None


def test_resize_keeps_its_scales_in_fp32(bench):
    text = """g (float[1, 1, 4, 4] x) => (float[1, 1, 8, 8] y) <float[4] s = {1, 1, 2, 2}> {
        y = Resize(x, , s) }"""
    bench.put(text_model(text)).convert("fp16")
    assert (bench.fp16_operators(), bench.weights()["s"].dtype) == (["Resize"], np.float32)


def test_a_plugin_operator_stays_in_fp32_with_a_note(bench):
    text = "g (float[4] x) => (float[4] y) { r = Relu(x) [plugin] y = local.Mystery(r) }"
    (note,) = bench.put(text_model(text)).convert("fp16")
    assert note.endswith('the types of their tensors: "plugin"')
    assert bench.fp16_operators() == ["Relu"]


def test_exempting_everything_is_noted(bench):
    (note,) = bench.put(dense_model()).convert("fp16", ["*"])
    assert note.startswith("fp16 has no effect")


def test_a_graph_with_qdq_nodes_has_the_rest_converted(bench):
    bench.put(dense_model()).convert("int8", ["second"], bench.data(x=normal(32, 32)))
    (note,) = bench.put(onnx.load(bench.converted)).convert("fp16")
    assert note.endswith('own Q/DQ layers: "first"')
    assert bench.fp16_operators() == ["Relu", "Gemm"]
    assert bench.check(x=batches(32)).cosine > 0.9999
