"""Repairs, through the real command."""

import contextlib
import sqlite3

import numpy as np
import onnx

from tests.harness.models import scale_model, split_weights
from tests.repair.graphs import assert_close, graph, i64, rand, run

# One tensor as the query, the key and the value crashes TensorRT-RTX.
CRASHING = graph(
    "(float[N,4,32] x) => (float[N,4,32] y) {"
    " y = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x) }"
)
FUSED = graph(
    """(float[2,64] x) => (int64[2,K] y) {
    a = MatMul(x, w)  g = com.microsoft.QuickGelu(a)
    h = MatMul(g, w)  r = Relu(h)  y = NonZero(r) }""",
    w=rand(64, 64),
)


def test_a_graph_that_crashes_the_builder_is_repaired_and_saved(site):
    source = site.drop("a.onnx", CRASHING.model)
    done = site.trtd("build", source, "--save-onnx", "saved/a.onnx")
    assert "repaired: replaced ONNX Runtime's fused operators" in done.stderr
    saved = site.root / "saved/a.onnx"
    assert {node.domain for node in onnx.load(saved).graph.node} == {""}
    assert_close(run(saved, CRASHING.feed), run(CRASHING.model, CRASHING.feed))


def test_an_unrepaired_graph_is_saved_with_its_weights_and_never_over_the_model(site):
    model, weights = split_weights(scale_model(2), "a.data")
    site.drop("a.data", weights)
    source, feed = site.drop("a.onnx", model), {"x": rand(2, 64)}
    site.trtd("build", source, "--save-onnx", "saved.onnx")
    assert np.array_equal(run(site.root / "saved.onnx", feed)["y"], run(source, feed)["y"])
    refusal = site.trtd("build", source, "--save-onnx", source, expect=1)
    assert "would overwrite the model" in refusal.stderr


def test_a_refusal_that_an_earlier_release_remembered_is_tried_again_once(site):
    site.drop("a.onnx", FUSED.model)
    assert site.once(expect=1) == 1
    assert "partition = true" in site.row("a")["error"]
    assert site.once(expect=1) == 0
    with contextlib.closing(sqlite3.connect(site.state / "history.sqlite")) as db, db:
        db.execute("DELETE FROM times")
        db.execute("UPDATE failures SET message = 'TensorRT does not support the operator'")
    assert site.once(expect=1) == 1


def test_a_partitioned_model_leaves_to_the_cpu_only_what_has_no_repair(site):
    site.drop("a.onnx", FUSED.model)
    site.drop("a.toml", "[build]\npartition = true")
    site.once()
    manifest = site.manifest("a")
    assert [piece["runs_on"] for piece in manifest["pieces"]] == ["engine", "onnxruntime"]
    assert [r["nodes"] for r in manifest["repairs"] if r["name"] == "fused"] == [["QuickGelu_1"]]
    explained = site.trtd("explain", "a").stdout
    assert "fused operators with standard ones: 1 node (QuickGelu)" in explained


def test_a_repair_that_the_builder_may_refuse_is_proved_only_if_it_builds(site):
    """In each, the data decides a size. The Squeeze's repair is wrong for a batch of 1."""
    text = """(float[N,5,1] x) => (float[A,B] y) {{
        g = com.microsoft.QuickGelu(x)  s = {}  p = Softmax<axis=0>(s)  {} }}"""
    sliced = """f = Reshape(p,row)  a = ArgMax<axis=1,keepdims=0>(f)  e = Add(a,one)
        y = Slice(f,a,e,one)"""
    cases = {
        "hopeless": graph(text.format("Flatten(g)", "z = NonZero(p)  y = Cast<to=1>(z)")),
        "right": graph(text.format("Flatten(g)", sliced), row=i64(1, -1), one=i64(1)),
        "wrong": graph(text.format("Squeeze(g)", sliced), row=i64(1, -1), one=i64(1)),
    }
    for name, case in cases.items():
        site.drop(f"{name}.onnx", case.model)
    site.once(expect=1)
    logs = {name: site.trtd("logs", name).stdout for name in cases}
    assert [name for name in cases if "prove the repair" in logs[name]] == ["right", "wrong"]
    assert "depends on the data" in site.row("hopeless")["error"]
    assert site.manifest("right")["repairs"][-1]["cosine"] > 0.99999
    assert "Its repair differs from the original" in site.row("wrong")["error"]
