"""Loads a backend's library, and asks the loaded code what it is."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import platform
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from trtd.runtime import cuda_driver
from trtd.runtime.checks import Backend
from trtd.runtime.failures import Unavailable

_MODULES = {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt_rtx", "onnxruntime": "onnxruntime"}
_CORE = re.compile(r"/lib(nvinfer|tensorrt_rtx)\.so[.\d]*$")
_OURS = re.compile(r"/[^/]*(nvinfer|nvonnxparser|tensorrt|onnxruntime)[^/]*\.so[.\d]*$")
_VECTOR_FLAGS = re.compile(r"avx|amx|fma$|f16c|sse4|asimd|sve|sme|i8mm|bf16|fphp")


def first_installed(backends: list[str]) -> str:
    for name in backends:
        spec = importlib.util.find_spec(_MODULES[name])
        # An uninstall can leave an empty folder behind, which imports as a namespace.
        if spec and spec.origin:
            return name
    raise Unavailable(
        f"{' or '.join(backends)} is not installed in {sys.executable}. "
        f"Run `{sys.executable} -m pip install {backends[-1]}`, or set the target's python."
    )


def backend(name: str) -> Backend:
    module = "onnx_runtime" if name == "onnxruntime" else "plans"
    loaded: Backend = importlib.import_module(f".{module}", __package__)
    return loaded


def version_of(name: str) -> str:
    return _version(name, _load(name))


def require(name: str, version: str) -> None:
    if (loaded := version_of(name)) != version:
        raise Unavailable(f"{name} changed from {version} to {loaded} while the job was queued")


def read(name: str) -> dict[str, Any]:
    module = _load(name)
    files = [path for path in _mapped_files() if _OURS.search(path)]
    is_on_cpu = name == "onnxruntime"
    return {
        "backend": name,
        "python": sys.executable,
        "version": _version(name, module),
        "system": platform.system().lower(),
        "machine": platform.machine(),
        "cuda": _cuda_major(files),
        # Asked here, since a container may bring a newer driver library than its host has.
        "driver_cuda": None if is_on_cpu else cuda_driver.newest_cuda(),
        "files": [module.__file__, *files],
        "features": _cpu_features() if is_on_cpu else _builder_features(module),
    }


def _load(name: str) -> ModuleType:
    try:
        return importlib.import_module(_MODULES[name])
    except Exception as error:
        raise Unavailable(
            f"{name} does not load in {sys.executable}: {error}. Reinstall it."
        ) from error


def _version(name: str, module: ModuleType) -> str:
    if name == "onnxruntime":
        return str(module.__version__)
    # `__version__` is the bindings' own, and they run happily over another release's library.
    path = next(filter(_CORE.search, _mapped_files()), None)
    if not path:
        raise Unavailable(f"{name} loaded no TensorRT library in {sys.executable}. Reinstall it.")
    core = ctypes.CDLL(path)
    if hasattr(core, "getInferLibBuildVersion"):
        parts = ("Major", "Minor", "Patch", "Build")
        return ".".join(str(getattr(core, f"getInferLib{part}Version")()) for part in parts)
    return str(module.__version__)  # Releases without those calls are refused as too old.


def _mapped_files() -> list[str]:
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    return sorted({line[line.index("/") :] for line in lines if "/" in line})


def _cuda_major(files: list[str]) -> int | None:
    """The library links CUDA statically, so only the name of its package tells."""
    for core in filter(_CORE.search, files):
        folder = Path(core).parent
        if not folder.name.endswith("_libs"):  # Not from a wheel.
            continue
        # Exactly, since the names of TensorRT-RTX's and the lean runtime's wheels begin alike.
        record = re.compile(rf"{folder.name.removesuffix('libs')}(?:cu(\d+)_)?libs-.*\.dist-info")
        wheels = {
            path: m[1] for path in folder.parent.iterdir() if (m := record.fullmatch(path.name))
        }
        # A reading taken between two of pip's steps would give every engine a wrong recipe.
        if not wheels:
            raise Unavailable(
                f"{folder} is only partly installed. Let pip finish, or reinstall it."
            )
        # The wheels for CUDA 12 and 13 overwrite each other's files, so the later one counts.
        if major := wheels[max(wheels, key=lambda wheel: wheel.stat().st_mtime_ns)]:
            return int(major)
    return None


def _builder_features(trt: ModuleType) -> dict[str, list[str]]:
    def members(enum: str) -> list[str]:
        return [name.lower() for name in getattr(getattr(trt, enum, None), "__members__", ())]

    capabilities = members("ComputeCapability")
    return {
        "tactic_sources": members("TacticSource"),
        "hardware_compatibility": members("HardwareCompatibilityLevel"),
        "missing_packages": [name for name in ("numpy",) if not importlib.util.find_spec(name)],
        "compute_capabilities": [name[2:] for name in capabilities if name.startswith("sm")],
    }


def _cpu_features() -> dict[str, list[str]]:
    listed = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M)
    flags = listed[1].split() if listed else []
    return {"instruction_sets": sorted(filter(_VECTOR_FLAGS.match, flags))}
