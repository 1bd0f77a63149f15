"""Fits a profile to a model some of whose inputs hold sizes, which a plan needs ranges for."""

import math
from collections.abc import Callable
from dataclasses import replace

from msgspec import structs

from trtd.base.errors import ModelError, SidecarError, did_you_mean
from trtd.config.build import BuildConfig
from trtd.config.layers import Layers
from trtd.config.profiles import Profile
from trtd.models.info import Tensor
from trtd.models.results import SourceModel
from trtd.shapes.axes import Resolved, describe, dynamic_axes, written_spans, written_values
from trtd.shapes.fit import Fit
from trtd.shapes.queries import InputsQuery, Lookup, axis_queries, query_for

_MOST_ELEMENTS = 8

Fitted = tuple[Fit | None, BuildConfig]


def integer_inputs(
    layers: Layers, build: BuildConfig, inputs: tuple[Tensor, ...]
) -> tuple[str, ...]:
    """A name that the model lacks is an error in its sidecar, and is skipped anywhere else."""
    declared, names = {tensor.name: tensor for tensor in inputs}, set(build.integer_inputs or ())
    for name in sorted(names.intersection(layers.sidecar.build.integer_inputs or ()) - {*declared}):
        hint = did_you_mean(name, declared)
        raise SidecarError(f'integer_inputs: the model has no input "{name}".{hint}')
    named = [t for t in inputs if t.name in names and t.name not in (build.fixed or ())]
    for tensor in named:
        if not _is_small(tensor):
            raise ModelError(
                f'integer_inputs: input "{tensor.name}" is {describe(tensor.shape)}, and one that '
                f"holds sizes has a fixed length of at most {_MOST_ELEMENTS}. Remove it."
            )
    return tuple(tensor.name for tensor in named if "float" in tensor.dtype)


def fit_sizes(
    model: SourceModel,
    layers: Layers,
    profile: str,
    build: BuildConfig,
    ask: Lookup,
    needs_values: bool,
    fit_with: Callable[[SourceModel, Lookup], Fitted],
) -> Fitted:
    """`fit_with` fits the axes. Where values are chosen, one answer holds both."""
    integers = build.integer_inputs or ()
    retyped = tuple(
        structs.replace(t, dtype="int64") if t.name in integers else t for t in model.info.inputs
    )
    model = replace(model, info=structs.replace(model.info, inputs=retyped)) if integers else model
    inputs = tuple(tensor for tensor in retyped if tensor.name not in (build.fixed or ()))
    names = {t.name for t in inputs if t.dtype in ("int32", "int64") and _is_small(t)}
    may_choose = build.auto_shapes is not False and not (build.partition or build.dynamic_batch)
    if not (needs_values and may_choose and names):
        return fit_with(model, ask)
    written = Profile() if layers.profiles_from == "nowhere" else layers.profiles[profile]
    written_spans(written, inputs)  # It refuses what could not be analysed.
    if names <= (values := written_values(written, inputs)).keys():
        return fit_with(model, ask)
    query = query_for(model, axis_queries(written, inputs), values, build)
    answer = ask(InputsQuery(**structs.asdict(query), about="sizes", integers=integers), model)
    if not answer:
        return None, build
    if not answer.values:
        return fit_with(model, ask)
    fit, build = fit_with(model, lambda *_: answer)
    assert fit
    resolved = Resolved(fit.resolved.shapes, fit.resolved.values | answer.values)
    notes = tuple(dict.fromkeys((*fit.notes, *answer.notes)))
    return replace(fit, resolved=resolved, notes=notes), build


def _is_small(tensor: Tensor) -> bool:
    if tensor.shape is None or len(tensor.shape) > 1 or dynamic_axes([tensor]):
        return False
    return 0 < math.prod(size for size in tensor.shape if isinstance(size, int)) <= _MOST_ELEMENTS
