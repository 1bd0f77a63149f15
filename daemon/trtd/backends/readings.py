"""What probes report, and a target as they show it."""

from pathlib import Path
from typing import Literal

from msgspec import Struct

from trtd.config.schema import TargetConfig

BUSY_LOAD = 10
# The driver, a desktop and a job's own context may hold the rest of an idle GPU's memory.
MOST_OF_A_GPU = 0.8


class GpuKind(Struct, frozen=True):
    """What makes two GPUs interchangeable. A MIG slice is a kind of its own."""

    name: str
    capability: int  # 86 for 8.6.
    mig: str | None = None
    multiprocessors: int | None = None  # Only where the name does not identify the GPU.

    def __str__(self) -> str:
        return f"{self.name} MIG {self.mig}" if self.mig else self.name


class Gpu(Struct, frozen=True):
    id: str  # For CUDA_VISIBLE_DEVICES: the UUID, or the index where only PyCUDA can be asked.
    index: int
    kind: GpuKind
    total_memory: int | None = None
    free_memory: int | None = None
    processes: int = 0
    load: int = 0  # In percent.
    load_known: bool = True  # Not on WSL2 or Jetson.

    @property
    def memory_is_in_use(self) -> bool:
        if self.free_memory is None or not self.total_memory:
            return False
        return self.free_memory < MOST_OF_A_GPU * self.total_memory

    @property
    def has_unseen_users(self) -> bool:
        return not self.load_known and self.memory_is_in_use

    @property
    def busy(self) -> bool:
        # Load counts too, since a container or WSL2 may hide other processes from NVML.
        return self.processes > 0 or self.load >= BUSY_LOAD or self.has_unseen_users

    @property
    def may_be_busy(self) -> bool:
        return self.busy or not self.load_known


class Gpus(Struct, frozen=True):
    source: Literal["nvml", "pycuda", "none"] = "none"
    driver: str | None = None
    gpus: tuple[Gpu, ...] = ()
    faults: tuple[str, ...] = ()  # One for each GPU that cannot be read, such as a lost one.


class Trial(Struct, frozen=True):
    """What came of building and running a small model on a GPU that the library does not list."""

    capabilities: str | None = None  # What it was built for, if it ran.
    error: str | None = None


class Library(Struct, frozen=True):
    backend: str
    version: str
    system: str
    machine: str
    cuda: int | None = None
    files: tuple[str, ...] = ()  # A change to one of these hints at an upgrade.
    features: dict[str, tuple[str, ...]] = {}
    python: str = "python"
    driver_cuda: int | None = None  # The newest CUDA that the driver runs, as 12040 for 12.4.
    trials: dict[int, Trial] = {}  # By compute capability.

    @property
    def release(self) -> tuple[int, ...]:
        return version_numbers(self.version)


def version_numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".") if part.isdecimal())


class Target(Struct, frozen=True):
    """The last good readings of a target, and what is wrong with it now."""

    name: str
    config: TargetConfig
    library: Library | None = None
    gpu: GpuKind | None = None
    gpu_ids: tuple[str, ...] = ()
    driver: str | None = None
    library_problem: str | None = None  # Holds every build and publish.
    gpu_problem: str | None = None  # Holds whatever needs the GPU.
    incompatibility: str | None = None  # Why the library cannot run engines on this GPU.
    builds_for_others: bool = False  # Its settings name compute capabilities, and not this GPU's.
    library_known: bool = False  # Whether `library` is today's reading rather than an older one.
    gpu_known: bool = False
    notes: tuple[str, ...] = ()

    @property
    def gpu_name(self) -> str | None:
        return str(self.gpu) if self.gpu else None

    @property
    def problem(self) -> str | None:
        own = None if self.builds_for_others else self.incompatibility
        return self.library_problem or self.gpu_problem or own


class ToolVersions(Struct, frozen=True):
    plugins: dict[Path, str]  # An empty digest for one that has never been readable.
    converters: dict[str, str]  # The libraries that passes use.
