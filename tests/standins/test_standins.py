"""The TensorRT stand-in and the type check are both held to NVIDIA's real bindings."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from .installed import MAJORS, bindings_env, bindings_folder, stubs_folder
from .interpreter import RTX, Interpreter

CHECK_BINDINGS = Path(__file__).parents[2] / ".ci" / "check-bindings"


@pytest.mark.parametrize("major", MAJORS)
def test_every_name_number_and_argument_is_the_real_one(major, ask, tmp_path):
    [record] = bindings_folder(major).glob("*.dist-info")
    interpreter = Interpreter(tmp_path / "env", version=record.stem.split("-")[1])
    real = ask("list_names", env=bindings_env(major))
    standin = ask("list_names", python=interpreter.python)
    assert ("BuilderFlag.FP16" in standin) == (major == 10)
    assert_agree(standin, real)


def test_so_is_each_of_tensorrt_rtx(ask, tmp_path):
    python = Interpreter(tmp_path / "env", RTX).python
    standin = ask("list_names", python=python, module="tensorrt_rtx")
    assert "IRuntimeConfig.set_runtime_cache" in standin
    assert_agree(standin, ask("list_names", module="tensorrt_rtx"))


def assert_agree(standin, real):
    def agrees(ours, theirs):
        if not isinstance(ours, list):
            return ours == theirs
        # The stand-in may leave out optional arguments, which come last.
        return any(overload[: len(ours[0])] == ours[0] for overload in theirs)

    assert standin.keys() - real.keys() == set()
    assert [name for name, value in standin.items() if not agrees(value, real[name])] == []


def test_the_type_check_finds_removed_flags_and_wrong_arguments(tmp_path):
    for major in MAJORS:
        stubs_folder(major)
    code = tmp_path / "scratch.py"
    code.write_text(
        "import tensorrt as trt\n"
        "config = trt.Builder(trt.Logger()).create_builder_config()\n"
        "config.set_flag(trt.BuilderFlag.FP16)\n"
        "config.set_flag('TF32')\n"
    )
    env = os.environ | {"PYTHON": sys.executable}
    check = subprocess.run([CHECK_BINDINGS, code], env=env, capture_output=True, text=True)

    faulty_lines = [
        [line.split(":")[1] for line in report.splitlines() if ": error:" in line]
        for report in check.stdout.split("\nTensorRT 11\n")
    ]
    assert (check.returncode, faulty_lines) == (1, [["4"], ["3", "4"]])
