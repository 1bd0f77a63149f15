import numpy as np
import onnx
import pytest

from tests.precision.conversion import batches, run, span
from tests.precision.graphs import dense_model, normal, text_model

# A raw input stays in fp32, so these graphs begin with a Sin, which does too.
BRANCHES = """g (float[4] x, bool flag) => (float[4] y) {
    s = Sin(x) outer = Relu(s)
    [choose] y = If(flag) <
        then_branch = a () => (float[4] t) { [inner] u = Mul(outer, w) t = Tanh(u) },
        else_branch = b () => (float[4] t) { u = Add(outer, w) t = Sigmoid(u) }>
}"""
CALLS = """g (float[4] x) => (float[4] y) { s = Sin(x) [call] h = local.Block(s) y = Relu(h) }
    <domain: "local", opset_import: ["" : 17]>
    Block (a) => (b) { [inner] t = Tanh(a) b = Mul(t, a) }"""


def test_every_layer_and_weight_becomes_fp16(conversion):
    assert conversion.put(dense_model()).convert("fp16") == []
    assert conversion.fp16_operators() == ["MatMul", "Relu", "Gemm"]
    assert {each.dtype for each in conversion.weights().values()} == {np.dtype(np.float16)}


@pytest.mark.parametrize(
    ("keep_fp32", "halved"),
    [
        ([], ["Relu", "Mul", "Tanh", "Add", "Sigmoid"]),
        (["inner", "Sigmoid"], ["Relu", "Tanh", "Add"]),
        (["choose"], ["Relu"]),
    ],
)
def test_bodies_are_converted_and_can_be_exempted(conversion, keep_fp32, halved):
    conversion.put(text_model(BRANCHES, w=normal(4))).convert("fp16", keep_fp32)
    assert conversion.fp16_operators() == halved
    assert conversion.check().cosine > 0.9999


@pytest.mark.parametrize(
    ("keep_fp32", "halved"),
    [([], ["Tanh", "Mul", "Relu"]), (["inner"], ["Mul", "Relu"]), (["call"], ["Relu"])],
)
def test_functions_are_converted_and_can_be_exempted(conversion, keep_fp32, halved):
    conversion.put(text_model(CALLS)).convert("fp16", keep_fp32)
    assert conversion.fp16_operators() == halved
    assert conversion.check().cosine > 0.9999


@pytest.mark.parametrize("weight", [1e5, -3e7, 1e-9])
def test_a_node_whose_weights_do_not_fit_stays_in_fp32_with_a_note(conversion, weight):
    text = "g (float[4] x) => (float[4] y) { s = Sign(x) r = Relu(s) [scale] y = Mul(r, w) }"
    notes = conversion.put(text_model(text, w=np.full(4, weight, np.float32))).convert("fp16")
    assert notes == [
        'fp16: some nodes stay in fp32 because their weights are outside fp16\'s range: "scale"'
    ]
    np.testing.assert_allclose(run(conversion.converted, x=np.ones(4, np.float32))[0], weight, 1e-6)


@pytest.mark.parametrize("stand_in", [-1e9, np.finfo(np.float32).min])
def test_an_attention_mask_is_clamped_with_a_note_and_still_masks(conversion, stand_in):
    text = """g (float[4] x, float[4] mask) => (float[4] y) <float k = {50}> {
        s = Sign(x) h = Mul(s, k)
        [masking] bias = Mul(mask, lowest) scores = Add(h, bias) y = Softmax(scores) }"""
    notes = conversion.put(text_model(text, lowest=np.array(stand_in, np.float32))).convert("fp16")
    assert notes == ['fp16: constants that stand in for infinity were clamped, at "masking"']
    assert conversion.fp16_operators() == ["Mul", "Mul", "Add", "Softmax"]
    (y,) = run(conversion.converted, x=np.full(4, -50, np.float32), mask=np.float32([0, 0, 1, 1]))
    assert y.tolist() == [0.5, 0.5, 0, 0]


@pytest.mark.parametrize(("reader", "keep_fp32"), [("Div", []), ("Mul", ["Mul"])])
def test_a_huge_constant_is_spared_also_when_read_through_identity(conversion, reader, keep_fp32):
    text = f"g (float[4] x) => (float[4] y) {{ same = Identity(huge) y = {reader}(x, same) }}"
    conversion.put(text_model(text, huge=np.array(-1e9, np.float32))).convert("fp16", keep_fp32)
    x = np.ones(4, np.float32)
    np.testing.assert_array_equal(run(conversion.converted, x=x), run(conversion.original, x=x))


def test_an_epsilon_does_not_become_zero(conversion):
    text = """g (float[4] x) => (float[4] y) {
        eps = Constant<value_float = 1e-12>() s = Sin(x) y = Add(s, eps) }"""
    conversion.put(text_model(text)).convert("fp16")
    assert conversion.fp16_operators() == ["Add"]
    assert run(conversion.converted, x=np.zeros(4, np.float32))[0].all()


def test_sizes_computed_in_floats_stay_exact(conversion):
    text = """g (float[n] x) => (float[m] y) <float one = {1}> {
        s = Sin(x) r = Relu(s) shape = Shape(r) size = Cast<to = 1>(shape) same = Mul(size, one)
        back = Cast<to = 7>(same) y = Reshape(r, back) }"""
    conversion.put(text_model(text)).convert("fp16")
    assert conversion.fp16_operators() == ["Relu", "Reshape"]
    assert conversion.check(x=span([1], [4097], [4097])).error is None


def test_resize_keeps_its_scales_in_fp32(conversion):
    text = """g (float[1, 1, 4, 4] x) => (float[1, 1, 8, 8] y) <float[4] s = {1, 1, 2, 2}> {
        t = Sin(x) y = Resize(t, , s) }"""
    conversion.put(text_model(text)).convert("fp16")
    assert (conversion.fp16_operators(), conversion.weights()["s"].dtype) == (
        ["Resize"],
        np.float32,
    )


def test_a_plugin_operator_stays_in_fp32_with_a_note(conversion):
    text = "g (float[4] x) => (float[4] y) { s = Sin(x) r = Relu(s) [plugin] y = local.Mystery(r) }"
    (note,) = conversion.put(text_model(text)).convert("fp16")
    assert note.endswith('the types of their tensors: "plugin"')
    assert conversion.fp16_operators() == ["Relu"]


def test_exempting_everything_is_noted(conversion):
    (note,) = conversion.put(dense_model()).convert("fp16", ["*"])
    assert note.startswith("fp16 has no effect")


def test_a_graph_with_qdq_nodes_has_the_rest_converted(conversion):
    conversion.put(dense_model()).convert("int8", ["second"], conversion.data(x=normal(32, 32)))
    (note,) = conversion.put(onnx.load(conversion.converted)).convert("fp16")
    assert note.endswith('own Q/DQ layers: "first"')
    assert conversion.fp16_operators() == ["Gemm"]
    assert conversion.check(x=batches(32)).cosine > 0.9999


def test_a_tensor_that_a_body_reads_first_is_cast_once(conversion):
    text = """g (float[4] x, bool flag) => (float[4] y) {
        s = Sign(x)
        c = If(flag) <then_branch = a () => (float[4] t) { t = Tanh(s) },
                      else_branch = b () => (float[4] u) { u = Relu(s) }>
        y = Add(c, s) }"""
    conversion.put(text_model(text)).convert("fp16")
    (y,) = run(conversion.converted, x=np.ones(4, np.float32), flag=np.array(False))
    assert y.tolist() == [2] * 4
