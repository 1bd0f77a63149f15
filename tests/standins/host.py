"""A machine's driver and GPUs, as real pynvml and PyCUDA see them through the driver stand-in."""

import fcntl
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

from .compiler import compile_library

GIB = 1 << 30
CUDA = "libcuda.so.1"
NVML = "libnvidia-ml.so.1"
OLD_NVML = f"old/{NVML}"  # Without nvmlDeviceGetComputeRunningProcesses_v3.

# A lost GPU is not among these, as it befalls one GPU: see Gpu.lost.
Fault = Literal["version_mismatch", "driver_not_loaded", "no_nvml", "old_nvml"]

# The newest CUDA that each driver branch supports.
_CUDA_VERSIONS = {0: 12000, 535: 12020, 550: 12040, 560: 12060, 570: 12080, 575: 12090, 580: 13000}


@dataclass(frozen=True)
class MigSlice:
    uuid: str
    profile: str = "1g.5gb"
    sm_count: int = 14
    total_memory: int = 4864 << 20
    free_memory: int | None = None  # None: all of it
    processes: Sequence[int] = ()  # pids


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str = "NVIDIA A100-SXM4-40GB"
    compute_capability: tuple[int, int] = (8, 0)
    sm_count: int = 108
    total_memory: int = 40 * GIB
    free_memory: int | None = None  # None: all of it
    utilisation: int = 0  # per cent
    processes: Sequence[int] = ()  # pids
    mig: Sequence[MigSlice] | None = None  # None: MIG mode is off
    lost: bool = False
    denied: bool = False  # by a device cgroup
    hides_load: bool = False  # NVML tells neither its load nor its processes, as on WSL2


A100 = Gpu("GPU-a1000000-0000-4000-8000-000000000000")
L4 = Gpu("GPU-14000000-0000-4000-8000-000000000000", "NVIDIA L4", (8, 9), 58, 24 * GIB)
T4 = Gpu("GPU-74000000-0000-4000-8000-000000000000", "Tesla T4", (7, 5), 40, 16 * GIB)
H100 = Gpu("GPU-81000000-0000-4000-8000-000000000000", "NVIDIA H100", (9, 0), 132, 80 * GIB)
ORIN = Gpu("GPU-07100000-0000-4000-8000-000000000000", "Orin", (8, 7), 16, 32 * GIB)


def compile_driver(folder: Path) -> Path:
    """Compile the libraries into `folder`, unless another test process has, and return it."""
    sources = Path(__file__).with_name("driver")
    edited = max(source.stat().st_mtime_ns for source in sources.iterdir())
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for name, pattern in {CUDA: "cuda_*.c", NVML: "nvml.c", OLD_NVML: "nvml.c"}.items():
            library = folder / name
            if not library.exists() or library.stat().st_mtime_ns < edited:
                files = [sources / "host.c", *sources.glob(pattern)]
                compile_library(library, *files, OLD=int(name == OLD_NVML))
    return folder


class Host:
    """Processes started with `env` see this machine. It begins with one idle A100."""

    def __init__(self, folder: Path, libraries: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._libraries = libraries.absolute()
        self._file = folder / "host.txt"
        self.driver = "570.86.15"
        self.gpus: Sequence[Gpu] = [A100]
        search_path = filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])
        self.env = {"LD_LIBRARY_PATH": ":".join(search_path), "STANDIN_HOST_FILE": str(self._file)}
        self._link(CUDA, self._libraries / CUDA)
        self.set()

    def set(
        self,
        *,
        driver: str | None = None,
        gpus: Sequence[Gpu] | None = None,
        fault: Fault | None = None,
    ) -> None:
        """Change what later processes see. Driver and GPUs stay if omitted; a fault does not."""
        if fault not in (None, *get_args(Fault)):
            raise ValueError(f"{fault!r} is not one of {get_args(Fault)}")
        self.driver = self.driver if driver is None else driver
        self.gpus = self.gpus if gpus is None else gpus

        branch = max(b for b in _CUDA_VERSIONS if b <= int(self.driver.split(".")[0]))
        lines = [f"driver {self.driver} {_CUDA_VERSIONS[branch]} {fault}"]
        for gpu in self.gpus:
            lines += _describe("gpu", gpu)
            for mig_slice in gpu.mig or ():
                lines += _describe("slice", _as_device(mig_slice, gpu))
        partial = self._file.with_suffix(".partial")
        partial.write_text("\n".join(lines) + "\n")
        partial.replace(self._file)

        # An empty library ends the loader's search, where a missing one would let a real NVML in.
        nvml = self._libraries / (OLD_NVML if fault == "old_nvml" else NVML)
        self._link(NVML, Path(os.devnull) if fault == "no_nvml" else nvml)

    def _link(self, name: str, target: Path) -> None:
        partial = self._folder / "link.partial"
        partial.symlink_to(target)
        partial.replace(self._folder / name)


def _as_device(mig_slice: MigSlice, parent: Gpu) -> Gpu:
    fields = dict(vars(mig_slice))
    return replace(parent, name=f"{parent.name} MIG {fields.pop('profile')}", mig=None, **fields)


def _describe(kind: str, device: Gpu) -> Iterator[str]:
    """The lines that driver/host.c reads."""
    major, minor = device.compute_capability
    free = device.total_memory if device.free_memory is None else device.free_memory
    yield (
        f"{kind} {device.uuid} {major}.{minor} {device.sm_count} {device.total_memory} {free} "
        f"{device.utilisation} {device.lost:d} {device.denied:d} {device.hides_load:d} "
        f"{device.mig is not None:d} {device.name}"
    )
    for pid in device.processes:
        yield f"process {pid}"
