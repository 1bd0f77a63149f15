"""The library version that was loaded, and the GPU that the driver stand-in shows."""

import ctypes
import os
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

IS_RTX = __package__ == "tensorrt_rtx"


class Gpu(NamedTuple):
    name: str
    capability: str
    driver: str

    @property
    def is_ampere_or_later(self) -> bool:
        return float(self.capability) >= 8


def dotted(numbers: Iterable[int]) -> str:
    return ".".join(map(str, numbers))


def _load_library() -> tuple[tuple[int, ...], int]:
    folder = Path(sysconfig.get_path("purelib"), f"{__package__}_libs")
    path = next(folder.glob("lib*.so.*"), None)
    if path is None:
        raise ImportError("libnvinfer.so: cannot open shared object file")
    library = ctypes.CDLL(str(path))
    library.standinVersion.restype = ctypes.c_char_p
    return tuple(map(int, library.standinVersion().split(b"."))), library.standinCudaMajor()


VERSION, _CUDA_MAJOR = _load_library()
# The classic release whose names and numbers it has.
API = (11, 0) if IS_RTX else VERSION


def open_gpu(logger, caller: str) -> Gpu:
    """The current device. Without one, fail as the real Builder and Runtime constructors do."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
        cuda.standinDriverVersion.restype = ctypes.c_char_p
        cuda.cuDriverGetVersion(ctypes.byref(newest := ctypes.c_int()))
        error = cuda.cuInit(0) or (35 if newest.value < _CUDA_MAJOR * 1000 else 0)
    except (OSError, AttributeError):
        error = 35
    if error:
        logger._error(caller, 6, f"CUDA initialization failure with error: {error}")
        raise TypeError("pybind11::init(): factory function returned nullptr")

    name = ctypes.create_string_buffer(256)
    major, minor = ctypes.c_int(), ctypes.c_int()
    cuda.cuDeviceGetName(name, len(name), current_device())
    cuda.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), current_device())
    capability = dotted([major.value, minor.value])
    return Gpu(name.value.decode(), capability, cuda.standinDriverVersion().decode())


def current_device() -> int:
    """That of this thread's current context. With none, CUDA's runtime takes device 0."""
    ordinal = ctypes.c_int()
    error = ctypes.CDLL("libcuda.so.1").cuCtxGetDevice(ctypes.byref(ordinal))
    return 0 if error else ordinal.value


def has_context() -> bool:
    return not ctypes.CDLL("libcuda.so.1").cuCtxGetDevice(ctypes.byref(ctypes.c_int()))


class BoundToDevice:
    """TensorRT ties an object to the device that was current when it was made."""

    __slots__ = ("_device",)

    def __init__(self) -> None:
        self._device = current_device()

    def _is_elsewhere(self) -> bool:
        return current_device() != self._device

    def __del__(self) -> None:
        if hasattr(self, "_device") and self._is_elsewhere():
            os.write(2, f"{type(self).__name__} was freed on another device\n".encode())


def fault_kernel(error: int) -> None:
    ctypes.CDLL("libcuda.so.1").standinFaultKernel(error)


def device_bytes_from(address: int) -> int:
    """How much allocated device memory lies at this address: none, for a host pointer."""
    start, size = ctypes.c_size_t(), ctypes.c_size_t()
    error = ctypes.CDLL("libcuda.so.1").cuMemGetAddressRange_v2(
        ctypes.byref(start), ctypes.byref(size), ctypes.c_size_t(address)
    )
    return 0 if error else start.value + size.value - address
