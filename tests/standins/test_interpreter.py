"""The TensorRT stand-in builds, refuses and computes as the product's tests expect it to."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy
import onnx
import onnx.parser
import pytest

from .host import A100, L4, T4
from .interpreter import Interpreter

DOUBLE = "(float[n] x) => (float[n] y) { y = Add(x, x) }"
SQUARE = "(float[n] x) => (float[n] y) { y = Mul(x, x) }"
SHAPES = {"x": [[1], [2], [4]]}


@pytest.fixture
def target(tmp_path):
    return Interpreter(tmp_path / "env")


@pytest.fixture
def plan(tmp_path):
    return tmp_path / "model.engine"


@pytest.fixture
def build(ask, target, plan, tmp_path):
    def build(graph=DOUBLE, shapes=SHAPES, **request):
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {graph}')
        for weights in model.graph.initializer:
            array = onnx.numpy_helper.to_array(weights)
            weights.CopyFrom(onnx.numpy_helper.from_array(numpy.array(array), weights.name))
        path = tmp_path / "model.onnx"
        onnx.save(model, path, save_as_external_data=True, size_threshold=0)
        request |= {"model": path, "plan": plan, "shapes": shapes}
        return ask("build_plan", python=target.python, **request)

    return build


@pytest.fixture
def load(ask, target, plan):
    return lambda **request: ask("run_plan", python=target.python, plan=plan, **request)


@pytest.fixture
def runner(tmp_path):
    return Interpreter(tmp_path / "runner", pycuda=True)


@pytest.fixture
def infer(ask, runner, plan):
    return lambda **inputs: ask("run_plan", python=runner.python, plan=plan, inputs=inputs)


@pytest.mark.parametrize(
    ("version", "numbers", "streams"),
    [
        ("8.6.1.6", [], False),
        ("10.3.0.26", [10, 3, 0, 26], False),
        ("11.0.0.114", [11, 0, 0, 114], True),
    ],
)
def test_the_loaded_library_tells_its_version(target, ask, version, numbers, streams):
    target.set_version(version, cuda=13)
    assert ask("read_version", python=target.python) == {
        "path": str(target.library),
        "numbers": numbers,
        "wheels": ["tensorrt_cu13_libs"],
        "streams": streams,
        "pycuda": False,
    }


def test_tensorrt_can_go_and_come_back(target):
    probe = [target.python, "-I", "-c", "import tensorrt"]
    target.uninstall()
    assert b"ModuleNotFoundError" in subprocess.run(probe, capture_output=True).stderr
    target.set_version("10.16.1.11")
    assert subprocess.run(probe).returncode == 0


def test_a_misspelt_setting_raises(target, host):
    code = "import tensorrt as t; t.Builder(t.Logger()).create_builder_config().level = 5"
    child = subprocess.run([target.python, "-c", code], env=host.env, capture_output=True)
    assert b"AttributeError" in child.stderr


@pytest.mark.parametrize("version", ["10.13.3.9", "11.0.0.114"])
def test_a_build_is_recorded_by_name(target, host, build, plan, version):
    target.set_version(version)
    host.set(gpus=[A100, L4])
    assert build(flags=["VERSION_COMPATIBLE"], env={"CUDA_VISIBLE_DEVICES": L4.uuid})["ok"]
    [call] = target.calls()
    header = plan.read_bytes()
    assert (header[:4], ".".join(map(str, header[24:28]))) == (b"ftrt", version)
    assert (call.visible_devices, call.gpu, call.shapes) == (L4.uuid, L4.name, SHAPES)
    assert (call.network_flags, call.flags) == (["STRONGLY_TYPED"], ["TF32", "VERSION_COMPATIBLE"])
    assert call.tactic_sources == ["EDGE_MASK_CONVOLUTIONS", "JIT_CONVOLUTIONS"]


@pytest.mark.parametrize(
    ("request_", "reason"),
    [
        ({"env": {"CUDA_VISIBLE_DEVICES": ""}}, "CUDA initialization failure"),
        ({"graph": "(float[n] x) => (float[n] y) { y = Unheard(x) }"}, "Plugin not found"),
        ({"graph": "(float[3] x) => (float[3] y) { y = Neg(x) }"}, "Dimension mismatch"),
        ({"shapes": {}}, "missing dimensions"),
        ({"cancel": True}, "cancelled"),
    ],
)
def test_a_failed_build_logs_why(build, request_, reason):
    outcome = build(**request_)
    assert not outcome["ok"]
    assert reason in outcome["log"]


def test_a_streamed_plan_computes_with_its_external_weights(build, infer, runner):
    build("(float[n] x) => (float[n] y) <float[1] w = {3}> { y = Mul(x, w) }", streamed=True)
    assert infer(x=[1, 2]) == {"ok": True, "foreseen": [2], "y": [3, 6], "log": ""}
    assert [(call.kind, call.ok) for call in runner.calls()] == [("load", True), ("execute", True)]
    assert "does not satisfy any optimization profiles" in infer(x=[1] * 5)["log"]
    runner.misbehave(wrong_outputs=True)
    assert infer(x=[1, 2])["y"] == [-4, -7]


def test_a_data_dependent_shape_is_known_only_afterwards(build, infer):
    build("(float[n] x) => (int64[1, m] y) { y = NonZero(x) }")
    outcome = infer(x=[0, 5, 0, 7])
    assert (outcome["foreseen"], outcome["y"]) == ([1, -1], [[1, 3]])


def test_a_shape_tensor_needs_values_and_keeps_to_them(build, infer):
    graph = "(float[1] x, int64[1] size) => (float[m] y) { y = Expand(x, size) }"
    assert "missing values" in build(graph, shapes={})["log"]
    build(graph, shapes={}, values={"size": [[1], [2], [3]]})
    assert infer(x=[7], size=[3]) == {"ok": True, "foreseen": [3], "y": [7, 7, 7], "log": ""}
    assert not infer(x=[7], size=[4])["ok"]


def test_where_a_plan_loads(target, host, build, load):
    def loads(gpu, version):
        host.set(gpus=[gpu])
        target.set_version(version)
        return load(host_code=True)["ok"]

    build()
    assert not loads(A100, "10.13.3.10")
    assert not loads(L4, "10.13.3.9")
    assert loads(replace(A100, name="NVIDIA A30"), "10.13.3.9")

    build(hardware="AMPERE_PLUS")
    assert loads(L4, "10.13.3.9")
    assert not loads(T4, "10.13.3.9")


def test_a_version_compatible_plan_loads_in_later_versions_if_allowed(target, build, load):
    build(flags=["VERSION_COMPATIBLE"])
    assert "getEngineHostCodeAllowed() is false" in load()["log"]
    for version, loads in [("11.0.0.114", True), ("10.9.0.34", False)]:
        target.set_version(version)
        assert load(host_code=True)["ok"] == loads


def test_a_cut_plan_is_refused(build, load, plan):
    build()
    plan.write_bytes(plan.read_bytes()[:-1])
    assert "Serialization" in load()["log"]


def test_another_driver_matters_only_when_asked(target, host, build, load):
    build()
    host.set(driver="580.65.06")
    assert load()["ok"]
    target.misbehave(refuse_other_drivers=True)
    assert not load()["ok"]


def test_a_timing_cache_grows_and_is_refused_elsewhere(target, host, build, tmp_path):
    cache = tmp_path / "timings"
    cache.touch()
    build(DOUBLE, cache=cache)
    build(SQUARE, cache=cache)
    host.set(gpus=[L4])
    assert "header mismatch" in build(cache=cache)["log"]
    cache.write_bytes(b"damaged")
    assert "will not be used" in build(cache=cache)["log"]
    calls = target.calls()
    assert [call.timing_records for call in calls] == [[], [calls[0].model], None, None]


def test_a_shortage_of_memory_warns_or_fails(target, build):
    target.misbehave(skip_tactics=True)
    outcome = build()
    assert (outcome["ok"], "insufficient memory" in outcome["log"]) == (True, True)
    target.misbehave(out_of_memory=True)
    outcome = build()
    assert (outcome["ok"], "out of memory" in outcome["log"]) == (False, True)


def test_a_held_build_shows_as_running_until_released(target, build):
    target.misbehave(hold_builds=True)
    with ThreadPoolExecutor() as pool:
        building = pool.submit(build)
        while not (target.calls() or building.done()):
            time.sleep(0.01)
        held, released_at = target.calls(), time.time()
        target.release()
    [call] = target.calls("build")
    assert (held[0].end, building.result()["ok"]) == (None, True)
    assert call.start < released_at < call.end
