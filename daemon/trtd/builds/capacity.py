"""How much this host can build at once, and which GPU a job should have."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from trtd.backends.readings import MOST_OF_A_GPU, Gpu
from trtd.config.units import format_size
from trtd.runtime.protocol import GpuMemory

# A builder's peak is near 300 MB plus three times the engine.
_BASE_MEMORY = 400 << 20
_BASE_GPU_MEMORY = 512 << 20
# A build is far larger than another if it needs this many times the memory.
_FAR_LARGER = 4


@dataclass(frozen=True)
class ResourceRequest:
    memory: int = 0
    gpus: tuple[str, ...] = ()  # Any one of these, to itself.
    gpu_memory: int = 0
    is_build: bool = True  # Counts against `workers.jobs`, and is held by `pause`.
    waits_for_memory: bool = True


def host_memory(model_size: int) -> int:
    return _BASE_MEMORY + 3 * model_size


def gpu_memory(model_size: int, workspace: int | None) -> int:
    return _BASE_GPU_MEMORY + model_size + (model_size if workspace is None else workspace)


def builder_memory(gpu: Gpu | None, model_size: int, workspace: int | None) -> GpuMemory | None:
    """TensorRT's default workspace is the whole GPU. Beside other users it gets what is free."""
    if not gpu or not gpu.total_memory:
        return None
    limit = None
    if workspace is None and gpu.free_memory and gpu.memory_is_in_use:
        limit = max(gpu.free_memory - gpu_memory(model_size, workspace=0), model_size)
    return GpuMemory(workspace=limit, most=int(gpu.total_memory * MOST_OF_A_GPU))


def has_room(
    resources: ResourceRequest, running: Sequence[ResourceRequest], cores: int, memory: int
) -> bool:
    """Whether one more build may start beside these, when `workers.jobs` is "auto"."""
    if sum(other.memory for other in running) + resources.memory > memory:
        return False
    on_cores = [other for other in running if not other.gpus]
    if resources.gpus or len(on_cores) < cores:
        return True
    # Large builds can hold every core for minutes, so allow one far smaller build too.
    return len(on_cores) == cores and all(
        resources.memory * _FAR_LARGER <= o.memory for o in on_cores
    )


@dataclass(frozen=True)
class NoGpu:
    reason: str | None = None  # None when it is just waiting its turn.
    lacks_memory: bool = False


def choose_gpu(
    resources: ResourceRequest, gpus: Sequence[Gpu], taken: Mapping[str, Gpu]
) -> Gpu | NoGpu:
    """`taken` holds each GPU that has a job, as it was when that job began."""
    free = [gpu for gpu in gpus if gpu.id in resources.gpus and gpu.id not in taken]
    if not free:
        return NoGpu()
    roomy = [
        gpu for gpu in free if gpu.free_memory is None or gpu.free_memory >= _ask(resources, gpu)
    ]
    if not roomy:
        best = max(free, key=lambda gpu: gpu.free_memory or 0)
        return NoGpu(
            f"waiting for {format_size(_ask(resources, best))} of free GPU memory "
            f"({format_size(best.free_memory or 0)} now)",
            lacks_memory=True,
        )
    best = min(roomy, key=lambda gpu: (gpu.busy, gpu.may_be_busy, -(gpu.free_memory or 0), gpu.id))
    if best.may_be_busy and any(gpu.may_be_busy for gpu in taken.values()):
        return NoGpu("waiting for an idle GPU: only one busy GPU builds at a time")
    return best


def _ask(resources: ResourceRequest, gpu: Gpu) -> int:
    """No job waits for more of a GPU than can ever be free."""
    return min(resources.gpu_memory, int((gpu.total_memory or 0) * MOST_OF_A_GPU))


def cores() -> int:
    quota = (_cgroup("cpu.max") or "max").split()
    allowed = len(os.sched_getaffinity(0))
    return allowed if quota[0] == "max" else max(1, min(allowed, int(quota[0]) // int(quota[1])))


def free_memory() -> int:
    available = re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
    assert available
    limit = _cgroup("memory.max") or "max"
    free = int(available[1]) << 10
    return free if limit == "max" else min(free, int(limit))


def _cgroup(name: str) -> str | None:
    try:
        group = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
        return Path("/sys/fs/cgroup", group, name).read_text().strip()
    except OSError:
        return None
