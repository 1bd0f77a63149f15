"""What is asked of the child that analyses a graph's shapes, and what it answers."""

from collections.abc import Callable
from typing import Literal, Self

from msgspec import Struct, structs

from trtd.base.modes import Intervals
from trtd.config.build import BuildConfig
from trtd.config.layers import DEFAULT_BATCH
from trtd.config.profiles import Constant, Profile, Range, Span
from trtd.models.info import Tensor
from trtd.models.results import SourceModel
from trtd.recipes.recipe import Recipe, fingerprint
from trtd.shapes.axes import Axes, dynamic_axes

# Of the rules in `compiler/shapes/`. A stored choice is made again only by `trtd rebuild`.
RULES_REVISION = 1


class AxisQuery(Struct, frozen=True):
    input: str
    position: int
    name: str | None
    span: Span | None  # If it is written.
    sum: str | None


class ShapeQuery(Struct, frozen=True):
    """Its id names the stored answer. No version is in it, so an upgrade changes no range."""

    model: str
    external: dict[str, str]
    axes: tuple[AxisQuery, ...]
    values: dict[str, Range] = {}
    fixed: dict[str, Constant] = {}
    facts: dict[str, dict[str, int]] = {}
    data: str | None = None
    encoder: str | None = None
    served: Recipe | None = None  # Of the engine in service. It is no part of the id.

    @property
    def id(self) -> str:
        return fingerprint(structs.replace(self, served=None))[:32]

    def of_served(self) -> Self | None:
        """The same question, about the version in service."""
        if not (served := self.served):
            return None
        return structs.replace(self, model=served.model, external=served.external)


class InputsQuery(ShapeQuery, frozen=True):
    """What the values of the inputs decide."""

    about: Literal["modes", "sizes"] | None = None
    integers: tuple[str, ...] = ()  # The float inputs that the plan takes as integers.


class Mode(Struct, frozen=True):
    fixed: dict[str, Constant]
    takes: dict[str, Intervals]  # For each input that picks it.


class ChosenAxis(Struct, frozen=True):
    name: str
    places: tuple[tuple[str, int], ...]
    span: Span
    reason: str  # Empty if the range is written.


class ShapeAnswer(Struct, frozen=True):
    axes: tuple[ChosenAxis, ...] = ()  # With an error, a range that does run, if one was found.
    notes: tuple[str, ...] = ()
    error: str | None = None
    switches: tuple[str, ...] = ()  # Inputs that choose a branch.
    format: int = 1
    modes: tuple[Mode, ...] = ()
    values: dict[str, Range] = {}  # Chosen, for inputs that hold sizes.
    rules: int = 0  # Their revision.
    # The only float initializers whose values it depends on, if that is known.
    weights_read: tuple[str, ...] | None = None
    outline: str | None = None  # Of the model, with those. Any with the same has this answer.

    @property
    def spans(self) -> dict[tuple[str, int], Span]:
        return {place: axis.span for axis in self.axes for place in axis.places}


# None while the answer is being worked out.
Lookup = Callable[[ShapeQuery, SourceModel], ShapeAnswer | None]


def in_view_of(served: Recipe | None, ask: Lookup) -> Lookup:
    return lambda query, model: ask(structs.replace(query, served=served), model)


def is_outdated(answer: ShapeAnswer) -> bool:
    return answer.rules < RULES_REVISION and any(axis.reason for axis in answer.axes)


def still_holds(earlier: ShapeAnswer, query: ShapeQuery) -> bool:
    """Whether a version with the outline of the one in service would get that one's answer again.

    A wider range may have been written for it since, which a new choice tries to cover.
    """
    served = query.served.shapes if query.served else {}
    covers = all(
        span.max >= size
        for (name, position), span in earlier.spans.items()
        if name in served
        for size in served[name].max[position : position + 1]
    )
    return covers and bool(earlier.outline) and earlier.rules == RULES_REVISION


def with_stored_batch(query: ShapeQuery, answer: ShapeAnswer) -> ShapeAnswer:
    """An engine with the default batch may be from before choices were stored. It keeps that."""
    served = query.served
    if not served or (served.model, served.external) != (query.model, query.external) or query.data:
        return answer
    for axis in query.axes:
        given, chosen = served.shapes.get(axis.input), answer.spans.get((axis.input, 0))
        is_default = (
            given and given.spans()[0] == DEFAULT_BATCH and not (axis.position or axis.span)
        )
        if not is_default or not chosen or chosen.min > 1 or chosen.max < DEFAULT_BATCH.max:
            return answer
    kept = (structs.replace(a, span=DEFAULT_BATCH, reason="the default batch") for a in answer.axes)
    return structs.replace(answer, axes=tuple(kept), rules=0)


def axis_queries(profile: Profile, inputs: tuple[Tensor, ...]) -> tuple[AxisQuery, ...]:
    axes = Axes(profile, inputs)
    sums = {n: d for n, d in profile.dims.items() if isinstance(d, str)}
    return tuple(
        AxisQuery(*place, axes.at(place), sums.get(place.name or ""))
        for place in dynamic_axes(inputs)
    )


def modes_query(model: SourceModel, fixed: dict[str, Constant]) -> InputsQuery:
    return InputsQuery(model.graph.sha256, {}, (), fixed=fixed, about="modes")


def query_for(
    model: SourceModel, axes: tuple[AxisQuery, ...], values: dict[str, Range], build: BuildConfig
) -> ShapeQuery:
    external = {location: file.sha256 for location, file in model.external.items()}
    common = (model.graph.sha256, external, axes, values, build.fixed or {})
    if all(axis.span for axis in axes) or not model.hints.facts:
        return ShapeQuery(*common)
    data = next((model.data[path].sha256 for path in reversed(build.data_files())), None)
    encoder = model.encoder.sha256 if model.encoder else None
    return ShapeQuery(*common, model.hints.facts, data, encoder)
