"""Which accuracy check an entry must pass."""

from msgspec import Struct, structs

from trtd.base.precisions import PRECISIONS, Precision
from trtd.config.build import DEFAULT_SEARCH_SECONDS, BuildConfig, Verify
from trtd.config.profiles import Range
from trtd.models.results import SourceFile, SourceModel
from trtd.recipes.recipe import Recipe, fingerprint
from trtd.recipes.settings import precision_of

GATE_REVISION = 1


class Gate(Struct, frozen=True):
    """It is in no key: changing it builds nothing."""

    revision: int
    precision: Precision  # Decides the default tolerance.
    data: str | None = None
    min_cosine: float | None = None
    search_seconds: float = DEFAULT_SEARCH_SECONDS
    gpu: str | None = None  # The kind that the engine must run on. One plan may serve several.

    @property
    def without_gpu(self) -> "Gate":
        return structs.replace(self, gpu=None)

    @property
    def id(self) -> str:
        return fingerprint(self)[:16]


class Search(Struct, frozen=True):
    """All that decides which layers of a converted graph a search keeps in a higher precision."""

    gate: Gate
    shapes: dict[str, Range]
    values: dict[str, Range]
    keep_fp32: tuple[str, ...]
    kept_in_fallback: tuple[str, ...]
    repairs: tuple[str, ...]

    @property
    def id(self) -> str:
        return f"search-{fingerprint(self)[:16]}"


def gate_for(
    recipe: Recipe, model: SourceModel, build: BuildConfig, gpu: str | None
) -> tuple[Gate, SourceFile | None]:
    verify = build.verify or Verify()
    path = verify.data or (build.calibration.data if build.calibration else None)
    data = model.data[path] if path else None
    precisions = {recipe.settings.precision, precision_of(model.info)}
    lowest = next(precision for precision in reversed(PRECISIONS) if precision in precisions)
    min_cosine = verify.min_cosine
    if min_cosine is None and recipe.settings.weights_only:
        min_cosine = PRECISIONS[lowest].weights_only_cosine
    seconds = build.precision_search_timeout or DEFAULT_SEARCH_SECONDS
    digest = data.sha256 if data else None
    return Gate(GATE_REVISION, lowest, digest, min_cosine, seconds, gpu), data
