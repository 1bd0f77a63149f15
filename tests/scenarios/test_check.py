"""Drift from the serving version, and `trtd check`, which says what the daemon would do."""

import json

import numpy as np
import pytest
from onnx import helper

from tests.harness.models import model_of, scale_model, split_weights, tensor
from tests.operating.steps import publish, serves
from tests.scenarios.test_interface_changes import RENAMED, renamed

SAMPLES = '[build]\nverify.data = "samples.npz"\n'


def write(path, model):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def checked(site, *arguments, expect):
    printed = json.loads(site.trtd("check", *arguments, "--json", expect=expect).stdout)
    assert printed["ok"] == (expect == 0)
    return printed["engines"][0]


@pytest.fixture
def samples(site):
    rows = np.random.default_rng(0).normal(size=(16, 64)).astype(np.float32)
    np.savez(site.models / "samples.npz", x=rows)


def test_drift_is_recorded_and_holds_only_over_the_operators_limit(site, samples):
    def deliver(factor):  # Only the weights change, and the graph does not.
        graph, data = split_weights(scale_model(factor), "a.data")
        site.drop("a.data", data)
        site.drop("a.onnx", graph)

    site.configure(graph_wait="0s", weights_wait="0s")
    site.drop("a.toml", SAMPLES)
    deliver(1)
    assert "drift" not in site.start().until("a", state="ready")
    deliver(-1)
    assert site.until("a", state="ready", drift=1)["serving"] == "current"

    site.configure("[build]\nverify.max_drift = 0.2", graph_wait="0s", weights_wait="0s")
    site.drop("a.toml", SAMPLES + "verify.max_drift = 1")
    site.trtd("reload")
    deliver(-1.01)
    site.wait()
    assert 0 <= site.row("a")["drift"] < 0.05
    served = site.entry("a")
    deliver(2)
    assert (site.until("a", held_for=["drift"])["drift"], site.entry("a")) == (1, served)
    site.drop("a.toml", "")  # That must not get it past the operator's limit.
    site.until("a", held_for=["drift"], reason=lambda text: "needs verify.data" in (text or ""))
    site.drop("a.toml", SAMPLES)
    site.until("a", held_for=["drift"], drift=1)
    site.trtd("accept", "a")
    assert (site.row("a")["drift"], site.entry("a") == served) == (1, False)


def test_check_judges_a_file_as_the_daemon_would_and_publishes_nothing(site, samples):
    hook = 'before_publish = ["sh", "-c", "test ! -e veto || { echo vetoed; exit 1; }"]'
    site.configure(
        f'[hooks]\n{hook}\n[[overrides]]\nmatch = "text/a"\nbuild.verify.max_drift = 0.2'
    )
    site.drop("text/a.toml", SAMPLES.replace("samples", "../samples"))
    publish(site.start(), 1, name="text/a")
    file = write(site.root / "new/a.onnx", scale_model(1.01))

    passed = checked(site, file, expect=0)
    assert (passed["model"], passed["drift"] < 0.05, passed["held_for"]) == ("text/a", True, [])
    assert passed["before"]["key"] == site.manifest("text/a")["key"] != passed["after"]["key"]
    (site.root / "veto").touch()
    other = write(site.root / "v3.onnx", scale_model(-1))
    held = checked(site, other, "--against", "text/a", expect=1)
    assert (held["held_for"], "vetoed" in held["reason"]) == (["drift", "hook"], True)
    assert serves(site, "text/a", scale_model(1))

    site.drop("text/a.onnx", file)  # The daemon takes the engine, but not the check's word for it.
    site.until("text/a", held_for=["hook"])
    assert site.builds_started == 1


def test_check_needs_no_configuration_and_names_what_is_wrong(site):
    site.config.unlink()
    old, new = write(site.root / "v1.onnx", scale_model()), write(site.root / "v2.onnx", renamed())
    printed = site.trtd("check", new, "--against", old, expect=1).stdout
    assert f"It would be held, since its interface changes: {RENAMED}." in printed
    assert "nothing to compare it with" in site.trtd("check", old).stdout
    assert (
        "neither a file nor a model" in site.trtd("check", old, "--against", "b", expect=2).stderr
    )
    old.with_suffix(".toml").write_text("[build]\non_demand = true\n[profiles.default]")
    assert RENAMED in site.trtd("check", new, "--against", old, expect=1).stdout  # With no engine.
    old.with_suffix(".toml").unlink()
    write(new, scale_model(np.nan))
    refused = json.loads(site.trtd("check", new, "--json", expect=1).stdout)
    assert ("NaN" in refused["error"], refused["ok"], refused["engines"]) == (True, False, [])

    site.configure()
    assert "trtd.toml is ignored" in site.trtd("build", old).stderr
    assert "is ignored" not in site.trtd("build", old, "--config", site.config).stderr


def test_the_operators_limit_applies_to_a_sidecars_samples(site, samples):
    site.configure("[build]\nverify.min_cosine = 0.99999999\nprecision_search = false")
    site.drop("a.toml", f'{SAMPLES}precision = "bf16"')
    weights = {"w": np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)}
    nodes = [helper.make_node("MatMul", [a, "w"], [b]) for a, b in ("xa", "ab", "by")]
    shape = ["batch", 64]
    site.drop("a.onnx", model_of(nodes, [tensor("x", shape)], [tensor("y", shape)], weights))
    assert "0.99999999" in site.trtd("run", "--once", expect=1).stderr


def test_a_limit_of_drift_with_no_samples_holds_new_weights_but_not_the_first(site):
    site.configure("[build]\nverify.max_drift = 0.2")
    site.drop("a.onnx", scale_model(1))
    site.once()
    site.drop("a.onnx", scale_model(2))
    assert "needs verify.data" in " ".join(site.trtd("run", "--once", expect=1).stderr.split())
    assert serves(site, "a", scale_model(1))
    site.configure("[build]\nverify.max_drift = 1")
    site.once()
