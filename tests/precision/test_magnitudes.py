"""What 16 bits would harm on a plausible input stays in fp32, though no sample shows it."""

import numpy as np
import pytest

from tests.precision.conversion import run
from tests.precision.graphs import normal, text_model
from trtd.compiler.graph.session import Session
from trtd.compiler.graph.storage import read_model
from trtd.compiler.verify.emulation import round_every_node

f32 = np.float32
AMOUNTS = f32([[120, 3, 45, 85000], [80, 1, 30, 52000]])
PRESSURES = 1013 + normal(4, 32) / 2
TONE = f32([3000 * np.sin(0.2 * np.arange(1760))])
WAVES = f32(np.cos(np.outer(np.arange(1, 33) * 0.05, np.arange(512))) * np.hanning(512))
LAYER = normal(32, 32) / 6
CONSTANTS = {
    "one": f32(1),
    "two": f32(2),
    "first": np.array([1]),
    "scores": np.arange(32, dtype=f32),
    "narrow": normal(4, 32) / 2,
    "layer": LAYER,
    "wide": np.tile(LAYER, (128, 1)) / 128,
    "positive": abs(LAYER),
    "tiny": LAYER * f32([1e-5, *[1] * 31])[:, None],
    "offset": -1013 * LAYER.sum(0),
    "gain": np.ones(32, f32),
    "centre": np.full(32, 1013, f32),
    "pitches": f32([np.exp(-np.arange(32) / 4)]),
    "filters": WAVES[:, None],
    "basis": np.ascontiguousarray(WAVES.T),
    "head": normal(32, 16, seed=1),
}
ROWS = "float[batch, 32] x"
STEPS = "float[batch, time, 32] x"
LONG = abs(normal(1, 90_000, 32))
# Each gives `n`, of 32 ordinary values, to a last layer.
HAZARDS = {
    "the log of an amount": (
        "float[batch, 4] x",
        "a = Add(x, one) l = Log(a) n = MatMul(l, narrow)",
        AMOUNTS,
    ),
    "an amount in integers": (
        "int64[batch, 32] x",
        "f = Cast<to = 1>(x) h = MatMul(f, layer) n = Softmax(h)",
        np.tile(AMOUNTS, 8).astype(np.int64),
    ),
    "a scaler": (STEPS, "c = Sub(x, centre) n = Mul(c, two)", PRESSURES[None]),
    "a batch norm": (ROWS, "n = BatchNormalization(x, gain, gain, centre, gain)", PRESSURES),
    "a centre in the bias": (
        "float[batch, 4096] x",  # Too wide for a table, whose first layer would stay anyway.
        "n = Gemm(x, wide, offset)",
        np.tile(PRESSURES, 128),
    ),
    "a centre after the layer": (STEPS, "h = MatMul(x, layer) n = Add(offset, h)", PRESSURES[None]),
    "a scale in the weights": (STEPS, "n = MatMul(x, tiny)", f32([[[85000, *[1] * 31]]])),
    "a norm after the layer": (
        STEPS,
        "h = MatMul(x, layer) n = LayerNormalization(h, gain)",
        np.tile(AMOUNTS, 8)[None],
    ),
    "a timestep": (
        "float[batch, 1] x",
        "a = MatMul(x, pitches) n = Sin(a)",
        f32([[999], [981]]),
    ),
    "the sine of an activation": (
        ROWS,
        "t = Sign(x) a = Mul(t, centre) b = Mul(a, two) c = Add(b, pitches) n = Sin(c)",
        PRESSURES,
    ),
    "the log of a probability": (
        ROWS,
        "t = Sign(x) m = Mul(t, scores) p = Softmax(m) l = Log(p) n = Neg(l)",
        PRESSURES,
    ),
    "16-bit sound": (
        "float[batch, 1760] x",
        """u = Unsqueeze(x, first) c = Conv<strides = [160]>(u, filters)
        t = Transpose<perm = [0, 2, 1]>(c) p = Mul(t, t) m = MatMul(p, positive) n = Log(m)""",
        TONE,
    ),
    "frames of sound": (
        "float[batch, frames, 512] x",
        "s = MatMul(x, basis) a = Abs(s) n = Log(a)",
        TONE[:, None, :512],
    ),
    "a weighted mean": (
        STEPS,
        """g = Sigmoid(x) t = Tanh(x) p = Mul(g, t) top = ReduceSum(p, first)
        count = ReduceSum(g, first) n = Div(top, count)""",
        LONG + 2,
    ),
    "a sum and its layers": (
        STEPS,
        """g = Sigmoid(x) s = ReduceSum(g, first) h = MatMul(s, layer) r = Relu(h)
        k = MatMul(r, layer) n = LayerNormalization(k, gain)""",
        LONG + 2,
    ),
    "a product over time": (
        STEPS,
        """g = Sigmoid(x) t = Tanh(x) s = Einsum<equation = "bti,btj->bij">(g, t)
        z = Shape(x) c = Gather(z, first) f = Cast<to = 1>(c) i = Reciprocal(f) n = Mul(s, i)""",
        LONG + 2,
    ),
    "a total in a loop": (
        "float[time, 32] x",
        """s = Scan<num_scan_inputs = 1, body = b (float[1, 32] total, float[32] row)
            => (float[1, 32] next) { g = Sigmoid(row) next = Add(total, g) }>(pitches, x)
        n = Log(s)""",
        LONG[0, :6000],
    ),
}


