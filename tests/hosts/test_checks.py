"""What is done with a fresh engine before it is published."""

import json
import subprocess
from pathlib import Path

from onnx import helper

import trtd
from tests.harness.models import INT64, model_of, scale_model, shape_tensor_model, tensor
from tests.harness.site import sha256
from tests.standins.interpreter import Interpreter

SIZES = "[profiles.default]\ninputs.size.values = { min = [1, 1], opt = [2, 3], max = [4, 5] }"


def non_zero_model():
    node = helper.make_node("NonZero", ["x"], ["y"])
    return model_of([node], [tensor("x", ["batch", 4])], [tensor("y", [2, "found"], INT64)])


def test_an_engine_is_run_at_its_bounds_and_kept_back_if_it_goes_wrong(site, classic):
    site.drop("a.toml", "[profiles.default]\nbatch = [1, 4, 16]")
    site.drop("a.onnx", scale_model(2))
    site.start().until("a", state="ready")
    good, runs = site.entry("a"), classic.calls("execute")
    assert [run.shapes["x"] for run in runs[:3]] == [[1, 64], [4, 64], [16, 64]]
    assert "verified  outputs; cosine 1.000000" in site.trtd("explain", "a").stdout

    classic.misbehave(wrong_outputs=True)
    site.drop("a.onnx", scale_model(3))
    assert "engine differs from the original" in site.until("a", state="failed")["error"]

    classic.misbehave(illegal_access=True)
    site.drop("a.onnx", scale_model(4))
    site.until("a", state="failed", error=lambda error: "illegal memory access" in (error or ""))
    assert (site.entry("a"), site.row("a")["serving"]) == (good, "stale")


def test_shape_tensors_and_data_dependent_outputs_are_run_too(site, classic, tmp_path):
    site.drop("expand.toml", SIZES)
    site.drop("expand.onnx", shape_tensor_model())
    site.drop("found.onnx", non_zero_model())
    site.once()
    assert [site.manifest(name)["verified"] for name in ("expand", "found")] == ["outputs"] * 2
    for model in (shape_tensor_model(), non_zero_model()):
        runs = [run.ok for run in classic.calls("execute") if run.model == sha256(model)]
        assert len(runs) > 3  # The bounds, and then the samples that the gate compared.
        assert all(runs)

    script, source = Path(__file__).with_name("rerun_plan.py"), Path(trtd.__file__).parents[1]
    measuring = Interpreter(tmp_path / "with-pycuda", pycuda=True)
    command = [measuring.python, script, source, "found"]
    done = subprocess.run(command, cwd=site.root, env=site.env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    small, large, *again, dropped = json.loads(done.stdout)
    assert 0 < small < large
    assert (again, dropped) == ([large] * 2, 0), "GPU buffers are reused, and go with the session"


def test_without_numpy_nothing_is_published_and_the_cure_is_named(site, classic):
    site.drop("a.onnx", scale_model())
    classic.hide("numpy")
    assert site.once(expect=1) == 0
    assert f"{classic.python} -m pip install numpy" in site.row("a")["reason"]
