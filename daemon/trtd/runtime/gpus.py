"""Reads the driver and the GPUs: through NVML, or PyCUDA where there is no NVML."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any

from trtd.runtime.cuda_driver import CudaError, bare, visible_uuids
from trtd.runtime.failures import Unavailable

Reading = dict[str, Any]
_SLICE_BY_IDS = re.compile(r"MIG-(?:GPU-)?([^/]+)/(\d+)/(\d+)")


def read() -> Reading:
    return _from_nvml() or _from_pycuda() or {"source": "none"}


def _from_nvml() -> Reading | None:
    try:
        import pynvml
    except ImportError:
        return None
    absent = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    try:
        pynvml.nvmlInit()
        gpus, faults = _all_gpus(pynvml)
        driver = pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError as error:
        if error.value in absent or _is_partial(pynvml, error):
            return None
        if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            raise Unavailable(
                "The NVIDIA driver and its library differ in version (a mismatch), as they do "
                "after a driver upgrade. Reboot, or reload the nvidia kernel modules."
            ) from None
        raise Unavailable(f"NVML failed: {error}. See what nvidia-smi says.") from None
    gpus = visible(gpus)
    faults = faults if may_name_others(gpus) else []
    if faults and not gpus:
        raise Unavailable(faults[0])
    return {"source": "nvml", "driver": driver, "gpus": gpus, "faults": faults}


def _is_partial(nvml: Any, error: Any) -> bool:
    """Jetson's NVML, where it has one, lacks the calls that identify a GPU."""
    return error.value in (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_FUNCTION_NOT_FOUND)


def _all_gpus(nvml: Any) -> tuple[list[Reading], list[str]]:
    """Those that can be read, and what is wrong with each of the others."""
    gpus, faults = list[Reading](), []
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            gpus += list(_nvml_gpus(nvml, index))
        except nvml.NVMLError as error:
            if _is_partial(nvml, error):
                raise
            if error.value != nvml.NVML_ERROR_NO_PERMISSION:  # NVML counts GPUs that are not ours.
                faults.append(f"NVML cannot read GPU {index}: {error}. See what nvidia-smi says.")
    return gpus, faults


def _nvml_gpus(nvml: Any, index: int) -> Iterator[Reading]:
    def optional(call: str, *args: object) -> Any:
        try:
            return getattr(nvml, call)(*args) if hasattr(nvml, call) else None
        except nvml.NVMLError as error:
            if error.value == nvml.NVML_ERROR_GPU_IS_LOST:
                raise
            return None

    def describe(handle: object, mig: str | None) -> Reading:
        memory = optional("nvmlDeviceGetMemoryInfo", handle)
        load = optional("nvmlDeviceGetUtilizationRates", handle)
        # By version: on an older driver the plain name raises what is not an NVMLError.
        users = optional("nvmlDeviceGetComputeRunningProcesses_v3", handle)
        if users is None:
            users = optional("nvmlDeviceGetComputeRunningProcesses_v2", handle)
        ids = ("nvmlDeviceGetGpuInstanceId", "nvmlDeviceGetComputeInstanceId") if mig else ()
        return {
            "id": nvml.nvmlDeviceGetUUID(handle),
            "parent": nvml.nvmlDeviceGetUUID(device),
            "instances": [optional(call, handle) for call in ids],
            "index": index,
            "kind": {"name": name, "capability": major * 10 + minor, "mig": mig},
            "total_memory": memory.total if memory else None,
            "free_memory": memory.free if memory else None,
            "processes": len(users or ()),
            "load": load.gpu if load else 0,
            # A slice never has a load of its own, so its processes must do.
            "load_known": (users if mig else load) is not None,
        }

    device = nvml.nvmlDeviceGetHandleByIndex(index)
    name = nvml.nvmlDeviceGetName(device)
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(device)
    if "(nvgpu)" in name:  # Jetson gives every module the same name; PyCUDA can count its SMs.
        raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)
    mig_mode = optional("nvmlDeviceGetMigMode", device)
    if not mig_mode or mig_mode[0] != nvml.NVML_DEVICE_MIG_ENABLE:
        yield describe(device, None)
        return
    for position in range(nvml.nvmlDeviceGetMaxMigDeviceCount(device)):
        if part := optional("nvmlDeviceGetMigDeviceHandleByIndex", device, position):
            yield describe(part, nvml.nvmlDeviceGetName(part).rpartition("MIG ")[2])