def rounded(conversion, **inputs):
    model = read_model(conversion.converted)
    round_every_node(model.graph)
    return next(iter(Session(model).run(inputs).values()))


def model_of(inputs, body, rank):
    output = ", ".join("?" * (rank - 1))
    text = f"g ({inputs}) => (float[{output}, 16] y) {{ {body} r_ = Relu(n) y = MatMul(r_, head) }}"
    return text_model(
        text, **{name: np.asarray(value) for name, value in CONSTANTS.items() if name in text}
    )


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("hazard", HAZARDS)
def test_a_hazard_stays_in_fp32_and_the_layer_after_it_does_not(conversion, hazard, precision):
    declared, body, x = HAZARDS[hazard]
    rank = 3 if "sound" in hazard or declared is STEPS else 2
    conversion.put(model_of(declared, body, rank)).convert(precision)
    (expected,) = run(conversion.original, x=x)
    np.testing.assert_allclose(rounded(conversion, x=x), expected, atol=0.02 * abs(expected).max())
    assert f"head__trtd_{precision}" in conversion.weights()


ATTENTION = """g (float[batch, time, 32] x, {mask}) => (float[batch, time, 32] y) {{
    q = MatMul(x, layer) k = MatMul(x, positive) t = Transpose<perm = [0, 2, 1]>(k)
    s = MatMul(q, t) {masking} p = Softmax(m) y = MatMul(p, q) }}"""
PADDING = np.outer(np.arange(6) < 4, np.arange(6) < 4)[None]


@pytest.mark.parametrize(
    ("declared", "masking", "given", "halved"),
    [
        ("bool[batch, time, time] given", "m = Where(given, s, low)", PADDING, False),
        ("float[batch, time, time] mask", "m = Add(s, mask)", f32(~PADDING) * f32(-3e38), True),
        (
            "int64[batch, time, time] valid",
            "f = Cast<to = 1>(valid) o = Sub(one, f) b = Mul(o, lowest) m = Add(s, b)",
            PADDING.astype(np.int64),
            True,
        ),
    ],
    ids=["by -1e6", "by the caller's own stand-in", "by an input of another name"],
)
def test_rows_of_padding_give_no_nan(conversion, declared, masking, given, halved):
    weights = {"layer": LAYER, "positive": LAYER.T / 4, "one": np.array(1, f32)}
    weights |= {"low": np.array(-1e6, f32), "lowest": np.array(-1e9, f32)}
    text = ATTENTION.format(mask=declared, masking=masking)
    conversion.put(text_model(text, **weights)).convert("fp16")
    inputs = {"x": normal(1, 6, 32), declared.split()[-1]: given}
    (expected,) = run(conversion.original, **inputs)
    np.testing.assert_allclose(rounded(conversion, **inputs), expected, atol=0.02)
    operators = conversion.fp16_operators()
    assert (operators.count("MatMul"), "Softmax" in operators) == (4, halved)


@pytest.mark.parametrize(
    ("inputs", "body", "halved"),
    [
        (
            "float[batch, 3, height, width] x",
            """c = Conv(x, kernel) s = Sigmoid(c) m = Mul(c, s) z = Shape(x)
            yes = ConstantOfShape<value = bool[1] {1}>(z) w = Where(yes, m, c)
            y = Conv(w, kernel)""",
            ["Conv", "Sigmoid", "Mul", "Where", "Conv"],
        ),
        (
            "float[batch, 2, 1, 32] x, float[batch, 2, time, 32] past",
            """k = MatMul(x, layer) all = Concat<axis = 2>(past, k)
            t = Transpose<perm = [0, 1, 3, 2]>(all) z = Shape<start = 3>(k) f = Cast<to = 1>(z)
            r = Sqrt(f) s = MatMul(k, t) d = Div(s, r) p = Softmax(d) y = MatMul(p, all)""",
            ["MatMul", "Concat", "Transpose", "MatMul", "Div", "Softmax", "MatMul"],
        ),
        (
            "float[batch, 1, time, 32] x",
            "h = MatMul(x, layer) r = Relu(h) p = Softmax<axis = 2>(r) y = Softmax(r)",
            ["MatMul", "Relu", "Softmax"],
        ),
        (
            "float[batch, 1, time, 32] x, int64[batch, 1, 1, time] counts, int64[n, 1] places",
            """h = MatMul(x, layer) ends = CumSum(counts, last) starts = Sub(ends, counts)
            a = Less(places, ends) b = GreaterOrEqual(places, starts) both = And(a, b)
            f = Cast<to = 1>(both) e = MatMul(f, h) y = MatMul(e, layer)""",
            ["MatMul"] * 3,
        ),
    ],
    ids=[
        "pixels",
        "attention with a cache",
        "a softmax, but not over time",
        "an alignment by durations",
    ],
)
def test_what_is_safe_is_converted(conversion, inputs, body, halved):
    text = f"g ({inputs}) => (float[?, ?, ?, ?] y) <int64 last = {{-1}}> {{ {body} }}"
    conversion.put(text_model(text, kernel=normal(3, 3, 1, 1), layer=LAYER)).convert("fp16")
    assert conversion.fp16_operators() == halved


