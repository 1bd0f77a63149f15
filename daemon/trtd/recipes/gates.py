"""Which accuracy check an entry must pass."""

from collections.abc import Mapping

import msgspec
from msgspec import Struct, structs

from trtd.base.accuracy import DEFAULT_MAX_SAMPLES, Criteria
from trtd.base.precisions import PRECISIONS, Precision
from trtd.config.build import DEFAULT_SEARCH_SECONDS, BuildConfig, Verify
from trtd.config.profiles import Range
from trtd.models.info import ModelInfo
from trtd.models.results import SourceFile, SourceModel
from trtd.recipes.recipe import Recipe, fingerprint
from trtd.recipes.settings import precision_of

GATE_REVISION = 2
_PLAIN_REVISION = 1  # For a graph that is built as it came, and has no samples.
_COUNTS = ("vocab_size", "num_labels", "num_classes")


class Gate(Struct, frozen=True):
    """It is in no key: changing it builds nothing."""

    revision: int
    precision: Precision
    data: str | None = None
    min_cosine: float | None = None
    search_seconds: float = DEFAULT_SEARCH_SECONDS
    gpu: str | None = None  # The kind that the engine must run on. One plan may serve several.
    min_agreement: float | None = None
    max_samples: int = DEFAULT_MAX_SAMPLES
    classes: tuple[int, ...] = ()
    is_fitted: bool = False

    @property
    def criteria(self) -> Criteria:
        return msgspec.convert(self, Criteria, from_attributes=True)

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


def lowest_precision(recipe: Recipe, info: ModelInfo, rest_in_fp32: bool = False) -> Precision:
    """A model may have come in a lower one than it is converted to."""
    precisions = {recipe.settings.precision, precision_of(info)}
    if not rest_in_fp32:
        precisions.add(recipe.settings.fallback_precision or "fp32")
    return next(precision for precision in reversed(PRECISIONS) if precision in precisions)


def gate_for(
    recipe: Recipe, model: SourceModel, build: BuildConfig, gpu: str | None
) -> tuple[Gate, SourceFile | None]:
    verify = build.verify or Verify()
    path = verify.data or (build.calibration.data if build.calibration else None)
    data = model.data[path] if path else None
    lowest = lowest_precision(recipe, model.info)
    min_cosine = verify.min_cosine
    if min_cosine is None and recipe.settings.weights_only:
        min_cosine = PRECISIONS[lowest].weights_only_cosine
    seconds = build.precision_search_timeout or DEFAULT_SEARCH_SECONDS
    digest = data.sha256 if data else None
    gate = Gate(_PLAIN_REVISION, lowest, digest, min_cosine, seconds, gpu, verify.min_agreement)
    if not (recipe.converters or data):
        return gate, None
    own = PRECISIONS[recipe.settings.precision]
    fits = own.is_quantised and not own.needs_calibration
    return structs.replace(
        gate,
        revision=GATE_REVISION,
        max_samples=verify.max_samples or DEFAULT_MAX_SAMPLES,
        classes=_classes(model.hints.facts.get("config.json", {})),
        is_fitted=fits and digest == recipe.settings.calibration_data,
    ), data


def _classes(facts: Mapping[str, int]) -> tuple[int, ...]:
    counts = {count for key, count in facts.items() if key.endswith(_COUNTS)}
    labels = (index + 1 for key, index in facts.items() if key.startswith("label2id."))
    return tuple(sorted({*counts, max(labels, default=0)} - {0}))
