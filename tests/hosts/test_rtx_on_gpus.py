"""TensorRT-RTX on a GPU host. Only the stand-in can run a plan, and there is no PyCUDA anywhere."""

import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import trtd
from tests.harness.models import scale_model
from tests.precision.graphs import text_model
from tests.standins.host import A100, H100, L4
from tests.standins.interpreter import CLASSIC, RTX, Interpreter
from trtd.client import Client, NoEngine

SESSION = """
import sys; sys.path.insert(0, sys.argv[1])
import numpy, trtd.client
session = trtd.client.Client(engines_dir="engines").session("a")
print(session.run({"x": numpy.ones((1, 64), "float32")})["y"].sum())
"""


@pytest.fixture
def rtx(site, host, tmp_path):
    interpreter = Interpreter(tmp_path / "env", RTX)
    site.configure(interpreter.target())
    site.drop("a.toml", "[profiles.default]\nbatch = [1, 2, 4]")
    site.drop("a.onnx", scale_model(2))
    return interpreter


def run_session(site, rtx):
    command = [rtx.python, "-c", SESSION, Path(trtd.__file__).parents[1]]
    return subprocess.run(command, cwd=site.root, env=site.env, capture_output=True, text=True)


def compiled_by_a_session(site, rtx):
    before = len(rtx.calls("compile"))
    done = run_session(site, rtx)
    assert done.stdout == "128.0\n", done.stderr
    return len(rtx.calls("compile")) - before


def cache_of(site):
    return Client(engines_dir=site.engines).engine("a").runtime_cache


def test_the_kernels_that_will_serve_are_checked_and_kept(site, host, rtx):
    site.start().until("a", state="ready")
    good, cache = site.entry("a"), cache_of(site)
    assert site.manifest("a")["verified"] == "outputs"
    compiled = [call.shapes and call.shapes["x"][0] for call in rtx.calls("compile")]
    assert compiled == [None, 1, 2, 4], "the comparison reuses what the first run compiled"
    assert compiled_by_a_session(site, rtx) == 0

    cache.write_bytes(b"damaged")
    assert compiled_by_a_session(site, rtx) == 1
    cache.unlink()
    assert cache_of(site) is None
    site.trtd("audit", "--deep")
    assert (cache_of(site), compiled_by_a_session(site, rtx)) == (cache, 0)

    for scale, fault, words in [
        (3, "fail_compilation", "JIT compilation failed"),
        (4, "wrong_when_specialised", "engine differs from the original"),
    ]:
        rtx.misbehave(**{fault: True})
        site.drop("a.onnx", scale_model(scale))
        site.until("a", state="failed", error=lambda error, words=words: words in (error or ""))
        assert site.entry("a") == good


def test_a_stored_plan_must_run_on_each_new_kind_of_gpu(site, host, rtx):
    host.set(gpus=[])
    assert (site.once(), site.manifest("a")["verified"], cache_of(site)) == (1, "header", None)

    host.set(gpus=[A100])
    assert site.once() == 0
    on_a100 = cache_of(site)
    assert {call.gpu for call in rtx.calls("execute")} == {A100.name}

    host.set(gpus=[L4])
    rtx.misbehave(fail_compilation=True)
    site.once(expect=1)
    row = site.row("a")
    assert (row["state"], row["serving"], row["loadable"]) == ("failed", "stale", False)
    assert list(on_a100.parent.glob(f"*{on_a100.suffix}")) == [on_a100]
    site.trtd("path", "a", "--usable", expect=1)


@pytest.mark.parametrize("change", [{"gpus": [L4]}, {"driver": "590.44.01"}], ids=["GPU", "driver"])
def test_nobody_is_given_an_engine_that_turns_out_wrong(site, host, rtx, change):
    site.configure(rtx.target() + '[audit]\non_driver_change = "verify"')
    site.once()
    host.set(**change)
    rtx.misbehave(wrong_outputs=True)
    site.once(expect=1)
    site.drop("a.onnx", "no longer a model")
    site.once(expect=1)

    site.trtd("path", "a", "--usable", expect=1)
    assert "fails on this host" in run_session(site, rtx).stderr
    with pytest.raises(NoEngine, match="fails on this host"):
        Client(engines_dir=site.engines).engine("a")


def test_a_piece_that_turns_out_wrong_runs_on_onnx_runtime(site, host, rtx):
    graph = "g (float[n, 64] x) => (float[n, 64] y) { t = MatMul(x, w) [cpu] y = Abs(t) }"
    site.drop("a.onnx", text_model(graph, w=2 * np.eye(64, dtype=np.float32)))
    site.drop("a.toml", '[build]\npartition = true\ncpu_nodes = ["cpu"]')
    site.once()
    host.set(gpus=[L4])
    rtx.misbehave(wrong_outputs=True)
    site.once()
    runs = len(rtx.calls("execute"))
    assert (run_session(site, rtx).stdout, len(rtx.calls("execute"))) == ("128.0\n", runs)
    assert "left on ONNX Runtime" in site.row("a")["notes"][-1]


def test_an_imported_engine_is_run_once_there_is_a_gpu(site, host, rtx):
    site.once()
    site.trtd("export", "a", "-o", archive := site.root / "a.tar")
    for folder in (site.engines, site.state):
        shutil.rmtree(folder)
    host.set(gpus=[])
    site.trtd("import", archive)
    assert site.once() == 0

    host.set(gpus=[A100])
    rtx.misbehave(wrong_outputs=True)
    site.once(expect=1)


