"""For the owner of a GPU: `pytest -m gpu`. It needs TensorRT or TensorRT-RTX.

Set GPU_TEST_PYTHON if that is in another interpreter than the tests.
"""

import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from tests.gpu.conftest import PYTHON
from tests.harness.models import INT64, model_of, shape_tensor_model, tensor
from trtd.client import Client

pytestmark = pytest.mark.gpu

# fp32 allows for TF32.
LARGEST_ERROR = {"fp32": 0.005, "fp16": 0.02, "int8": 0.15}


def classifier():
    random = np.random.default_rng(0)
    shapes = {"first": (16, 3, 3, 3), "second": (32, 16, 3, 3), "dense": (32, 10)}
    weights = {
        name: random.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()
    }
    nodes = [
        helper.make_node("Conv", ["pixels", "first"], ["a"]),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("Conv", ["b", "second"], ["c"]),
        helper.make_node("GlobalAveragePool", ["c"], ["d"]),
        helper.make_node("Flatten", ["d"], ["e"]),
        helper.make_node("MatMul", ["e", "dense"], ["scores"]),
    ]
    inputs, outputs = [tensor("pixels", ["batch", 3, 32, 32])], [tensor("scores", ["batch", 10])]
    return model_of(nodes, inputs, outputs, weights)


def images(count):
    return np.random.default_rng(count).normal(size=(count, 3, 32, 32)).astype(np.float32)


def assert_was_run(site, slot):
    manifest = site.manifest(slot)
    assert manifest["verified"] == "outputs", manifest["notes"]


@pytest.mark.parametrize("precision", LARGEST_ERROR)
def test_an_engine_agrees_with_onnx_runtime(site, infer, precision):
    model = classifier()
    np.savez(site.models / "samples.npz", pixels=images(32))
    calibration = 'calibration = { data = "samples.npz" }' if precision == "int8" else ""
    site.drop("net.toml", f'[build]\nprecision = "{precision}"\n{calibration}')
    site.drop("net.onnx", model)
    site.once()
    assert_was_run(site, "net")

    reference = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    for batch in (1, 8):
        [expected] = reference.run(None, {"pixels": images(batch)})
        actual = infer("net", pixels=images(batch))["scores"]
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        assert error < LARGEST_ERROR[precision]


def test_an_engine_with_a_shape_tensor_runs(site, backend):
    values = "{ min = [1, 1], opt = [2, 3], max = [4, 5] }"
    site.drop("expand.toml", f"[profiles.default]\ninputs.size.values = {values}")
    site.drop("expand.onnx", shape_tensor_model())
    site.once()
    assert_was_run(site, "expand")


@pytest.mark.parametrize("backend", ["tensorrt"], indirect=True)
def test_an_engine_with_a_data_dependent_output_runs(site, backend):
    node = helper.make_node("NonZero", ["x"], ["y"])
    model = model_of([node], [tensor("x", ["batch", 4])], [tensor("y", [2, "found"], INT64)])
    site.drop("found.onnx", model)
    site.once()
    assert_was_run(site, "found")


def test_a_deep_audit_loads_a_good_engine_and_leaves_it(site, backend):
    site.drop("net.onnx", classifier())
    site.start().wait()
    site.trtd("audit", "--deep")
    assert "load test" in site.trtd("logs", "net").stdout
    assert (site.row("net")["loadable"], site.builds_started) == (True, 1)


@pytest.mark.parametrize("backend", ["tensorrt-rtx"], indirect=True)
def test_the_library_takes_the_runtime_cache_that_was_kept(site, backend):
    site.drop("net.onnx", classifier())
    site.start().wait()
    cache = Client(engines_dir=site.engines).engine("net").runtime_cache
    kept = cache.stat()
    site.trtd("audit", "--deep")  # It would replace one that the library refused.
    assert "load test" in site.trtd("logs", "net").stdout
    assert cache.stat().st_ino == kept.st_ino


def test_the_example_runs_an_engine_with_pycuda(site, backend, pycuda):
    site.drop("net.onnx", classifier())
    site.once()
    command = [PYTHON, Path(__file__).parents[2] / "examples/consumer.py", site.link("net")]
    said = site.root / "said"
    with said.open("w") as output:
        consumer = subprocess.Popen(command, env=site.env, stdout=output, stderr=output)
    try:
        site.eventually(lambda: "ran it" in said.read_text() or "cannot" in said.read_text())
    finally:
        consumer.kill()
        consumer.wait()
    assert "ran it: scores has the shape (1, 10)" in said.read_text()


@pytest.mark.parametrize("backend", ["tensorrt"], indirect=True)
def test_timings_survive_an_export_and_an_import(site, backend, tmp_path):
    site.drop("net.onnx", classifier())
    site.start().wait()
    if doubts := site.manifest("net")["notes"]:
        pytest.skip(f"needs an idle GPU: {doubts}")
    site.trtd("tuning", "export", tmp_path / "timings")
    site.trtd("tuning", "import", tmp_path / "timings")
    site.trtd("rebuild", "net", "--wait")
    assert [path.suffix for path in sorted(site.state.glob("tuning/*"))] == [".cache", ".lock"]