def _from_pycuda() -> Reading | None:
    try:
        import pycuda.driver as cuda
    except ImportError:  # Also what PyCUDA raises when there is no driver.
        return None
    try:
        cuda.init()
        gpus = [_pycuda_gpu(cuda, index) for index in range(cuda.Device.count())]
        version = cuda.get_driver_version()
    except cuda.Error as error:
        if re.search("no CUDA-capable device|no device", str(error), re.I):
            return None
        raise Unavailable(f"CUDA failed to start: {error}. Check the NVIDIA driver.") from None
    driver = f"CUDA {version // 1000}.{version % 1000 // 10}"
    return {"source": "pycuda", "driver": driver, "gpus": gpus}


def _pycuda_gpu(cuda: Any, index: int) -> Reading:
    device = cuda.Device(index)
    major, minor = device.compute_capability()
    kind = {"name": device.name(), "capability": major * 10 + minor}
    if device.get_attribute(cuda.device_attribute.INTEGRATED):
        kind["multiprocessors"] = device.get_attribute(cuda.device_attribute.MULTIPROCESSOR_COUNT)
    # A worker's CUDA_VISIBLE_DEVICES replaces ours, so it needs the name that ours has for the GPU.
    name = names[index] if (names := visible_devices()) else str(index)
    # Free memory is left unknown: asking for it would put a context on a GPU that is serving.
    memory = device.total_memory()
    return {"id": name, "index": index, "kind": kind, "total_memory": memory, "load_known": False}


def visible_devices() -> list[str] | None:
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    return None if names is None else [name for name in re.split(r"[,\s]+", names) if name]


def visible(gpus: list[Reading]) -> list[Reading]:
    if (names := visible_devices()) is None:
        return gpus
    if any(re.fullmatch(r"-?\d+", name) for name in names):
        try:
            shown = visible_uuids()
        except CudaError as error:
            names = _without_numbers(names, gpus, error)
        else:
            return [gpu for gpu in gpus if bare(gpu["id"]) in shown]
    return [gpu for gpu in gpus if any(_is_named(gpu, name) for name in names)]


def may_name_others(gpus: list[Reading]) -> bool:
    """Whether a GPU that could not be read may be one that trtd was meant to use."""
    names = visible_devices()
    return names is None or not all(any(_is_named(gpu, name) for gpu in gpus) for name in names)


def _is_named(gpu: Reading, name: str) -> bool:
    if ids := _SLICE_BY_IDS.fullmatch(name):
        is_inside = gpu["parent"].startswith(f"GPU-{ids[1]}")
        return bool(is_inside and gpu["instances"] == [int(ids[2]), int(ids[3])])
    return bool(gpu["id"].startswith(name) or gpu["parent"].startswith(name))


def _without_numbers(names: list[str], gpus: list[Reading], error: CudaError) -> list[str]:
    """CUDA counts the fastest GPU first. Among equals, or if told to, it counts as NVML does."""
    are_equal = len({gpu["kind"]["name"] for gpu in gpus}) < 2
    if not are_equal and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        raise Unavailable(
            f"CUDA_VISIBLE_DEVICES has numbers, and CUDA cannot say which GPUs they are ({error}). "
            "Use the UUIDs that `nvidia-smi -L` prints."
        )
    uuids = {str(n): uuid for n, uuid in enumerate(dict.fromkeys(gpu["parent"] for gpu in gpus))}
    named = []
    for name in names:
        if name.lstrip("-").isdecimal() and name not in uuids:
            break  # CUDA's list ends here too.
        named.append(uuids.get(name, name))
    return named
