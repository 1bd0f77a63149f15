"""The manual's example of a consumer, over the stand-ins for a driver and for TensorRT."""

import subprocess

from tests.harness.models import scale_model
from tests.harness.site import sha256
from tests.production.software import CHECKOUT
from tests.standins.host import Host, compile_driver
from tests.standins.interpreter import Interpreter

RAN = "an engine with x y\nran it: y has the shape (1, 64)"


def test_the_example_waits_for_a_slot_and_runs_each_of_its_engines(site, tmp_path):
    host = Host(tmp_path / "host", compile_driver(tmp_path))
    target = Interpreter(tmp_path / "env", pycuda=True)
    site.env = {name: value for name, value in site.env.items() if "CUDA_" not in name} | host.env
    site.configure(target.target())
    models, said = [scale_model(2), scale_model(3)], tmp_path / "said"
    command = [target.python, CHECKOUT / "examples/consumer.py", site.link("a")]
    with said.open("w") as output:
        consumer = subprocess.Popen(command, env=site.env, stdout=output, stderr=output)
    try:
        site.start()
        site.eventually(lambda: "cannot load" in said.read_text())
        for count, model in enumerate(models, start=1):
            site.drop("a.onnx", model)
            site.eventually(lambda n=count: said.read_text().count(RAN) == n)
    finally:
        consumer.kill()
        consumer.wait()
    ran = [call.model for call in target.calls("execute") if call.pid == consumer.pid and call.ok]
    assert ran == [sha256(model) for model in models]
