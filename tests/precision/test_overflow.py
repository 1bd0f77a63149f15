import numpy as np
import pytest

from tests.precision.conversion import batches, span
from tests.precision.graphs import normal, overflowing_model, text_model
from trtd.compiler.verify.gate import check_graph

SIGNATURE = "g (float[batch, 16] x) => (float[batch, 16] y)"
# Two factors that differ, since a square would stay in fp32 from the start.
PRODUCT = "h = MatMul(x, w) a = Abs(h) b = Relu(h) [product] s = Mul(a, b) t = Sqrt(s)"
OVERFLOWS = {
    "hidden from the output": (f"{PRODUCT} y = Tanh(t)", "product"),
    "in a node without a name": ("h = MatMul(x, w) b = Relu(h) s = Mul(h, b) y = Sqrt(s)", "s"),
    "twice": (f"{PRODUCT} u = Relu(t) v = Mul(u, t) y = Sqrt(v)", "product"),
    "far below zero": (
        """h = MatMul(x, w) a = Relu(h) n = Neg(h) [first] s = Mul(a, n) c = Mul(s, a)
        y = Tanh(c)""",
        "first",
    ),
    "through an underflow": (
        """k = Constant<value_float = 1e-5>() a = Abs(x) h = Mul(a, k) g = Relu(h) s = Mul(h, g)
        i = Identity(s) r = Sqrt(i) [divide] y = Div(h, r)""",
        "divide",
    ),
    "inside If": (
        f"""yes = Constant<value = bool {{1}}>()
        y = If(yes) <then_branch = a () => (float[batch, 16] t) {{ {PRODUCT} }},
                     else_branch = b () => (float[batch, 16] t) {{ t = Relu(x) }}>""",
        "product",
    ),
    "inside Loop": (
        f"""n = Constant<value_int = 2>() yes = Constant<value = bool {{1}}>()
        y, all = Loop(n, yes, x) <body = b (int64 i, bool go, float[batch, 16] last)
            => (bool on, float[batch, 16] next, float[batch, 16] each) {{
            on = Identity(go) early = Neg(last) {PRODUCT}
            next = Sub(t, early) each = Relu(t) }}>""",
        "product",
    ),
}


def test_an_overflow_is_reported_with_its_node_its_size_and_the_cure(conversion):
    conversion.put(overflowing_model()).convert("fp16")
    finding = conversion.check(x=batches(16), min_cosine=-1)
    assert finding.error == (
        'fp16 overflows at node "product" (Mul): the original reaches 1.1e+08 there, and fp16 '
        "ends at 65504."
    )
    assert {"product", "mean", "root"} <= set(finding.cure)


@pytest.mark.parametrize("headroom", [False, True])
@pytest.mark.parametrize(("body", "node"), OVERFLOWS.values(), ids=OVERFLOWS)
def test_the_cure_ends_the_overflow(conversion, body, node, headroom):
    conversion.put(text_model(f"{SIGNATURE} {{ {body} }}", w=400 * normal(16, 16))).convert("fp16")
    finding = conversion.check(x=batches(16), headroom=headroom)
    assert finding.error.startswith(f'fp16 overflows at node "{node}"')
    conversion.convert("fp16", finding.cure)
    assert conversion.check(x=batches(16)).error is None


def test_the_cure_leaves_out_what_was_already_exempt(conversion):
    conversion.put(overflowing_model()).convert("fp16", ["product"])
    cure = conversion.check(x=batches(16)).cure
    assert ("mean" in cure, "product" in cure) == (True, False)


def test_an_input_too_large_for_fp16_is_blamed_on_its_reader(conversion):
    conversion.put(text_model(f"{SIGNATURE} {{ [log] y = Log(x) }}")).convert("fp16")
    finding = conversion.check(conversion.data(x=np.full((2, 16), 1e6)), x=batches(16))
    assert finding.error.startswith('fp16 overflows at node "log"')
    assert finding.cure == ["log"]


def test_a_value_near_the_limit_matters_only_before_a_build(conversion):
    conversion.put(text_model(f"{SIGNATURE} {{ [log] y = Log(x) }}")).convert("fp16")
    data = conversion.data(x=np.full((2, 16), 2e4))
    before = conversion.check(data, x=batches(16), headroom=True)
    assert (before.error.startswith("fp16 nearly overflows"), before.cure) == (True, ["log"])
    assert conversion.check(data, x=batches(16)).error is None


def test_seeded_inputs_reach_past_zero_to_one(conversion):
    text = f"{SIGNATURE} <float k = {{-3}}> {{ h = Mul(x, k) [grow] e = Exp(h) y = Tanh(e) }}"
    conversion.put(text_model(text)).convert("fp16")
    assert "grow" in conversion.check(x=batches(16), headroom=True).cure


def test_an_older_exports_mask_of_minus_ten_thousand_needs_no_headroom(conversion):
    text = """g (float[batch, 16] x, float[batch, 16] mask) => (float[batch, 16] y)
        <float one = {1}, float low = {-10000}> {
        padding = Sub(one, mask) bias = Mul(padding, low) scores = Add(x, bias)
        y = Softmax(scores) }"""
    conversion.put(text_model(text)).convert("fp16")
    assert conversion.check(x=batches(16), mask=batches(16), headroom=True).error is None


def test_an_infinity_that_the_original_has_too_is_no_overflow(conversion):
    text = f"{SIGNATURE} {{ zero = Sub(x, x) l = Log(zero) y = Max(l, x) }}"
    conversion.put(text_model(text)).convert("fp16")
    assert conversion.check(x=batches(16)).cosine > 0.9999


@pytest.mark.parametrize("keep_fp32", [[], ["Mul"]])
def test_a_mask_that_becomes_infinite_is_no_overflow(conversion, keep_fp32):
    text = """g (float[batch, 16] x, float[batch, 16] mask) => (float[batch, 16] y)
        <float one = {1}, float lowest = {-1e9}> {
        padding = Sub(one, mask) bias = Mul(padding, lowest) twice = Add(bias, bias)
        scores = Add(x, twice) y = Softmax(scores) }"""
    conversion.put(text_model(text)).convert("fp16", keep_fp32)
    assert conversion.check(x=batches(16), mask=batches(16)).error is None


def test_every_node_rounds_as_it_would_on_a_gpu(conversion):
    text = f"{SIGNATURE} <float big = {{4096}}> {{ up = Add(x, big) y = Sub(up, big) }}"
    conversion.put(text_model(text)).convert("fp16")
    assert 'output "y" has cosine 0.000000, below 0.99' in conversion.check(x=batches(16)).error


@pytest.mark.parametrize(
    ("signature", "body"),
    [
        ("(float[batch, 16] x) => (float[1, 16] y)", "s = ReduceSum(h, first) y = Tanh(s)"),
        ("(float[n, 16] x) => (float[n, 16] y)", "s = ReduceSum(h, first) y = Div(h, s)"),
    ],
    ids=["over the batch", "over points"],
)
def test_a_sum_over_the_first_axis_is_checked_at_its_opt(conversion, signature, body):
    text = f"g {signature} {{ h = MatMul(x, w) {body} }}"
    model = text_model(text, w=np.full((16, 16), 8, np.float32), first=np.array([0]))
    conversion.put(model).convert("fp16")
    finding = check_graph(
        conversion.original,
        conversion.converted,
        conversion.samples,
        precision="fp16",
        data=None,
        min_cosine=None,
        shapes={"x": span([1, 16], [4096, 16], [8192, 16])},
        values={},
        engine_runs=False,
    )
    assert finding.error.startswith('fp16 overflows at node "s"')
