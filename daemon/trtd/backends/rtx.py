"""TensorRT for RTX: builds without a GPU, and finishes compiling on the GPU that loads the plan."""

import struct

from trtd.backends.base import Backend, require_feature, too_old_for
from trtd.backends.readings import GpuKind, Library, Trial
from trtd.base.precisions import PRECISIONS, Precision
from trtd.recipes.recipe import Recipe
from trtd.recipes.settings import Settings
from trtd.runtime import protocol

OLDEST = (1, 5)
LIBRARY_DEFAULT = protocol.DEFAULT_CAPABILITIES
_LOWEST_BY_DEFAULT = 80
_HEADER = struct.Struct("<4s12xQ4B")  # Magic, the file's size, the library's version.


class TensorRtRtx(Backend):
    name = "tensorrt-rtx"
    compiles_on_load = True
    honours = frozenset({"workspace", "tf32", "sparse_weights", "compute_capabilities"})
    ignores = frozenset({"optimization_level", "tactic_sources", "hardware_compatibility"})
    auto_notes = (
        'backend "auto" chose tensorrt-rtx: its engines load only in TensorRT-RTX, '
        "not in classic TensorRT",
    )

    def library_problem(self, library: Library) -> str | None:
        if library.release < OLDEST:
            return f"tensorrt-rtx {library.version} is too old. Install 1.5 or later."
        return None

    def incompatibility(self, library: Library, gpu: GpuKind) -> str | None:
        if problem := super().incompatibility(library, gpu):
            return problem
        trial = library.trials.get(gpu.capability, Trial())
        if gpu.capability in _supported(library) or trial.capabilities:
            return None
        tried = f": a small model was tried, and {trial.error.rstrip('.')}" if trial.error else ""
        return (
            f"tensorrt-rtx cannot run on {gpu} (compute capability {gpu.capability / 10}){tried}. "
            f'Run `{library.python} -m pip install tensorrt`, and set backend = "tensorrt" or '
            '"auto". To build for other machines, set gpus = [].'
        )

    def trial_recipes(self, library: Library, gpu: GpuKind) -> list[dict[str, str | int]]:
        is_known = gpu.capability in (*_supported(library), *library.trials)
        if is_known or super().incompatibility(library, gpu):
            return []
        return [{"capabilities": LIBRARY_DEFAULT}, _for_current(gpu)]

    def review(self, settings: Settings, library: Library, gpu: GpuKind | None) -> list[str]:
        require_feature(library, "tactic_sources", [name[1:] for name in settings.tactic_sources])
        require_feature(library, "compute_capabilities", [*map(str, settings.compute_capabilities)])
        return super().review(settings, library, gpu)

    def why_lacking(
        self, precision: Precision, settings: Settings, library: Library, gpu: GpuKind | None
    ) -> str | None:
        if named := settings.compute_capabilities:
            cure = "Leave it out, or choose another precision"
            return too_old_for(precision, min(named), "compute_capabilities has", cure)
        cure = "Choose another precision, or set compute_capabilities to build for other GPUs"
        return too_old_for(precision, gpu.capability, f"{gpu} has", cure) if gpu else None

    def host_facts(
        self, settings: Settings, library: Library, gpu: GpuKind | None
    ) -> dict[str, str | int]:
        chosen = list(settings.compute_capabilities)
        least = PRECISIONS[settings.precision].least_capability
        # Only CURRENT can name a GPU that the library does not list.
        if not chosen and gpu and (runs := _ran_with(library, gpu)):
            is_default = runs == LIBRARY_DEFAULT and least <= _LOWEST_BY_DEFAULT
            return {"capabilities": LIBRARY_DEFAULT} if is_default else _for_current(gpu)
        # Left to its own set, the library builds fp8 and then claims GPUs that lack it.
        if not chosen and least > _LOWEST_BY_DEFAULT:
            chosen = sorted(number for number in _supported(library) if number >= least)
        # The library's own set also covers GPUs that it cannot name, so it is kept if possible.
        if not chosen and gpu and gpu.capability in _beyond_default(library):
            chosen = sorted([gpu.capability, *_default(library)])
        return {"capabilities": " ".join(map(str, chosen)) or LIBRARY_DEFAULT}

    def can_load(self, recipe: Recipe, library: Library, gpu: GpuKind | None) -> bool:
        here = (self.name, library.version, library.cuda)
        if (recipe.backend, recipe.library, recipe.cuda) != here:
            return False
        listed = str(recipe.host["capabilities"])
        if not gpu:
            return listed != protocol.CURRENT_CAPABILITY
        if listed == protocol.CURRENT_CAPABILITY:
            return recipe.host == _for_current(gpu)
        if listed == LIBRARY_DEFAULT:
            return gpu.capability in _default(library) or _ran_with(library, gpu) == listed
        return gpu.capability in map(int, listed.split())

    def builds_without_gpu(self, recipe: Recipe) -> bool:
        return recipe.host["capabilities"] != protocol.CURRENT_CAPABILITY

    def header_fault(self, header: bytes, size: int, recipe: Recipe) -> str | None:
        magic, stated_size, *numbers = _HEADER.unpack_from(header.ljust(_HEADER.size, b"\0"))
        # Each part of the version has one byte.
        expected = [int(part) % 256 for part in recipe.library.split(".")]
        if magic != b"vtrt":
            return "it does not start like a TensorRT-RTX plan"
        if stated_size != size:
            return f"its header says {stated_size} bytes, but it has {size}"
        if numbers != expected:
            return f"its header says {'.'.join(map(str, numbers))}, not {recipe.library}"
        return None


def _for_current(gpu: GpuKind) -> dict[str, str | int]:
    return {"capabilities": protocol.CURRENT_CAPABILITY, "capability": gpu.capability}


def _ran_with(library: Library, gpu: GpuKind) -> str | None:
    return library.trials.get(gpu.capability, Trial()).capabilities


def _supported(library: Library) -> list[int]:
    return [int(number) for number in library.features["compute_capabilities"]]


def _default(library: Library) -> list[int]:
    return [number for number in _supported(library) if number >= _LOWEST_BY_DEFAULT]


def _beyond_default(library: Library) -> list[int]:
    return [number for number in _supported(library) if number < _LOWEST_BY_DEFAULT]
