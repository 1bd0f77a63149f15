"""Classic TensorRT 10 and 11: times kernels on the GPU, and ties the plan to that kind of GPU."""

from msgspec import structs

from trtd.backends.base import Backend, require_feature, too_old_for
from trtd.backends.readings import GpuKind, Library, version_numbers
from trtd.base.errors import ModelError
from trtd.base.precisions import Precision
from trtd.config.build import BuildConfig
from trtd.recipes.recipe import Recipe
from trtd.recipes.settings import Settings

OLDEST_MAJOR = 10
_WITHOUT_VOLTA = (10, 5)
_LEAST_BLOCK = 64
_VOLTA, _TURING, _AMPERE = 70, 75, 80


class TensorRt(Backend):
    name = "tensorrt"
    times_tactics = True
    honours = frozenset(
        {
            "workspace",
            "optimization_level",
            "tf32",
            "sparse_weights",
            "tactic_sources",
            "hardware_compatibility",
            "version_compatible",
        }
    )

    def library_problem(self, library: Library) -> str | None:
        if library.release[0] < OLDEST_MAJOR:
            return f"TensorRT {library.version} is too old. Install TensorRT 10 or 11."
        return None

    def without_gpu(self) -> str | None:
        return (
            "Classic TensorRT builds on a GPU, and none was found. Install the NVIDIA driver "
            '(on Jetson, PyCUDA), or set backend = "tensorrt-rtx", which needs no GPU to build.'
        )

    def incompatibility(self, library: Library, gpu: GpuKind) -> str | None:
        if gpu.capability < (_TURING if library.release >= _WITHOUT_VOLTA else _VOLTA):
            older = "Install TensorRT 10.4, or set" if gpu.capability >= _VOLTA else "Set"
            return (
                f"TensorRT {library.version} cannot run on {gpu} (compute capability "
                f'{gpu.capability / 10}). {older} backend = "onnxruntime" to serve from the CPU.'
            )
        return super().incompatibility(library, gpu)

    def adapted(self, settings: Settings, build: BuildConfig) -> tuple[Settings, list[str]]:
        """It documents weights alone only in int4, and that only in blocks of 64 or 128."""
        if settings.precision == "int4":
            return structs.replace(settings, least_block=_LEAST_BLOCK), []
        if not settings.weights_only:
            return settings, []
        rest = settings.fallback_precision or "fp32"
        note = (
            f"classic TensorRT has no {settings.precision} with weights_only, so the engine is in "
            f'{rest}. For a smaller one, use precision = "int4", or calibrate {settings.precision}'
        )
        plain = structs.replace(settings, weights_only=False, fallback_precision=None)
        return structs.replace(plain, precision=rest), [note]

    def review(self, settings: Settings, library: Library, gpu: GpuKind | None) -> list[str]:
        require_feature(library, "tactic_sources", [name[1:] for name in settings.tactic_sources])
        require_feature(library, "hardware_compatibility", [settings.hardware_compatibility])
        if settings.hardware_compatibility == "ampere_plus" and gpu and gpu.capability < _AMPERE:
            raise ModelError(
                f'hardware_compatibility "ampere_plus" cannot be built on {gpu}, which is older '
                "than Ampere. Remove the setting."
            )
        return super().review(settings, library, gpu)

    def why_lacking(
        self, precision: Precision, settings: Settings, library: Library, gpu: GpuKind | None
    ) -> str | None:
        if gpu and (why := too_old_for(precision, gpu.capability, f"{gpu} has")):
            return why
        if settings.hardware_compatibility != "ampere_plus":
            return None
        holder = 'hardware_compatibility "ampere_plus" includes'
        return too_old_for(precision, _AMPERE, holder, "Remove that, or choose another precision")

    def host_facts(
        self, settings: Settings, library: Library, gpu: GpuKind | None
    ) -> dict[str, str | int]:
        facts: dict[str, str | int | None] = {"os": library.system, "cpu": library.machine}
        if gpu and settings.hardware_compatibility != "ampere_plus":
            facts["capability"] = gpu.capability
        if gpu and settings.hardware_compatibility == "none":
            facts |= {"gpu": gpu.name, "mig": gpu.mig, "multiprocessors": gpu.multiprocessors}
        return {name: fact for name, fact in facts.items() if fact is not None}

    def can_load(self, recipe: Recipe, library: Library, gpu: GpuKind | None) -> bool:
        if gpu is None:
            return False
        if recipe.settings.hardware_compatibility == "ampere_plus" and gpu.capability < _AMPERE:
            return False
        return super().can_load(_carried_to(library.version, recipe), library, gpu)

    def satisfies(self, built: Recipe, wanted: Recipe) -> bool:
        return _carried_to(wanted.library, built) == wanted


def _carried_to(version: str, recipe: Recipe) -> Recipe:
    """A version-compatible plan also belongs to later releases, each of which load-tests it."""
    old, new = version_numbers(recipe.library), version_numbers(version)
    if recipe.settings.version_compatible and old <= new:
        return structs.replace(recipe, library=version)
    return recipe
