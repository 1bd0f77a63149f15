"""What is not quantised is in fp16, where the gate allows."""

import numpy as np

from tests.precision.conversion import batches
from tests.precision.graphs import normal, text_model

WEIGHTS_ONLY = '[build]\nprecision = "int8"\nweights_only = true\n'


def layers(offset=0.0, first="h = MatMul(t, w)", shape="1, 4, 32", scale=0.01):
    """fp16 has no fractions left beside an offset of 2,000."""
    text = f"""g (float[batch, {shape}] x) => (float[batch, {shape}] y) {{
        t = Tanh(x) {first} up = Add(h, offset) down = Sub(up, offset) y = MatMul(down, v) }}"""
    stored = {"w": normal(32, 32) / 4, "steps": np.rint(normal(32, 32) * 30).astype(np.int8)}
    stored |= {"scale": np.float32(scale), "zero": np.int8(0)}
    used = {name: np.asarray(values) for name, values in stored.items() if name in first}
    return text_model(text, v=normal(32, 32, seed=1), offset=np.float32([offset]), **used)


STORED = "d = DequantizeLinear(steps, scale, zero) h = MatMul(t, d)"
STATIC = """q = QuantizeLinear(t, scale, zero) a = DequantizeLinear(q, scale, zero)
    d = DequantizeLinear(steps, scale, zero) h = MatMul(a, d)"""
DYNAMIC = """q, s, z = DynamicQuantizeLinear(t) p = MatMulInteger(q, steps, z, zero)
    f = Cast<to = 1>(p) both = Mul(s, scale) h = Mul(f, both)"""


def image_model(name, before="a = Identity(x)"):
    text = f"""g (float[1, 3, 8, 8] {name}) => (float[1, 4, 8, 8] y) {{
        x = Identity({name}) {before} w = DequantizeLinear(steps, scale, zero)
        h = Conv(a, w) r = Relu(h) y = Conv(r, v) }}"""
    steps = np.rint(normal(16, 3, 1, 1) * 30).astype(np.int8)
    stored = {"scale": np.float32(0.01), "zero": np.int8(0), "most": np.float32(255)}
    used = {key: np.asarray(value) for key, value in stored.items() if key in text}
    return text_model(text, steps=steps, v=normal(4, 16, 1, 1), **used)


def test_an_image_model_that_came_quantised_gets_fp16_only_if_its_pixels_are_bounded(site):
    steps = "q = QuantizeLinear(x, scale, zero) a = DequantizeLinear(q, scale, zero)"
    models = {
        "raw": image_model("image"),
        "processed": image_model("pixel_values"),
        "scaled": image_model("image", "a = Div(x, most)"),
        "calibrated": image_model("image", steps),
    }
    for name, model in models.items():
        site.drop(f"{name}.onnx", model)
    site.once()
    assert [name for name in models if site.manifest(name)["rest_in_fp32"]] == ["raw"]


def test_the_rest_is_in_fp16_unless_that_fails_the_gate(site):
    models = {
        "converted": (layers(), WEIGHTS_ONLY),
        "converted_harmed": (layers(2000), WEIGHTS_ONLY),
        "came": (layers(first=STORED), ""),
        "came_harmed": (layers(2000, STORED), ""),
        "came_with_rows": (layers(first=STORED, shape="32"), ""),
        "came_with_large_steps": (layers(first=STATIC, scale=30), ""),
        "came_dynamic": (layers(first=DYNAMIC, shape="32"), ""),
        "came_told": (layers(first=STORED), '[build]\nfallback_precision = "fp32"'),
        "repaired": (layers(first=DYNAMIC), '[build]\nprecision = "fp16"\nverify.min_cosine = 0.9'),
    }
    for name, (model, sidecar) in models.items():
        site.drop(f"{name}.onnx", model)
        site.drop(f"{name}.toml", sidecar)
    site.once()

    for name in ("converted", "came"):
        kept, dropped = site.manifest(name), site.manifest(f"{name}_harmed")
        assert kept["recipe"]["settings"]["fallback_precision"] == "fp16"
        assert (kept["rest_in_fp32"], dropped["rest_in_fp32"]) == (False, True)
        assert kept["memory"]["weights"] < dropped["memory"]["weights"]
        assert any("stays in fp32, since with fp16" in note for note in dropped["notes"])
    for name in ("came_with_rows", "came_with_large_steps"):  # No generated input shows it.
        assert site.manifest(name)["rest_in_fp32"]
        assert any("could overflow" in note for note in site.manifest(name)["notes"])
    assert site.manifest("came_dynamic")["rest_in_fp32"]
    assert site.row("came_dynamic")["precision"] == "fp32"
    assert not site.manifest("came_told")["recipe"]["converters"]  # As earlier releases keyed it.
    log = site.trtd("logs", "repaired").stdout
    assert log.index("repair the graph") < log.index("convert to fp16")

    site.drop("came_harmed.toml", "[build]\nverify.min_agreement = 0")
    site.drop("came.toml", "[build]\nverify.min_agreement = 1")
    assert site.once() == 1
    assert site.manifest("came")["rest_in_fp32"]


def test_a_graphs_own_steps_neither_fail_fp16_nor_hide_its_fault(conversion):
    step = """q{0} = QuantizeLinear(t{0}, s, z) a{0} = DequantizeLinear(q{0}, s, z)
        t{1} = MatMul(a{0}, w)"""
    chain = " ".join(step.format(n, n + 1) for n in range(12))
    text = (
        f"g (float[batch, 1, 4, 32] x) => (float[batch, 1, 4, 32] t12) {{ t0 = Tanh(x) {chain} }}"
    )
    stored = {"s": np.array(0.04, np.float32), "z": np.array(0, np.int8)}
    conversion.put(text_model(text, w=np.linalg.qr(normal(32, 32))[0], **stored)).convert("fp16")
    assert conversion.fp16_operators().count("DequantizeLinear") == 12
    found = conversion.check(x=batches(1, 4, 32))
    assert not found.error
    assert found.accuracy.agreement < 0.998
    # This loses more than fp16 may, and less than int8 may.
    conversion.put(layers(600, STATIC)).convert("fp16")
    found = conversion.check(x=batches(1, 4, 32))
    assert found.error
    assert 0.9 < found.accuracy.agreement < 0.998


def test_what_quantised_layers_make_of_unbounded_values_stays_out_of_fp16(conversion):
    def halves_relu(first, **options):
        model = layers(first=f"{first.replace('h = MatMul', 'm = MatMul')} h = Relu(m)", **options)
        conversion.put(model).convert("fp16")
        return "Relu" in conversion.fp16_operators()

    assert halves_relu(STATIC)
    assert not halves_relu(STATIC, scale=30)
    assert not halves_relu(STORED, shape="32")