def test_layers_that_a_dynamic_sum_keeps_in_fp32_get_a_note(conversion):
    text = f"""g ({STEPS}) => (float[batch, 1, 32] y) <int64[1] first = {{1}}> {{
        h = MatMul(x, layer) r = Relu(h) s = ReduceSum(r, first) [head] y = MatMul(s, layer) }}"""
    (note,) = conversion.put(text_model(text, layer=LAYER)).convert("fp16")
    assert note.endswith('read a sum over a dynamic axis, which may outgrow fp16: "head"')
    assert conversion.put(text_model(text.replace("time", "9"), layer=LAYER)).convert("fp16") == []


@pytest.mark.parametrize(
    ("body", "grows"),
    [
        ("p = Softmax(t) s = ReduceSum(p, first)", True),
        ("p = Softmax(t) q = Transpose<perm = [0, 2, 1]>(p) s = MatMul(q, t)", True),
        ("SCORES p = Softmax(a) q = Transpose<perm = [0, 2, 1]>(p) s = MatMul(q, t)", True),
        ("SCORES p = Softmax(a) s = MatMul(p, t)", False),
        ("p = Softmax<axis = 1>(t) m = Mul(p, t) s = ReduceSum(m, first)", False),
        ("p = Softmax<axis = 1>(t) q = Transpose<perm = [0, 2, 1]>(p) s = MatMul(q, t)", False),
    ],
    ids=["areas", "clusters", "over queries", "attention", "pooling", "pooling by a product"],
)
def test_a_softmax_bounds_only_a_sum_over_its_own_axis(conversion, body, grows):
    body = body.replace("SCORES", "k = Transpose<perm = [0, 2, 1]>(t) a = MatMul(t, k)")
    conversion.put(model_of(STEPS, f"t = Tanh(x) {body} n = Neg(s)", 3)).convert("fp16")
    assert ("head" in conversion.weights()) == grows


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(
    ("table", "last"),
    [
        (f32([19.99, 0.1, 7.77]), "y = Identity(v)"),
        (f32([301, 2051, 4001]), "y = Add(v, v)"),
        (np.arange(100_000, dtype=f32)[::-1], "y = Identity(v)"),
    ],
    ids=["prices", "ids", "many ids"],
)
def test_numbers_that_are_looked_up_for_an_output_stay_exact(conversion, table, last, precision):
    text = f"g (int64[3] i) => (float[3] y) {{ v = Gather(table, i) {last} }}"
    conversion.put(text_model(text, table=table)).convert(precision)
    i = np.arange(3)
    np.testing.assert_array_equal(rounded(conversion, i=i), run(conversion.original, i=i)[0])


def test_embeddings_that_are_looked_up_for_an_output_are_halved(conversion):
    text = "g (int64[3] i) => (float[3, 64] y) { y = Gather(table, i) }"
    conversion.put(text_model(text, table=normal(2000, 64))).convert("fp16")
    assert conversion.fp16_operators() == ["Gather"]


@pytest.mark.parametrize(("name", "first"), [("masked_amounts", "Neg"), ("mask_sales", "Identity")])
def test_amounts_are_no_mask_whatever_their_name(conversion, name, first):
    body = f"a = {first}({name}) h = MatMul(a, narrow) n = Tanh(h)"
    conversion.put(model_of(f"float[batch, 4] {name}", body, 2)).convert("fp16")
    (expected,) = run(conversion.original, **{name: AMOUNTS})
    np.testing.assert_allclose(rounded(conversion, **{name: AMOUNTS}), expected, atol=0.02)
    assert "narrow" in conversion.weights()


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize(
    ("columns", "unit", "activation", "is_spared"),
    [(16, 1, "Relu", True), (64, 500, "Relu", True), (64, 1, "Sin", True), (64, 1, "Relu", False)],
    ids=["amounts", "a folded scaler", "times", "plain features"],
)
def test_without_data_the_weights_of_a_layer_on_raw_values_are_not_quantised(
    conversion, precision, columns, unit, activation, is_spared
):
    first = normal(columns, 64) / f32([unit, *[1] * (columns - 1)])[:, None]
    text = f"""g (float[batch, {columns}] x) => (float[batch, 8] y) {{ h = MatMul(x, first)
        a = {activation}(h) k = MatMul(a, second) r = Relu(k) y = MatMul(r, last) }}"""
    model = text_model(text, first=first, second=normal(64, 64), last=normal(64, 8))
    conversion.put(model).convert(precision, weights_only=True)
    assert ("first" in conversion.weights(), "second" in conversion.weights()) == (is_spared, False)
