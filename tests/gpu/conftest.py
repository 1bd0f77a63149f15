import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import trtd
from trtd.runtime import gpus

PYTHON = os.environ.get("GPU_TEST_PYTHON", sys.executable)
CONSUMER = Path(__file__).parents[2] / "benchmarks/gpu/consumer.py"
MODULES = {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt_rtx"}


def works(code):
    return subprocess.run([PYTHON, "-c", code], capture_output=True).returncode == 0


@pytest.fixture(scope="session")
def gpu():
    if not gpus.read().get("gpus"):
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def pycuda(gpu):
    if not works("import pycuda.driver"):
        pytest.skip(f"needs PyCUDA in {PYTHON}")


@pytest.fixture(params=MODULES)
def backend(request, gpu, site):
    """The module of each TensorRT that is installed, with the site's one target set to it."""
    module = MODULES[request.param]
    if not works(f"import {module}"):
        pytest.skip(f"needs {request.param} in {PYTHON}")
    site.configure(f'[targets.default]\nbackend = "{request.param}"\npython = {json.dumps(PYTHON)}')
    return module


@pytest.fixture
def infer(site, backend, tmp_path):
    """Runs a model in a new process, as a consumer would."""

    def infer(model, **inputs):
        np.savez(given := tmp_path / "inputs.npz", **inputs)
        command = [PYTHON, CONSUMER, Path(trtd.__file__).parents[1], site.engines, model, given]
        env = site.env | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert (done.returncode, "[error]" in done.stderr) == (0, False), done.stderr
        with np.load(given.with_suffix(".outputs.npz")) as outputs:
            return dict(outputs)

    return infer
