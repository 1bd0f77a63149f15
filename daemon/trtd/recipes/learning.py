"""From shapes that missed to a profile that near shapes will share. Pure."""

from collections.abc import Mapping

from msgspec import Struct

from trtd.config.profiles import LARGEST_AXIS, InputRanges, Profile, Range, Span
from trtd.errors import ModelError
from trtd.models.outline import Tensor
from trtd.recipes import shapes as resolving
from trtd.recipes.axes import Place, dynamic_places, terms
from trtd.recipes.recipe import fingerprint
from trtd.recipes.requests import Shapes, named_sizes
from trtd.recipes.shapes import Resolved
from trtd.store.names import LEARNED


class Learned(Struct, frozen=True):
    shapes: dict[str, Range]
    values: dict[str, Range] = {}
    # A piece goes by its first output here, which outlives a change of weights.
    piece: str | None = None

    @property
    def name(self) -> str:
        return LEARNED + fingerprint(self)[:12]

    @property
    def profile(self) -> Profile:
        names = self.shapes | self.values
        return Profile(
            inputs={n: InputRanges(self.shapes.get(n), self.values.get(n)) for n in names}
        )

    def fits(self, inputs: tuple[Tensor, ...]) -> bool:
        """A later version of the model may have other inputs."""
        try:
            return resolving.resolve(self.profile, inputs) == Resolved(self.shapes, self.values)
        except ModelError:
            return False


def bucket(size: int) -> Span:
    """The range (2^(k-1), 2^k] around a size, tuned for its top."""
    if size <= 0:
        return Span(size, size, size)
    top = 1 << (size - 1).bit_length()
    return Span(top // 2 + 1, *[min(top, LARGEST_AXIS)] * 2)


def learn(
    inputs: tuple[Tensor, ...],
    shapes: Shapes,
    values: Shapes,
    sums: Mapping[str, str],
    traced: Resolved | None,
) -> Resolved:
    """`sums` corrects mislabelled axes. Axes that a trace found constant, or tied, stay so."""
    named = named_sizes(inputs, shapes)
    traced = traced or Resolved({}, {})

    sizes = {place: _size(place, shapes, named) for place in dynamic_places(inputs)}
    seen = {
        p: traced.shapes[p.input].spans()[p.position] for p in sizes if p.input in traced.shapes
    }

    def span(place: Place) -> Span:
        size = sizes[place]
        # Rounded up apart, a sum and its parts would disagree at every bound.
        parts = [
            (int(term), Span(*[int(term)] * 3))
            if term.isdecimal()
            else (named.get(term, -1), bucket(named.get(term, -1)))
            for term in terms(sums.get(place.name or "", place.name))
        ]
        if parts and all(n >= 0 for n, _ in parts) and sum(n for n, _ in parts) == size:
            return Span(*map(sum, zip(*(part for _, part in parts), strict=True)))
        if place not in seen:
            return bucket(size)
        leaders = sorted((sizes[other], seen[other]) for other in seen if sizes[other] < size)
        followed = (_following(size, seen[place], *leader) for leader in leaders)
        return next(filter(None, followed), _around(size, seen[place]))

    spans = {(place.input, place.position): span(place) for place in sizes}
    ranges = {
        t.name: _range(
            [
                Span(axis, axis, axis) if isinstance(axis, int) else spans[t.name, position]
                for position, axis in enumerate(t.shape or ())
            ]
        )
        for t in inputs
        if dynamic_places([t])
    }
    value_ranges = {
        name: _range([*map(_around, values[name], limits.spans())])
        if len(values.get(name, ())) == len(limits.min)
        else limits
        for name, limits in traced.values.items()
    }
    return Resolved(ranges, value_ranges)


def _size(place: Place, shapes: Shapes, named: Mapping[str, int]) -> int:
    if place.input in shapes:
        return shapes[place.input][place.position]
    if place.name and place.name in named:
        return named[place.name]
    raise ModelError(f'Give the shape of its input "{place.input}" too.')


def _around(size: int, traced: Span) -> Span:
    return traced if traced.min == traced.max == size else bucket(size)


def _following(size: int, traced: Span, leader: int, leader_traced: Span) -> Span | None:
    """The range of an axis that has always been `factor * leader + offset`, if this one has."""
    if leader_traced.min == leader_traced.max:
        return None
    factor = (traced.max - traced.min) // (leader_traced.max - leader_traced.min)
    offset = size - factor * leader
    if factor < 1 or tuple(factor * n + offset for n in leader_traced) != traced:
        return None
    return Span(*(max(0, factor * n + offset) for n in bucket(leader)))


def _range(spans: list[Span]) -> Range:
    return Range(*zip(*spans, strict=True))
