import numpy as np
import pytest

from tests.precision.conversion import batches, run
from tests.precision.graphs import normal, overflowing_model, text_model

SIGNATURE = "g (float[batch, 16] x) => (float[batch, 16] y)"
# A raw input would stay in fp32 from the start.
FIRST = "z = Tanh(x) h = MatMul(z, w)"
# Two factors that differ, since a square would stay in fp32 from the start.
PRODUCT = f"{FIRST} a = Abs(h) b = Relu(h) [product] s = Mul(a, b) t = Sqrt(s)"
OVERFLOWS = {
    "hidden from the output": (f"{PRODUCT} y = Tanh(t)", "product"),
    "in a node without a name": (f"{FIRST} b = Relu(h) s = Mul(h, b) y = Sqrt(s)", "s"),
    "twice": (f"{PRODUCT} u = Relu(t) v = Mul(u, t) y = Sqrt(v)", "product"),
    "far below zero": (
        f"""{FIRST} a = Relu(h) n = Neg(h) [first] s = Mul(a, n) c = Mul(s, a)
        y = Tanh(c)""",
        "first",
    ),
    "through an underflow": (
        """k = Constant<value_float = 1e-5>() z = Tanh(x) a = Abs(z) h = Mul(a, k)
        g = Relu(h) s = Mul(h, g) m = MatMul(s, w) i = Abs(m) r = Sqrt(i)
        [divide] y = Div(h, r)""",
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

# It reads a sequence, since a first layer on plain rows would stay in fp32 too.
LAYER = "g (float[batch, 2, 32] x) => (float[batch, 2, 32] y) { [layer] y = MatMul(x, w) }"


def test_an_overflow_is_reported_with_its_node_its_size_and_the_cure(conversion):
    conversion.put(overflowing_model()).convert("fp16")
    finding = conversion.check(x=batches(16), min_cosine=-1)
    assert finding.error == (
        'fp16 overflows at node "product" (Mul): the original reaches 9.69e+06 there, and fp16 '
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
    conversion.put(text_model(LAYER, w=normal(32, 32) / 100)).convert("fp16")
    finding = conversion.check(conversion.data(x=np.full((2, 2, 32), 1e5)), x=batches(2, 32))
    assert finding.error.startswith('fp16 overflows at node "layer"')
    assert finding.cure == ["layer"]


def test_a_value_near_the_limit_matters_only_before_a_build(conversion):
    conversion.put(text_model(LAYER, w=normal(32, 32) / 100)).convert("fp16")
    data = conversion.data(x=5e3 * normal(2, 2, 32))
    before = conversion.check(data, x=batches(2, 32), headroom=True)
    assert (before.error.startswith("fp16 nearly overflows"), before.cure) == (True, ["layer"])
    assert conversion.check(data, x=batches(2, 32)).error is None


def test_seeded_inputs_reach_past_zero_to_one(conversion):
    text = f"""{SIGNATURE} {{
        z = Tanh(x) n = Neg(z) r = Relu(n) h = MatMul(r, w) [grow] e = Mul(h, r) y = Tanh(e) }}"""
    model = text_model(text, w=np.full((16, 16), 2e4, "f4"))
    conversion.put(model).convert("fp16")
    assert "grow" in conversion.check(x=batches(16), headroom=True).cure


def layers(declared, operator, *shapes):
    """Layers "layer0" and so on, of positive weights, with a Relu after each."""
    lines = (f"[layer{n}] h{n} = {operator}(x{n}, w{n}) x{n + 1} = Relu(h{n})" for n in range(2))
    result = f"float[{', '.join('?' * (declared.count(',') + 1))}] x2"
    weights = {f"w{n}": abs(normal(*shape, seed=n)) / 2 for n, shape in enumerate(shapes)}
    return text_model(f"g ({declared} x0) => ({result}) {{ {' '.join(lines)} }}", **weights)


@pytest.mark.parametrize(
    ("model", "reaches"),
    [
        (layers("float[1, 4]", "MatMul", (4, 64), (64, 8)), "1,000,000"),
        (layers("float[1, 3, 8, 8]", "Conv", (8, 3, 3, 3), (8, 8, 3, 3)), "255"),
        (layers("float[1, 1, 400]", "Conv", (8, 1, 9), (8, 8, 3)), "32,767"),
    ],
    ids=["amounts", "pixels", "sound"],
)
def test_only_samples_vouch_for_layers_on_inputs_that_nothing_normalises(
    conversion, model, reaches
):
    conversion.put(model).convert("fp16")
    finding = conversion.check(headroom=True)
    assert f'if input "x0" reaches {reaches}, and there are no samples' in finding.error
    assert "layer1" in finding.cure
    shape = [each.dim_value for each in model.graph.input[0].type.tensor_type.shape.dim]
    assert conversion.check(conversion.data(x0=normal(4, *shape[1:])), headroom=True).error is None


def test_a_deep_network_that_pixels_of_255_would_blow_up_takes_normalised_ones(conversion):
    lines = (f"h{n} = Conv(x{n}, w{n}) x{n + 1} = Relu(h{n})" for n in range(8))
    text = f"g (float[1, 3, 4, 4] x0) => (float[1, 280, 4, 4] x8) {{ {' '.join(lines)} }}"
    weights = {f"w{n}": normal(280, 280, 1, 1, seed=n) / 6 for n in range(1, 8)}
    conversion.put(text_model(text, w0=normal(280, 3, 1, 1), **weights)).convert("fp16")
    (loud,) = run(conversion.original, x0=np.full((1, 3, 4, 4), 255, np.float32))
    assert (loud.max() > 30_000, conversion.check(headroom=True).error) == (True, None)


def test_a_large_model_that_would_stay_in_fp32_is_refused_for_want_of_samples(conversion):
    model = layers("float[1, 4]", "MatMul", (4, 16), (16, 40_000))
    conversion.put(model).convert("fp16")
    finding = conversion.check(headroom=True)
    assert ('verify = { data = "samples.npz" }' in finding.error, finding.cure) == (True, [])


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(
    ("condition", "cure"),
    [("c = Equal(sr, rate)", []), ("m = ReduceMean(hidden) c = Greater(m, limit)", ["rare"])],
    ids=["by an input", "by the data"],
)
def test_a_branch_is_reached_or_stays_in_fp32(conversion, precision, condition, cure):
    text = f"""g (float[1, 2, 32] hidden, int64 sr) => (float[1, 2, 32] y)
        <int64 rate = {{16000}}, float limit = {{300}}> {{ {condition}
        y = If(c) <then_branch = a () => (float[1, 2, 32] t) {{ [rare] t = MatMul(hidden, w) }},
                   else_branch = b () => (float[1, 2, 32] u) {{ u = MatMul(hidden, w) }}> }}"""
    conversion.put(text_model(text, w=normal(32, 32))).convert(precision)
    assert conversion.check(headroom=True).cure == cure
    samples = conversion.data(hidden=normal(4, 2, 32), sr=np.full(4, 8000))
    assert conversion.check(samples, headroom=True).cure == cure


def test_an_overflow_inside_scan_is_found(conversion):
    text = f"""{SIGNATURE} {{ {FIRST} y = Scan<num_scan_inputs = 1, scan_output_axes = [0],
        body = b (float[16] row) => (float[16] t) {{
            m = MatMul(row, w) r = Relu(m) t = Tanh(r) }}>(h) }}"""
    conversion.put(text_model(text, w=400 * normal(16, 16))).convert("fp16")
    assert conversion.check(x=batches(16)).error.startswith('fp16 overflows at node "m"')


def test_an_older_exports_mask_of_minus_ten_thousand_needs_no_headroom(conversion):
    text = """g (float[batch, 16] x, float[batch, 16] mask) => (float[batch, 16] y)
        <float one = {1}, float low = {-10000}> {
        padding = Sub(one, mask) bias = Mul(padding, low) z = Tanh(x) scores = Add(z, bias)
        y = Softmax(scores) }"""
    conversion.put(text_model(text)).convert("fp16")
    assert conversion.check(x=batches(16), mask=batches(16), headroom=True).error is None


def test_an_infinity_that_the_original_has_too_is_no_overflow(conversion):
    text = f"{SIGNATURE} {{ z = Tanh(x) o = Sub(z, z) l = Log(o) y = Max(l, z) }}"
    conversion.put(text_model(text)).convert("fp16")
    assert conversion.check(x=batches(16)).cosine > 0.9999


@pytest.mark.parametrize("keep_fp32", [[], ["Mul"]])
def test_a_mask_that_becomes_infinite_is_no_overflow(conversion, keep_fp32):
    text = """g (float[batch, 16] x, float[batch, 16] mask) => (float[batch, 16] y)
        <float one = {1}, float lowest = {-1e9}> {
        padding = Sub(one, mask) bias = Mul(padding, lowest) twice = Add(bias, bias)
        z = Tanh(x) scores = Add(z, twice) y = Softmax(scores) }"""
    conversion.put(text_model(text)).convert("fp16", keep_fp32)
    assert conversion.check(x=batches(16), mask=batches(16)).error is None


def test_every_node_rounds_as_it_would_on_a_gpu(conversion):
    text = f"{SIGNATURE} <float big = {{4096}}> {{ z = Tanh(x) up = Add(z, big) y = Sub(up, big) }}"
    conversion.put(text_model(text)).convert("fp16")
    assert 'output "y" has cosine 0.000000, below 0.99' in conversion.check(x=batches(16)).error


@pytest.mark.parametrize(("kind", "name"), [("float", "depth"), ("uint16", "image")])
def test_an_image_of_16_bits_is_tried_to_its_end(conversion, kind, name):
    text = f"""g ({kind}[1, 1, 8, 8] {name}) => (float[1, 4, 6, 6] y) {{
        x = Cast<to = 1>({name}) h = Conv(x, w) r = Relu(h) [second] y = Conv(r, v) }}"""
    model = text_model(text, w=abs(normal(8, 1, 3, 3)) / 3, v=normal(4, 8, 1, 1) / 2)
    conversion.put(model).convert("fp16")
    finding = conversion.check(headroom=True)
    assert (f'"{name}" reaches 65,535' in finding.error, finding.cure) == (True, ["second"])
