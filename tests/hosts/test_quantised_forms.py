"""Quantised engines on classic TensorRT."""

import numpy as np

from tests.precision.graphs import normal, text_model

LAYERS = """g (float[2, 1, 64] x) => (float[2, 1, 16] y) {
    t = Tanh(x) [even] h = MatMul(t, w) [odd] r = MatMul(h, v) y = MatMul(r, u) }"""


def drop(site, name, settings):
    weights = {"w": normal(64, 96), "v": normal(96, 32, seed=1), "u": normal(32, 16, seed=2)}
    site.drop(f"{name}.onnx", text_model(LAYERS, **weights))
    site.drop(f"{name}.toml", f"[build]\n{settings}")


def test_forms_that_it_does_not_document_are_replaced_by_name(site, classic):
    drop(site, "int4", 'precision = "int4"')
    drop(site, "weights", 'precision = "int8"\nweights_only = true')
    site.once()
    blocks, weights = (" ".join(site.row(name)["notes"]) for name in ("int4", "weights"))
    assert "quantised the weights of 1 of" in blocks
    assert 'no multiple of that stay in fp16: "odd"' in blocks
    assert "has no int8 with weights_only" in weights
    assert site.row("weights")["precision"] == "fp16"


def test_an_engine_that_fails_with_the_rest_in_fp16_is_tried_in_fp32(site, classic):
    np.savez(site.models / "s.npz", x=normal(8, 1, 64))
    drop(site, "a", 'precision = "int8"\ncalibration.data = "s.npz"')
    classic.misbehave(wrong_outputs=True)
    site.once(expect=1)
    assert len({call.model for call in classic.calls("build")}) == 2
    assert site.row("a")["state"] == "failed"
