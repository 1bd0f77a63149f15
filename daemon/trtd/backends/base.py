"""The questions that every backend answers for itself."""

from abc import ABC, abstractmethod
from typing import ClassVar

from trtd.backends.readings import GpuKind, Library
from trtd.base.errors import ModelError, quoted
from trtd.base.precisions import PRECISIONS, Precision
from trtd.config.build import BuildConfig
from trtd.recipes.recipe import Recipe
from trtd.recipes.settings import Settings

HEADER_BYTES = 40
# The oldest driver for each major version of CUDA.
_DRIVERS = {12: 525, 13: 580}
# A recipe no longer says which of the two keys was used.
_AS_WRITTEN = {"optimization_level": "tune or optimization_level"}


class Backend(ABC):
    name: ClassVar[str]
    kind: ClassVar[str] = "plan"
    main: ClassVar[str] = "model.engine"

    uses_gpu: ClassVar[bool] = True  # Its engines run on a GPU.
    loads_plugins: ClassVar[bool] = True
    parses_everything: ClassVar[bool] = False  # Whatever a partitioned model's CPU pieces can run.
    times_tactics: ClassVar[bool] = False  # Its builds need a GPU, and keep a timing cache.
    compiles_on_load: ClassVar[bool] = False  # So loading proves little, and fills a runtime cache.

    # A builder setting that is in neither set is refused.
    honours: ClassVar[frozenset[str]] = frozenset()
    ignores: ClassVar[frozenset[str]] = frozenset()

    auto_notes: ClassVar[tuple[str, ...]] = ()

    def library_problem(self, library: Library) -> str | None:
        return None

    def without_gpu(self) -> str | None:
        """Why it cannot build on a host that has no GPU."""
        return None

    def incompatibility(self, library: Library, gpu: GpuKind) -> str | None:
        """Why this install cannot run engines on the GPU, and the cure."""
        if library.cuda and library.driver_cuda and library.driver_cuda < library.cuda * 1000:
            return _driver_too_old(library, library.cuda, library.driver_cuda)
        return None

    def cannot_check(self, library: Library) -> str | None:
        if "numpy" in library.features.get("missing_packages", ()):
            return (
                "Every engine is run before it is published, and that needs NumPy. "
                f"Run `{library.python} -m pip install numpy`."
            )
        return None

    def trial_recipes(self, library: Library, gpu: GpuKind) -> list[dict[str, str | int]]:
        """The host facts to try in turn, if only the GPU itself can tell whether it is served."""
        return []

    def adapted(self, settings: Settings, build: BuildConfig) -> tuple[Settings, list[str]]:
        """With forms of quantisation that it has in place of others, and a note for each."""
        return settings, []

    def review(self, settings: Settings, library: Library, gpu: GpuKind | None) -> list[str]:
        """Refuse by name what cannot be honoured, and return notes on what has no effect."""
        for key, precision in settings.precisions().items():
            if why := self.why_lacking(precision, settings, library, gpu):
                raise ModelError(f'{key} "{precision}" {why}')
        changed = settings.for_builder()
        if refused := [name for name in changed if name not in self.honours | self.ignores]:
            raise ModelError(
                f"the {self.name} backend has no setting {quoted(refused)}. "
                "Remove it, or move it to [targets.NAME.build] of a target that has it."
            )
        ignored = (_AS_WRITTEN.get(name, name) for name in changed if name in self.ignores)
        return [f"{name} has no effect on {self.name}" for name in ignored]

    @abstractmethod
    def why_lacking(
        self, precision: Precision, settings: Settings, library: Library, gpu: GpuKind | None
    ) -> str | None:
        """Why no engine for this target can have the precision, and the cure. Follows its name."""

    @abstractmethod
    def host_facts(
        self, settings: Settings, library: Library, gpu: GpuKind | None
    ) -> dict[str, str | int]:
        """Whatever of the host an engine built with these settings depends on."""

    def can_load(self, recipe: Recipe, library: Library, gpu: GpuKind | None) -> bool:
        here = (self.name, library.version, library.cuda)
        built = (recipe.backend, recipe.library, recipe.cuda)
        return built == here and recipe.host == self.host_facts(recipe.settings, library, gpu)

    def builds_without_gpu(self, recipe: Recipe) -> bool:
        return not self.times_tactics

    def satisfies(self, built: Recipe, wanted: Recipe) -> bool:
        return built == wanted

    def header_fault(self, header: bytes, size: int, recipe: Recipe) -> str | None:
        """What the first bytes of a fresh engine show to be wrong with it."""
        return None


def _driver_too_old(library: Library, needed: int, driver_cuda: int) -> str:
    major, minor = driver_cuda // 1000, driver_cuda % 1000 // 10
    upgrade = f"the driver to {_DRIVERS[needed]} or later" if needed in _DRIVERS else "the driver"
    cure = f"Upgrade {upgrade}"
    if major in _DRIVERS:
        # The wheels for each CUDA overwrite each other's files, so an installed one may be hidden.
        package = f"{library.backend}-cu{major}=={library.version}"
        cure = (
            f"Run `{library.python} -m pip install --force-reinstall {package}`, "
            f"or upgrade {upgrade}"
        )
    return (
        f"This {library.backend} is built for CUDA {needed}, and the NVIDIA driver runs only "
        f"CUDA {major}.{minor}. {cure}."
    )


def too_old_for(precision: Precision, capability: int, holder: str, cure: str = "") -> str | None:
    if capability >= (least := PRECISIONS[precision].least_capability):
        return None
    return (
        f"needs a GPU of compute capability {least / 10} or later, and {holder} "
        f"{capability / 10} (SM{capability}). {cure or 'Choose another precision'}."
    )


def require_feature(library: Library, setting: str, values: list[str]) -> None:
    offered = library.features.get(setting, ())
    if lacking := [value for value in values if value not in offered]:
        raise ModelError(
            f"{setting}: {library.backend} {library.version} has no {quoted(lacking)}. "
            f"Choose from {quoted(offered)}."
        )
