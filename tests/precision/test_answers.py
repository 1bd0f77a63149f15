"""The gate reads every sample, passes nothing that it did not compare, and says what it found."""

import json

import numpy as np
import pytest

from tests.precision.conversion import batches
from tests.precision.graphs import dense_model, normal, normalised_rows, outlier_model, text_model

X = {"x": batches(32)}
SIGNATURE = "g (float[batch, 32] x) => (float[batch, 16] y)"
WEIGHTS = {"w1": normal(32, 64), "w2": normal(64, 16, seed=1) / 8}
HIDDEN = f"{normalised_rows()} h = MatMul(rows, w1) r = Relu(h)"


def classifier(gain=1):
    body = f"{HIDDEN} z = MatMul(r, w2) y = Softmax(z)"
    return text_model(f"{SIGNATURE} {{ {body} }}", w1=WEIGHTS["w1"], w2=gain * WEIGHTS["w2"])


def test_overflow_is_found_in_any_sample_up_to_the_limit(conversion):
    samples = normal(200, 32)
    samples[101] *= 2e4
    data = conversion.put(dense_model()).data(x=samples)
    conversion.convert("fp16")
    found = conversion.check(data, headroom=True, **X)
    assert found.error.startswith("fp16 overflows at node")

    limited = conversion.check(data, criteria={"max_samples": 100}, **X)
    assert (limited.error, limited.accuracy.count) == (None, 100)
    assert "first 100 of 200 samples; raise verify.max_samples" in limited.notes[0]
    conversion.convert("fp16", found.cure)
    cured = conversion.check(data, **X)
    assert (cured.error, cured.accuracy.count, cured.notes) == (None, 200, [])


def test_the_search_meets_min_agreement_where_a_late_sample_decides(conversion):
    samples = normal(40, 32)
    conversion.put(outlier_model()).convert(
        "int8", calibration=(data := conversion.data(x=samples))
    )
    strict = {"min_agreement": 0.99}
    assert "has agreement" in conversion.check(data, 0, criteria=strict, **X).error
    assert conversion.search(data, 0, criteria=strict, **X).cure == ["layer1"]


def test_other_inputs_are_tried_where_the_first_stop_the_original(conversion):
    text = """g (float[batch, 32] x, int64[batch, 1] total, int64[batch, 1] count)
        => (float[batch, 64] y) {
        each = Div(total, count) f = Cast<to = 1>(each) h = MatMul(x, w1) y = Add(h, f) }"""
    conversion.put(text_model(text, w1=WEIGHTS["w1"])).convert("fp16")
    found = conversion.check(total=batches(1), count=batches(1), **X)
    assert (found.error, found.accuracy.inputs, found.accuracy.count) == (None, "generated", 64)


@pytest.mark.parametrize(
    "body",
    ["s = Constant<value_ints = [7, 16]>() y = Reshape(z, s)", "a = Abs(z) n = Neg(a) y = Log(n)"],
    ids=["it never runs", "it is always NaN"],
)
def test_with_nothing_to_compare_it_asks_for_samples(conversion, body):
    text = f"{SIGNATURE} {{ {HIDDEN} z = MatMul(r, w2) {body} }}"
    conversion.put(text_model(text, **WEIGHTS)).convert("fp16")
    found = conversion.check(**X)
    assert "cannot be checked" in found.error
    assert ("Give it real inputs" in found.error, found.accuracy) == (True, None)


def test_an_output_after_a_random_operator_is_compared(conversion):
    text = f"""{SIGNATURE} {{ {HIDDEN} z = MatMul(r, w2)
        noise = RandomNormalLike(z) y = Add(z, noise) }}"""
    conversion.put(text_model(text, **WEIGHTS)).convert("fp16")
    assert 0.9999 < conversion.check(**X).accuracy.agreement < 1
    conversion.convert("int4")
    assert "has agreement" in conversion.check(criteria={"min_agreement": 0.9999}, **X).error


def test_one_certain_answer_does_not_vouch_for_a_quantised_graph(conversion):
    body = f"{HIDDEN} z = MatMul(r, w2) logits = Add(z, bias)"
    text = f"{SIGNATURE.replace(' y)', ' logits)')} {{ {body} }}"
    conversion.put(
        text_model(text, bias=np.float32([8, *[0] * 15]), w1=WEIGHTS["w1"], w2=WEIGHTS["w2"] / 2)
    )
    conversion.convert("int4")
    assert "too few different answers" in conversion.check(**X).error
    assert conversion.check(conversion.data(x=normal(16, 32) / 2), **X).error is None


def test_status_explain_and_compare_say_what_was_found(site):
    np.savez(site.models / "samples.npz", x=normal(200, 32))
    samples = '[build]\nverify.data = "samples.npz"\n'
    sidecars = {"half": f'{samples}precision = "fp16"', "whole": samples, "broken": samples}
    sidecars["unseen"] = '[build]\nprecision = "bf16"'
    broken = text_model(
        f"{SIGNATURE} {{ h = MatMul(x, w1) z = MatMul(h, w2) y = Sqrt(z) }}", **WEIGHTS
    )
    for name, sidecar in sidecars.items():
        site.drop(f"{name}.onnx", broken if name == "broken" else classifier(0.2))
        site.drop(f"{name}.toml", sidecar)
    site.once(expect=1)

    half, whole, unseen = map(site.row, ("half", "whole", "unseen"))
    assert [row["precision"] for row in (half, whole, unseen)] == ["fp16", "fp32", "bf16"]
    assert (half["accuracy"]["inputs"], half["accuracy"]["count"]) == ("samples", 200)
    assert 0.9999 < half["accuracy"]["agreement"] < 1
    assert 0.9999 < half["accuracy"]["cosine"] < 1
    assert (whole["accuracy"], unseen["accuracy"]["inputs"]) == (None, "generated")
    assert 'gives NaN or infinity in output "y", on case 1' in site.row("broken")["error"]
    assert "the same class for 200 of 200 samples" in site.trtd("explain", "half").stdout
    (explained,) = json.loads(site.trtd("explain", "half", "--json").stdout)["engines"]
    assert (explained["precision"], explained["accuracy"]) == ("fp16", half["accuracy"])
    compared = site.trtd("compare", "half", "--precision", "fp16")
    assert "the same class for 200 of 200 samples" in compared.stdout + compared.stderr

    site.drop("half.onnx", broken)
    site.once("half", expect=1)
    assert site.row("half")["accuracy"] == half["accuracy"]  # Of the engine that still serves.
