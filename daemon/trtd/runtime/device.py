"""One GPU: a stream, and a buffer for each tensor."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from ctypes import byref, c_uint64, c_void_p
from typing import Any

from trtd.runtime import cuda_driver as cuda
from trtd.runtime.failures import Unavailable

_NON_BLOCKING = 1  # Such a stream does not wait for the caller's work on the default stream.


class Device:
    """Use it only inside `current`. Buffers only grow, since freeing one can stall the GPU."""

    def __init__(self, which: int | str = 0) -> None:
        """`which` is CUDA's number for it, or its UUID."""
        self._buffers: dict[str, tuple[int, int]] = {}  # The address and the size of each.
        stream = c_void_p()
        try:
            self._context = _primary_context(_find(which))
            with self.current():
                cuda.call("cuStreamCreate", byref(stream), _NON_BLOCKING)
        except cuda.CudaError as error:
            raise Unavailable(f"CUDA failed to start: {error}") from None
        self.stream = stream.value or 0

    def release_with(self, owner: object, free: Callable[[], None]) -> None:
        """Once `owner` is dropped, in any thread, call `free` and free the buffers on this GPU."""
        weakref.finalize(owner, self._release, free)

    def _release(self, free: Callable[[], None]) -> None:
        with contextlib.suppress(cuda.CudaError), self.current():
            free()
            for name in list(self._buffers):
                self._free(name)
            cuda.call("cuStreamDestroy_v2", self.stream)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """A client calls from any thread, which gets its own context back afterwards."""
        cuda.call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            with contextlib.suppress(cuda.CudaError):  # It must not hide a kernel's fault.
                cuda.call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def reserve(self, name: str, size: int) -> int:
        """The address of at least `size` bytes. TensorRT wants one even for an empty tensor."""
        if name in self._buffers and self._buffers[name][1] < size:
            self._free(name)  # First, to make room.
        if name not in self._buffers:
            address = c_uint64()
            cuda.call("cuMemAlloc_v2", byref(address), max(size, 1))
            self._buffers[name] = address.value, size
        return self._buffers[name][0]

    def upload(self, name: str, array: Any) -> int:
        """`array` is contiguous, and stays as it is until `synchronize`. So too for `download`."""
        address = self.reserve(name, array.nbytes)
        if array.size:
            cuda.call("cuMemcpyHtoDAsync_v2", address, array.ctypes.data, array.nbytes, self.stream)
        return address

    def download(self, name: str, array: Any) -> None:
        if array.size:
            address, _ = self._buffers[name]
            cuda.call("cuMemcpyDtoHAsync_v2", array.ctypes.data, address, array.nbytes, self.stream)

    def synchronize(self) -> None:
        cuda.call("cuStreamSynchronize", self.stream)

    def _free(self, name: str) -> None:
        cuda.call("cuMemFree_v2", self._buffers.pop(name)[0])


def _find(which: int | str) -> int:
    devices = cuda.devices()
    for ordinal, device in enumerate(devices):
        if which == ordinal or (
            isinstance(which, str) and cuda.bare(which) == cuda.uuid_of(device)
        ):
            return device
    shown = ", ".join(f"{n}: {cuda.name_of(device)}" for n, device in enumerate(devices))
    cure = f"Choose from {shown}" if shown else "Check the driver, and CUDA_VISIBLE_DEVICES"
    raise Unavailable(f"CUDA shows this process no device {which!r}. {cure}")


@functools.cache
def _primary_context(device: int) -> c_void_p:
    """The one that TensorRT, PyTorch and CUDA's runtime use. It is held until the process ends."""
    context = c_void_p()
    cuda.call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context
