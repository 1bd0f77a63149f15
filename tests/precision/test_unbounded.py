"""With no samples, what nothing bounds stays out of fp16, whatever the precision."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.precision.conversion import batches, run
from tests.precision.graphs import normal, text_model
from trtd.compiler.graph.session import Session
from trtd.compiler.graph.storage import read_model
from trtd.compiler.verify.emulation import round_every_node

f32 = np.float32
PRICES = 1e5 * np.exp(normal(32, 64) / 2)
TIMES = f32([1.7e9, *[0] * 63]) + f32([3e7, *[1] * 63]) * normal(32, 64)
SETTINGS = {
    "fp16": (),
    "int8": ("--set", "weights_only=true"),
    "fp8": ("--set", "weights_only=true"),
    "int4": (),
}


def network(
    shape="64", first="x0 = Identity({})", name="x", depth=3, width=64, gain=0.4, **weights
):
    """Relu lies between its layers, each of which multiplies the size of its values by `gain`."""
    lines = [first.format(name)]
    for n in range(depth):
        reads = width if n else int(shape.split(",")[-1])
        weights.setdefault(f"w{n}", normal(reads, width, seed=n) * f32(gain * (2 / reads) ** 0.5))
        lines.append(f"h{n} = MatMul(x{n}, w{n}) x{n + 1} = Relu(h{n})")
    lines.append(f"y = MatMul(x{depth}, last)")
    weights.setdefault("last", normal(width, 8, seed=99) / 8)
    result = ", ".join(["batch", *shape.split(",")[:-1], "8"])
    text = f"g (float[batch, {shape}] {name}) => (float[{result}] y) {{ {' '.join(lines)} }}"
    return text_model(text, **weights)


def answers_of(original, converted, x):
    """The second with each 16-bit result rounded."""
    (expected,), model = run(original, x=x), read_model(converted)
    round_every_node(model.graph)
    return expected, Session(model).run({"x": x})["y"]


def error_of(original, converted, x):
    """As a share of the variation of the answers."""
    expected, actual = answers_of(original, converted, x)
    return np.sqrt(np.mean((actual - expected) ** 2 / expected.var(0)))


@pytest.mark.parametrize("precision", SETTINGS)
def test_a_table_of_prices_is_answered_rightly(site, precision):
    site.drop("a.onnx", network())
    model, saved = site.models / "a.onnx", site.root / "saved.onnx"
    options = ("--precision", precision, *SETTINGS[precision], "--save-onnx", saved)
    site.trtd("build", model, "-o", site.root / "a.engine", *options)
    assert error_of(model, saved, PRICES) < 0.05


@pytest.mark.parametrize(
    ("shape", "options", "x"),
    [
        ("64", {}, PRICES),
        ("64", {"gain": 0.1}, TIMES * 1000),
        ("64", {"first": "x0 = Div({}, s)", "s": np.array(10, f32)}, PRICES * 100),
        ("8", {"gain": 0.1}, TIMES[:, :8] * 1000),
        ("300", {"width": 256}, np.tile(PRICES, 5)[:, :300]),
        ("4, 64", {}, PRICES.reshape(8, 4, 64)),
        ("8, 8, 64", {}, 1e5 * np.exp(normal(8, 8, 8, 64) / 2)),
    ],
    ids=[
        "prices",
        "milliseconds",
        "another unit",
        "few columns",
        "many columns",
        "a series",
        "fields",
    ],
)
def test_the_cure_holds_for_amounts_of_any_size(conversion, shape, options, x):
    conversion.put(network(shape, **options)).convert("fp16")
    conversion.convert("fp16", conversion.check(x=batches(*x.shape[1:]), headroom=True).cure)
    assert conversion.check(x=batches(*x.shape[1:]), headroom=True).error is None
    assert error_of(conversion.original, conversion.converted, x) < 0.01


@pytest.mark.parametrize("name", ["positions", "mask_sales", "lengths", "counts"])
@pytest.mark.parametrize("kind", ["float", "int64"])
def test_amounts_are_unbounded_whatever_their_name_and_type(conversion, name, kind):
    model = network(first="x0 = Cast<to = 1>({})", name=name)
    model.graph.input[0].type.tensor_type.elem_type = getattr(TensorProto, kind.upper())
    conversion.put(model).convert("fp16")
    found = conversion.check(headroom=True, **{name: batches(64)})
    assert ("y" in found.cure) == ((name, kind) != ("mask_sales", "int64"))


ONES, ZEROS = np.ones(64, f32), np.zeros(64, f32)


@pytest.mark.parametrize(
    "options",
    [
        {"first": "c = Sub({}, m) x0 = Div(c, s)", "m": ONES * 1e5, "s": ONES * 5e4},
        {"first": "x0 = Div({}, s)", "s": ONES * 255},
        {"first": "x0 = LayerNormalization({}, s)", "s": ONES},
        {"first": "a = Abs({}) b = Add(a, s) x0 = Log(b)", "s": ONES},
        {"first": "x0 = BatchNormalization({}, s, m, m, s)", "s": ONES, "m": ZEROS},
        {"name": "embedding"},
        {"name": "encoder_hidden_states"},
    ],
    ids=["a scaler", "pixels", "a norm", "a log", "a batch norm", "embeddings", "states"],
)
def test_what_is_bounded_keeps_its_fp16(conversion, options):
    conversion.put(network(**options)).convert("fp16")
    found = conversion.check(headroom=True, **{options.get("name", "x"): batches(64)})
    assert found.error is None
    assert conversion.fp16_operators().count("MatMul") >= 3


def test_a_large_plain_network_needs_samples_for_its_fp16(conversion):
    conversion.put(network(depth=9, width=288, gain=0.7)).convert("fp16")
    found = conversion.check(x=batches(64), headroom=True)
    assert "and there are no samples" in found.error
    assert {"h8", "y"} <= set(found.cure)
    samples = conversion.data(x=normal(8, 64))
    assert conversion.check(samples, x=batches(64), headroom=True).error is None


def test_a_deep_network_of_convolutions_stays_in_fp32_too(conversion):
    lines = (f"h{n} = Conv(x{n}, w{n}) x{n + 1} = Relu(h{n})" for n in range(8))
    text = f"g (float[1, 280, 8] x0) => (float[1, 280, 8] x8) {{ {' '.join(lines)} }}"
    weights = {f"w{n}": normal(280, 280, 1, seed=n) / 12 for n in range(8)}
    conversion.put(text_model(text, **weights)).convert("fp16")
    assert {"h0", "h7"} <= set(conversion.check(headroom=True).cure)


@pytest.mark.parametrize(("name", "cure"), [("x", ["h", "r", "y"]), ("image", [])])
def test_one_channel_may_hold_pressures(conversion, name, cure):
    text = f"""g (float[1, 1, 8, 8] {name}) => (float[1, 8, 4, 4] y) {{
        h = Conv({name}, w) r = Relu(h) y = Conv(r, v) }}"""
    conversion.put(text_model(text, w=normal(8, 1, 3, 3) / 3, v=normal(8, 8, 3, 3) / 8))
    conversion.convert("fp16")
    assert conversion.check(headroom=True).cure == cure


NORMS = {
    "whole": "n = InstanceNormalization(r, s, b)",
    "spelled out": """q = Mul(r, r) m = ReduceMean<axes = [1, 2, 3]>(q) e = Add(m, tiny)
        d = Sqrt(e) n = Div(r, d)""",
}


def normalising(norm="whole", name="x", last="y = Conv(n, v)", **more):
    text = f"""g (float[1, 3, 8, 8] {name}) => (float[1, 8, 4, 4] y) {{
        h = Conv({name}, w) r = Relu(h) {NORMS[norm]} {last} }}"""
    own = {"s": ONES[:8], "b": ZEROS[:8]} if norm == "whole" else {"tiny": np.array(1e-5, f32)}
    return text_model(text, w=normal(8, 3, 3, 3) / 5, v=normal(8, 8, 3, 3) / 8, **own, **more)


def deep_pixels(peak):
    return f32(np.random.default_rng(0).uniform(0, peak, (1, 3, 8, 8)))


def change_of(original, converted, x):
    expected, actual = answers_of(original, converted, x)
    return np.abs(actual - expected).max() / expected.std()


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("peak", [65_535, 1e7])
def test_images_before_a_norm_may_hold_any_values(conversion, norm, peak):
    conversion.put(normalising(norm)).convert("fp16")
    conversion.convert("fp16", conversion.check(headroom=True).cure)
    assert change_of(conversion.original, conversion.converted, deep_pixels(peak)) < 0.01
    assert conversion.fp16_operators().count("Conv") == 1


@pytest.mark.parametrize(("name", "is_kept"), [("image", True), ("pixel_values", False)])
def test_only_a_processors_pixels_are_bounded_before_a_norm(conversion, name, is_kept):
    conversion.put(normalising(name=name)).convert("fp16")
    assert ("h" in conversion.check(headroom=True).cure) == is_kept


def test_an_image_model_that_came_quantised_takes_16_bit_pixels_with_no_settings(site):
    last = "k = QuantizeLinear(n, step, z) a = DequantizeLinear(k, step, z) y = Conv(a, v)"
    site.drop("a.onnx", normalising(last=last, step=np.array(0.04, f32), z=np.array(0, np.int8)))
    model, saved = site.models / "a.onnx", site.root / "saved.onnx"
    site.trtd("build", model, "-o", site.root / "a.engine", "--save-onnx", saved)
    assert change_of(model, saved, deep_pixels(65_535)) < 0.05


@pytest.mark.parametrize(("precision", "cure"), [("int4", ["h"]), ("fp8", ["h"]), ("int8", [])])
def test_a_first_layer_before_a_norm_gets_no_coarse_weights(conversion, precision, cure):
    first = "h = MatMul({}, v) x0 = LayerNormalization(h, s)"
    model = network("4, 64", first, v=normal(64, 64) / 8, s=ONES)
    conversion.put(model).convert(precision, weights_only=True, fallback_precision="fp16")
    assert conversion.check(x=batches(4, 64), headroom=True).cure == cure


@pytest.mark.parametrize("precision", ["bf16", "int8", "fp8", "int4"])
def test_layers_that_cancel_a_time_keep_their_weights(conversion, precision):
    first, second, last = (normal(64, size, seed=n) / 8 for n, size in enumerate((64, 64, 8)))
    time = np.maximum(np.maximum(first[0], 0) @ second, 0)
    last -= np.outer(time, time @ last) / (time @ time)
    model = network(depth=2, w0=first, w1=second, last=last)
    conversion.put(model).convert(precision, weights_only=True)
    x = TIMES * f32([1, *[1e5] * 63])
    assert error_of(conversion.original, conversion.converted, x) < 0.01
