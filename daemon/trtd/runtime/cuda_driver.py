"""CUDA's driver API, through ctypes: it needs no compiler, toolkit or package on the host."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import uuid
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

OUT_OF_MEMORY = 2
_NO_DEVICE = 100

# As in cuda.h, where a device's address has 64 bits and a handle is a pointer.
_SIGNATURES: dict[str, tuple[type, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (POINTER(c_int),),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuDeviceGetUuid_v2": (c_char_p, c_int),  # The first version gives a MIG slice's parent.
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuStreamCreate": (POINTER(c_void_p), c_uint),
    "cuStreamSynchronize": (c_void_p,),
    "cuStreamDestroy_v2": (c_void_p,),
    "cuMemAlloc_v2": (POINTER(c_uint64), c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemcpyHtoDAsync_v2": (c_uint64, c_void_p, c_size_t, c_void_p),
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_uint64, c_size_t, c_void_p),
}


class CudaError(Exception):
    """`code` is CUDA's, or None if there is no driver library here."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


def call(name: str, *arguments: object) -> None:
    if code := _library()[name](*arguments):
        text = c_char_p()
        _library()["cuGetErrorString"](code, byref(text))
        why = text.value.decode() if text.value else f"CUDA error {code}"
        raise CudaError(f"{name.removesuffix('_v2')} failed: {why}", code)


def newest_cuda() -> int | None:
    """That the driver runs, as 12040 for 12.4. Asking does not start CUDA."""
    version = c_int()
    with contextlib.suppress(CudaError):
        call("cuDriverGetVersion", byref(version))
    return version.value or None


def devices() -> list[int]:
    """The handles of the GPUs that CUDA shows this process, by ordinal. It makes no context."""
    try:
        call("cuInit", 0)
    except CudaError as error:
        if error.code == _NO_DEVICE:
            return []
        raise
    count = c_int()
    call("cuDeviceGetCount", byref(count))
    handles = [c_int() for _ in range(count.value)]
    for ordinal, handle in enumerate(handles):
        call("cuDeviceGet", byref(handle), ordinal)
    return [handle.value for handle in handles]


def name_of(device: int) -> str:
    name = ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), device)
    return name.value.decode()


def uuid_of(device: int) -> str:
    """As `bare` gives it."""
    octets = ctypes.create_string_buffer(16)
    call("cuDeviceGetUuid_v2", octets, device)
    return str(uuid.UUID(bytes=octets.raw))


def visible_uuids() -> list[str]:
    return [uuid_of(device) for device in devices()]


def bare(name: str) -> str | None:
    """A whole UUID without NVML's "GPU-" or "MIG-". None for any other way to name a GPU."""
    try:
        return str(uuid.UUID(name.removeprefix("GPU-").removeprefix("MIG-")))
    except ValueError:
        return None


@functools.cache
def _library() -> dict[str, ctypes._NamedFuncPointer]:
    try:
        library = ctypes.CDLL("libcuda.so.1")
        functions = {name: library[name] for name in _SIGNATURES}
    except (OSError, AttributeError) as error:
        raise CudaError(f"the NVIDIA driver's library does not load: {error}") from None
    for name, function in functions.items():
        function.argtypes = _SIGNATURES[name]
    return functions
