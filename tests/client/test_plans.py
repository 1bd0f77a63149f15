"""Sessions over plans, on the stand-ins for the driver and for TensorRT."""

import json
import subprocess
from pathlib import Path

import numpy as np

import trtd
from tests.client.targets import assert_same, whole
from tests.harness.models import scale_model
from tests.partition.graphs import nonzero_input, nonzero_model
from tests.standins.host import A100, L4, Host, compile_driver
from tests.standins.interpreter import Interpreter


def test_a_session_runs_plans_with_no_pycuda_and_outlasts_a_change_of_driver(site, tmp_path):
    host = Host(tmp_path / "host", compile_driver(tmp_path))
    site.env = {name: value for name, value in site.env.items() if "CUDA_" not in name} | host.env
    target = Interpreter(tmp_path / "env")
    site.configure(target.target())
    model, inputs = nonzero_model(), nonzero_input(5)
    for folder in (site.root, site.models):
        np.savez(folder / "samples.npz", **inputs)
    site.drop("cut.toml", '[build]\npartition = true\nverify = { data = "samples.npz" }')
    site.drop("cut.onnx", model)
    assert site.once() == 3

    def run():
        script, source = Path(__file__).with_name("consumer.py"), Path(trtd.__file__).parents[1]
        command = [target.python, script, source, "cut"]
        done = subprocess.run(command, cwd=site.root, env=site.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert_same(dict(np.load(site.root / "outputs.npz")), whole(model, inputs), 1e-3)
        return json.loads(done.stdout), done.stderr

    executed = len(target.calls("execute"))
    assert run() == (["plan", None, "plan"], "")
    assert len(target.calls("execute")) == executed + 2 * 2

    host.set(driver="999.1")
    target.misbehave(refuse_other_drivers=True)
    ran, warnings = run()
    assert (ran, warnings.count("That piece runs on ONNX Runtime.")) == ([None] * 3, 2)
    assert site.once() == 2, "its two engines, and no new cut"


def test_a_session_loads_runs_and_frees_on_its_own_device(site, tmp_path):
    host = Host(tmp_path / "host", compile_driver(tmp_path))
    host.set(gpus=[A100, L4])
    site.env = {name: value for name, value in site.env.items() if "CUDA_" not in name} | host.env
    target = Interpreter(tmp_path / "env", pycuda=True)
    site.configure(target.target() + '[build]\nhardware_compatibility = "ampere_plus"')
    site.drop("a.onnx", scale_model(2))
    site.once()

    def run(callers, **options):
        script, source = Path(__file__).with_name("devices.py"), Path(trtd.__file__).parents[1]
        command = [target.python, script, source, json.dumps([callers, options])]
        before = len(target.calls())
        done = subprocess.run(command, cwd=site.root, env=site.env, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout), {call.gpu for call in target.calls()[before:]}

    assert run(1) == ([[256, 256], L4.name], {A100.name})
    assert run(0, device=1) == run(0, device=L4.uuid) == ([[256, 256], A100.name], {L4.name})
    error, used = run(0, device=2)
    assert (f"no device 2. Choose from 0: {A100.name}, 1: {L4.name}" in error, used) == (
        True,
        set(),
    )
    assert "Give a number like 0" in run(0, device="cuda:1")[0]