def test_a_rollback_runs_an_engine_that_has_not_run_here(site, host, rtx):
    host.set(gpus=[])
    for scale in (2, 3):
        site.drop("a.onnx", scale_model(scale))
        site.once()
    host.set(gpus=[A100])
    site.start().until("a", state="ready")
    runs = len(rtx.calls("execute"))
    site.trtd("rollback", "a")
    assert len(rtx.calls("execute")) > runs

    host.set(gpus=[L4])
    rtx.misbehave(fail_compilation=True)
    site.trtd("audit", expect=None)
    assert "it is pinned to version" in site.until("a", state="failed", loadable=False)["error"]
    rtx.misbehave()
    site.trtd("unpin", "a")
    site.until("a", state="ready")
    assert "fails on this host" in site.trtd("rollback", "a", expect=1).stderr


def test_a_rolled_back_engine_is_compared_before_it_is_published(site, host, rtx):
    host.set(gpus=[])
    for scale in (2, 3):
        site.drop("a.onnx", scale_model(scale))
        site.once()
    host.set(gpus=[A100])
    site.start().until("a", state="ready")
    serving = site.entry("a")

    rtx.misbehave(wrong_outputs=True)
    site.trtd("rollback", "a", expect=1)
    assert site.entry("a") == serving


def test_an_engine_of_an_earlier_driver_is_tested_before_it_returns(site, host, rtx):
    for scale in (2, 3):
        site.drop("a.onnx", scale_model(scale))
        site.once()
    host.set(driver="590.44.01")
    site.once()
    serving = site.entry("a")
    rtx.misbehave(enqueue_error="out of memory")
    model = site.drop("a.onnx", scale_model(2))
    site.once(expect=1)
    assert site.entry("a") == serving

    rtx.misbehave(fail_compilation=True)
    assert "JIT" in site.trtd("build", model, "--config", site.config, expect=1).stderr


def test_an_engine_that_cannot_be_run_yet_is_kept_but_not_published(site, rtx):
    rtx.misbehave(enqueue_error="out of memory")
    site.start().until("a", state="waiting", reason=lambda why: "lack of GPU memory" in (why or ""))
    site.trtd("path", "a", expect=1)
    rtx.misbehave()
    site.until("a", state="ready")
    assert (site.builds_started, compiled_by_a_session(site, rtx)) == (1, 0)


@pytest.mark.parametrize("way", ["default", "current"])
def test_a_gpu_that_the_library_does_not_list_is_tried_once(site, host, rtx, way):
    host.set(gpus=[H100])
    rtx.misbehave(unlisted_gpus_run=[way])
    site.once()
    manifest, calls = site.manifest("a"), len(rtx.calls())
    assert (manifest["recipe"]["host"]["capabilities"], manifest["verified"]) == (way, "outputs")
    assert (site.once(), len(rtx.calls()), site.row("a")["loadable"]) == (0, calls, True)


def test_an_engine_that_this_gpu_cannot_load_is_not_ready_until_auto_moves_on(site, host, rtx):
    site.start().until("a", state="ready")
    host.set(gpus=[replace(H100, free_memory=1 << 20)])
    assert "Free 1 GiB" in site.trtd("audit", expect=1).stderr
    assert [call.gpu for call in rtx.calls("load") if call.gpu == H100.name] == []

    host.set(gpus=[H100])
    for _ in range(2):
        assert "which has compute capability 9.0" in site.trtd("audit", expect=1).stderr
    assert [call.ok for call in rtx.calls("load") if call.gpu == H100.name] == [False] * 2
    row = site.row("a")
    assert (row["state"], row["serving"], row["loadable"]) == ("waiting", "stale", False)
    assert "pip install tensorrt`" in site.trtd("path", "a", expect=1).stderr

    rtx.set_version(CLASSIC)
    site.wait()
    assert (site.target()["backend"], site.row("a")["loadable"]) == ("tensorrt", True)


@pytest.mark.parametrize("keys", ["gpus = []", 'build = { compute_capabilities = ["8.9"] }'])
def test_a_target_that_says_so_builds_for_other_hosts(site, host, keys):
    host.set(gpus=[H100], driver="550.54.14")
    site.configure(f"[targets.default]\n{keys}")
    site.drop("a.onnx", scale_model())
    site.once()
    assert (site.row("a")["state"], site.target()["problem"]) == ("ready", None)


def test_the_real_library_publishes_nothing_that_it_cannot_run(site, host):
    """The stand-in driver is enough for TensorRT-RTX to build, but not to load."""
    host.set(driver="550.54.14")
    site.drop("a.onnx", scale_model())
    findings = json.loads(site.trtd("doctor", "--json", expect=1).stdout)["findings"]
    [fault] = [each["text"] for each in findings if each["level"] == "fault"]
    assert "built for CUDA 13, and the NVIDIA driver runs only CUDA 12.4" in fault
    assert "-m pip install --force-reinstall tensorrt-rtx-cu12==" in fault

    site.start().until("a", state="waiting", reason=lambda why: "cu12" in (why or ""))
    host.set(driver="580.65.06")
    site.trtd("audit", expect=None)
    site.until("a", state="waiting", reason=lambda why: "cudaError 36" in (why or ""))
    host.set(gpus=[H100])
    assert "a small model was tried" in site.trtd("audit", expect=1).stderr
    assert (site.builds_started, site.row("a")["path"]) == (1, None)


def test_auto_passes_over_a_library_that_the_driver_is_too_old_for(site, rtx):
    rtx.set_version(CLASSIC, cuda=13)
    findings = site.trtd("doctor").stdout
    assert f"tensorrt-rtx {RTX} for {A100.name}" in findings
    assert f"--force-reinstall tensorrt-cu12=={CLASSIC}" in findings

    # Each library's CUDA version is its own wheel's, whichever was installed last.
    rtx.set_version(CLASSIC, cuda=12)
    rtx.set_version(RTX, cuda=13)
    assert f"ok     Target default: tensorrt {CLASSIC}" in site.trtd("doctor").stdout
