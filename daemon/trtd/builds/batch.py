"""Fits a profile to a model whose export fixed its batch, as it will be once that is freed."""

from dataclasses import replace

from msgspec import structs

from trtd.base.errors import ModelError, ProfileError
from trtd.config.build import BuildConfig
from trtd.config.layers import Layers
from trtd.models.discovery import ModelFile
from trtd.models.results import SourceModel
from trtd.recipes.passes import CORRECTED_IN
from trtd.runtime.protocol import BATCH_AXIS
from trtd.shapes.fit import Fit, fit_profile
from trtd.shapes.queries import Lookup, ShapeAnswer, ShapeQuery


class FreeBatchQuery(ShapeQuery, frozen=True):
    dynamic_batch: bool = False
    revision: int = 1  # Of the proof that its answer passed.


def fit_batch(
    found: ModelFile,
    model: SourceModel,
    layers: Layers,
    profile: str,
    build: BuildConfig,
    ask: Lookup,
    may_repair: bool,
) -> tuple[Fit | None, BuildConfig]:
    """Sets `dynamic_batch` where the batch is declared dynamic, and runs only once it is freed."""

    def ask_freed(query: ShapeQuery, model: SourceModel) -> ShapeAnswer | None:
        fields = structs.asdict(query)
        return ask(
            FreeBatchQuery(**fields, dynamic_batch=True, revision=CORRECTED_IN["batch"]), model
        )

    if not build.dynamic_batch and (static := _ignored_batch(model, layers, profile, build)):
        wanted = layers.profiles[profile].batch
        asked = f"the model's batch is fixed at {static}, and the profile asks for {wanted}"
        cure = f"Set batch = {static} there, or export the model with a dynamic batch."
        if not may_repair or build.dynamic_batch is False:
            raise ProfileError(f"{asked}. {cure}")

        def ask_or_fail(query: ShapeQuery, model: SourceModel) -> ShapeAnswer | None:
            if (answer := ask(query, model)) and answer.error and not answer.axes:
                raise ProfileError(f"{asked}, but {answer.error.rstrip('.')}. {cure}")
            return answer

        build = structs.replace(build, dynamic_batch=True)
        return fit_batch(found, model, layers, profile, build, ask_or_fail, may_repair)

    if build.dynamic_batch:
        if build.repair is False:
            raise ModelError("dynamic_batch is a repair, and repair is false. Remove one of them.")
        return fit_profile(found, _with_batch_axis(model), layers, profile, build, ask_freed), build

    frees = False

    def ask_either(query: ShapeQuery, model: SourceModel) -> ShapeAnswer | None:
        nonlocal frees
        answer = ask(query, model)
        if not answer or not _is_stuck(answer, model):
            return answer
        freed = ask_freed(query, model)
        frees = bool(freed and freed.axes and not _is_stuck(freed, model))
        return freed if frees or not freed else answer

    fit = fit_profile(found, model, layers, profile, build, ask_either if may_repair else ask)
    return fit, structs.replace(build, dynamic_batch=frees)


def _ignored_batch(
    model: SourceModel, layers: Layers, profile: str, build: BuildConfig
) -> int | None:
    """The batch that the export fixed, if the model's own sidecar asks for another."""
    own = layers.sidecar.profiles.get(profile)
    inputs = (each for each in model.info.inputs if each.name not in (build.fixed or ()))
    firsts = [each.shape[0] for each in inputs if each.shape]
    sizes = [size for size in firsts if isinstance(size, int)]
    if not own or not own.batch or own.batch != layers.profiles[profile].batch:
        return None
    return sizes[0] if sizes and sizes == firsts and set(own.batch) != {sizes[0]} else None


def _is_stuck(answer: ShapeAnswer, model: SourceModel) -> bool:
    """Whether the batch is declared dynamic, and was found to run at one size or at none."""
    first = next((tensor for tensor in model.info.inputs if tensor.shape), None)
    if not first or not first.shape or isinstance(first.shape[0], int):
        return False
    batch = next((axis for axis in answer.axes if (first.name, 0) in axis.places), None)
    if not batch:
        return bool(answer.error)
    return batch.span.min == batch.span.max and bool(batch.reason or answer.error)


def _with_batch_axis(model: SourceModel) -> SourceModel:
    """As `compiler/repair/batch.py` declares its inputs."""
    inputs = list(model.info.inputs)
    shaped = [(index, tensor.shape) for index, tensor in enumerate(inputs) if tensor.shape]
    for index, shape in shaped:
        is_alike = shape[0] == shaped[0][1][0] and (len(shape) > 1 or index == shaped[0][0])
        if is_alike and isinstance(shape[0], int):
            inputs[index] = structs.replace(inputs[index], shape=(BATCH_AXIS, *shape[1:]))
    return replace(model, info=structs.replace(model.info, inputs=tuple(inputs)))
