"""Inputs in the thousands square far past fp16, and no sample shows that to the converter."""

import numpy as np
import pytest

from tests.precision.conversion import run
from tests.precision.graphs import normal, normalised_rows, text_model
from trtd.compiler.graph.storage import read_model, to_proto
from trtd.compiler.verify.emulation import round_every_node

CENTRED = "m = ReduceMean<axes = [-1]>(h) d = Sub(h, m)"
DIVIDED = "e = Add(v, eps) s = Sqrt(e) n = Div(h, s)"
TWO_NORMS = "g = Relu(h) a = ReduceL2(h) b = ReduceL2(g)"
SCALED = "c = Div(d, l) n = Expand(c, width)"
NORMS = {
    "layer norm": f"{CENTRED} p = Pow(d, two) v = ReduceMean<axes = [-1]>(p) {DIVIDED}",
    "by Mul": f"p = Mul(h, h) v = ReduceMean<axes = [-1]>(p) {DIVIDED}",
    "by Mul of a copy": f"c = Cast<to = 1>(h) p = Mul(c, h) v = ReduceSum(p, last) {DIVIDED}",
    "by Abs": f"a = Abs(h) p = Mul(a, a) v = ReduceSum(p, last) {DIVIDED}",
    "a cast exponent": f"k = Cast<to = 1>(whole) p = Pow(h, k) v = ReduceSum(p, last) {DIVIDED}",
    "by a reciprocal": """p = Pow(h, two) v = ReduceMean<axes = [-1]>(p) e = Add(v, eps)
        s = Sqrt(e) r = Reciprocal(s) n = Mul(h, r)""",
    "by a negative power": """p = Pow(h, two) v = ReduceSum(p, last) e = Max(v, eps)
        r = Pow(e, root) n = Mul(r, h)""",
    "a difference of means": f"""p = Mul(h, h) a = ReduceMean<axes = [-1]>(p)
        m = ReduceMean<axes = [-1]>(h) b = Mul(m, m) v = Sub(a, b) {DIVIDED}""",
    "ReduceSumSquare": f"v = ReduceSumSquare<axes = [-1]>(h) {DIVIDED}",
    "ReduceL2": "l = ReduceL2<axes = [-1]>(h) c = Clip(l, eps) n = Div(h, c)",
    "a product with ones": f"p = Mul(h, h) v = MatMul(p, ones) {DIVIDED}",
    "a product with itself": f"t = Transpose(h) v = MatMul(h, t) {DIVIDED}",
    "Einsum": f'v = Einsum<equation = "bi,bi->b">(h, h) {DIVIDED}',
    "in a branch": """yes = Constant<value = bool {1}>() n = If(yes) <
        then_branch = a () => (float[1, 64] o) { p = Mul(h, h) v = ReduceSum(p, last)
            e = Add(v, eps) s = Sqrt(e) o = Div(h, s) },
        else_branch = b () => (float[1, 64] o) { o = Tanh(h) }>""",
    "a difference computed twice": f"""{CENTRED} c = Sub(h, m) p = Mul(d, c)
        v = ReduceMean<axes = [-1]>(p) {DIVIDED}""",
    "with one factor scaled": f"c = Div(h, two) p = Mul(c, h) v = ReduceSum(p, last) {DIVIDED}",
    "a mean by a sum": f"""t = ReduceSum(h, last) k = Size(h) c = Cast<to = 1>(k) m = Div(t, c)
        d = Sub(h, m) p = Mul(d, d) v = ReduceMean<axes = [-1]>(p) {DIVIDED}""",
    "squared in a branch": """yes = Constant<value = bool {1}>() p = If(yes) <
        then_branch = a () => (float[1, 64] o) { o = Mul(h, h) },
        else_branch = b () => (float[1, 64] u) { u = Tanh(h) }>
        v = ReduceSum(p, last) s = Sqrt(v) n = Div(x, s)""",
    "a filter bank": "p = Mul(h, h) v = MatMul(p, bank) l = Log(v) n = Slice(l, zero, width, last)",
    "ReduceL1": "l = ReduceL1<axes = [-1]>(h) n = Div(h, l)",
    "a sum of sizes": "a = Abs(h) l = ReduceSum(a, last) n = Div(h, l)",
    "a mean of norms": """l = ReduceL2<axes = [-1]>(h) m = ReduceMean(l) r = Div(l, m)
        n = Expand(r, width)""",
    "a cosine": f"{TWO_NORMS} p = Mul(h, g) d = ReduceSum(p, last) l = Mul(a, b) {SCALED}",
    "a matrix of cosines": f"""{TWO_NORMS} t = Transpose(g) d = MatMul(h, t) l = MatMul(a, b)
        {SCALED}""",
    "a distance": f"""g = Relu(h) a = ReduceSumSquare(h) b = ReduceSumSquare(g) t = Transpose(g)
        d = MatMul(h, t) both = Add(a, b) v = Sub(both, d) {DIVIDED}""",
    "LayerNormalization": "n = LayerNormalization(h, gain)",
    "LpNormalization": "n = LpNormalization(h)",
}
CONSTANTS = "float two = {2}, float root = {-0.5}, float eps = {1e-12}, int64 whole = {2}"


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_a_norm_stays_in_fp32_and_the_layers_around_it_do_not(conversion, norm):
    text = f"""g (float[1, 64] x) => (float[1, 128] y) <{CONSTANTS}, int64[1] last = {{-1}}> {{
        {normalised_rows(64)} first = Gemm(rows, same) h = Relu(first) {norm} y = Gemm(n, w) }}"""
    ones = np.ones((64, 1), np.float32)
    weights = {"w": normal(64, 128), "ones": ones, "gain": ones[:, 0], "bank": abs(normal(64, 80))}
    weights["same"] = np.eye(64, dtype=np.float32)
    places = {"zero": np.array([0]), "width": np.array([64])}
    conversion.put(text_model(text, **weights, **places)).convert("fp16")
    around = {"Abs", "Expand", "Relu", "Slice", "Tanh", "Transpose"}
    assert [op for op in conversion.fp16_operators() if op not in around] == ["Gemm", "Gemm"]

    rounded = read_model(conversion.converted)
    round_every_node(rounded.graph)
    x = 10_000 * normal(1, 64)
    (expected,) = run(conversion.original, x=x)
    (actual,) = run(to_proto(rounded).SerializeToString(), x=x)
    np.testing.assert_allclose(actual, expected, atol=0.01 * np.abs(expected).max())


@pytest.mark.parametrize(
    "body",
    [
        "a = Relu(x) k = Size(x) s = Cast<to = 1>(k) b = Tanh(x) q = Div(a, s) r = Div(b, s)"
        " t = Transpose(r) p = MatMul(q, t) y = MatMul(p, x)",
        "t = Tanh(x) a = Relu(t) p = Mul(a, a) y = MatMul(p, w)",
    ],
    ids=["attention with one scale on both sides", "a layer after a squared Relu"],
)
def test_a_product_that_is_no_norm_is_converted(conversion, body):
    text = f"g (float[4, 80] x) => (float[4, 80] y) {{ {body} }}"
    conversion.put(text_model(text, w=normal(80, 80))).convert("fp16")
    assert conversion.fp16_operators().count("MatMul") == body.count("MatMul")
