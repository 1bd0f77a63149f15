"""The real packages that .ci/install-gpu-standins provides. A test that lacks one is skipped."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

_CACHE = Path(__file__).parents[2] / ".cache"

MAJORS = (10, 11)
OLD_RTX, NEW_RTX = "1.6.1.120", "1.7.1.116"


def pycuda_folder() -> Path:
    """For PYTHONPATH. PyCUDA imports only where a Host's `env` supplies the driver."""
    return _require("pycuda", "PyCUDA")


def bindings_folder(major: int) -> Path:
    return _require(f"bindings/{major}", f"TensorRT {major}'s bindings")


def bindings_env(major: int) -> dict[str, str]:
    """Variables under which `import tensorrt` gives the real bindings, good for names only."""
    folder = bindings_folder(major)
    return {"PYTHONPATH": str(folder), "LD_LIBRARY_PATH": str(folder / "lib")}


def stubs_folder(major: int) -> Path:
    """For MYPYPATH."""
    return _require(f"stubs/{major}", f"TensorRT {major}'s type stubs")


def rtx_wheels() -> Path:
    """For pip's --find-links."""
    return _require("rtx-wheels", f"the wheels of tensorrt-rtx {OLD_RTX} and {NEW_RTX}")


def install_rtx(environment: Path, version: str) -> None:
    """Installs a release of the real tensorrt-rtx with pip, in place of any other."""
    if not environment.exists():
        venv.create(environment, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", str(environment), "--isolated", "install"]
    pip += ["--quiet", "--no-index", "--no-compile", "--find-links", str(rtx_wheels())]
    subprocess.run([*pip, f"tensorrt-rtx=={version}"], check=True)


def header_version(engine: Path) -> str:
    """Of the library that built it."""
    return ".".join(map(str, engine.read_bytes()[24:28]))


def oldest_python() -> Path:
    """Python 3.10, with TensorRT-RTX and nothing else."""
    return _require("python3.10", "Python 3.10 with tensorrt-rtx") / "bin" / "python"


def _require(name: str, what: str) -> Path:
    stamp = _CACHE / name / ".installed"
    if not (stamp.exists() and sysconfig.get_config_var("SOABI") in stamp.read_text()):
        pytest.skip(f"needs {what}, installed for this Python: run .ci/install-gpu-standins")
    return stamp.parent
