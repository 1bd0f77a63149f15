"""Shapes that a client asks for: whether they are possible, and the profile learned of them."""

import math
from collections.abc import Mapping, Sequence

from msgspec import Struct

from trtd.base.errors import ModelError, did_you_mean, quoted
from trtd.base.names import LEARNED
from trtd.config.profiles import LARGEST_AXIS, InputRanges, Profile, Range, Span
from trtd.models.info import Tensor
from trtd.recipes.recipe import fingerprint
from trtd.shapes.axes import (
    DynamicAxis,
    Resolved,
    describe,
    dynamic_axes,
    resolve,
    shape_ranges,
    terms,
    total,
)

Shapes = Mapping[str, Sequence[int]]


def covers(ranges: Mapping[str, Range], given: Shapes) -> bool:
    return all(
        len(given[name]) == len(limits.min)
        and all(s.min <= n <= s.max for n, s in zip(given[name], limits.spans(), strict=True))
        for name, limits in ranges.items()
        if name in given
    )


def check(inputs: tuple[Tensor, ...], shapes: Shapes, values: Shapes) -> None:
    """Refuse shapes that contradict the model, and inputs that it lacks."""
    declared = {tensor.name: tensor.shape for tensor in inputs}
    for name in (*shapes, *values):
        if name not in declared:
            hint = did_you_mean(name, declared)
            raise ModelError(f'It has no input "{name}".{hint} Its inputs: {quoted(declared)}.')
    for name, shape in shapes.items():
        axes = declared[name] or ()
        if len(shape) != len(axes) or not all(
            size == axis if isinstance(axis, int) else 0 <= size <= LARGEST_AXIS
            for size, axis in zip(shape, axes, strict=True)
        ):
            raise ModelError(f'Its input "{name}" is {describe(declared[name])}, not {[*shape]}.')
    named_sizes(inputs, shapes)


def elements(shapes: Shapes, values: Shapes) -> int:
    """A shape tensor counts as the tensor that it describes."""
    described = (math.prod(max(1, abs(n)) for n in numbers) for numbers in values.values())
    return sum(map(math.prod, shapes.values())) + sum(described)


def named_sizes(inputs: tuple[Tensor, ...], shapes: Shapes) -> dict[str, int]:
    first: dict[str, tuple[DynamicAxis, int]] = {}
    for place in dynamic_axes(inputs):
        if place.name and place.input in shapes:
            size = shapes[place.input][place.position]
            other, other_size = first.setdefault(place.name, (place, size))
            if size != other_size:
                raise ModelError(f"Its {other} is {other_size}, so {place} cannot be {size}.")
    return {name: size for name, (_, size) in first.items()}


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
            return resolve(self.profile, inputs) == Resolved(self.shapes, self.values)
        except ModelError:
            return False


def bucket(size: int) -> Span:
    """The range (2^(k-1), 2^k] around a size, tuned for its top."""
    if size <= 0:
        return Span(size, size, size)
    top = 1 << (size - 1).bit_length()
    most = min(top, LARGEST_AXIS)
    return Span(top // 2 + 1, most, most)


def learn(
    inputs: tuple[Tensor, ...],
    shapes: Shapes,
    values: Shapes,
    sums: Mapping[str, str],
    traced: Resolved,
) -> Resolved:
    """`sums` corrects mislabelled axes. Axes that a trace found constant, or tied, stay so."""
    spans = _spans(inputs, shapes, sums, traced.shapes)
    value_ranges = {
        name: _value_range(values.get(name, ()), limits) for name, limits in traced.values.items()
    }
    return Resolved(shape_ranges(inputs, spans), value_ranges)


def _spans(
    inputs: tuple[Tensor, ...], shapes: Shapes, sums: Mapping[str, str], traced: Mapping[str, Range]
) -> dict[tuple[str, int], Span]:
    named = named_sizes(inputs, shapes)
    sizes = {place: _size(place, shapes, named) for place in dynamic_axes(inputs)}
    seen = {p: traced[p.input].spans()[p.position] for p in sizes if p.input in traced}
    leaders = sorted((sizes[place], span) for place, span in seen.items())
    spans = {}
    for place, size in sizes.items():
        if summed := _summed(size, terms(sums.get(place.name or "", place.name)), named):
            spans[place[:2]] = summed
        elif place in seen:
            followed = (_following(size, seen[place], *leader) for leader in leaders)
            spans[place[:2]] = next(filter(None, followed), _around(size, seen[place]))
        else:
            spans[place[:2]] = bucket(size)
    return spans


def _summed(size: int, parts: list[str], named: Mapping[str, int]) -> Span | None:
    """Rounded up apart, a sum and its parts would disagree at every bound."""
    constant = sum(int(part) for part in parts if part.isdecimal())
    names = [part for part in parts if not part.isdecimal()]
    if not parts or any(name not in named for name in names):
        return None
    if constant + sum(named[name] for name in names) != size:
        return None
    return total([Span(constant, constant, constant), *(bucket(named[name]) for name in names)])


def _size(place: DynamicAxis, shapes: Shapes, named: Mapping[str, int]) -> int:
    if place.input in shapes:
        return shapes[place.input][place.position]
    if place.name and place.name in named:
        return named[place.name]
    raise ModelError(f'Give the shape of its input "{place.input}" too.')


def _around(size: int, traced: Span) -> Span:
    return traced if traced.min == traced.max == size else bucket(size)


def _following(size: int, traced: Span, leader: int, leader_traced: Span) -> Span | None:
    """The range of an axis that has always been `factor * leader + offset`, if this one has."""
    if leader >= size or leader_traced.min == leader_traced.max:
        return None
    factor = (traced.max - traced.min) // (leader_traced.max - leader_traced.min)
    offset = size - factor * leader
    if factor < 1 or tuple(factor * n + offset for n in leader_traced) != traced:
        return None
    return Span(*(max(0, factor * n + offset) for n in bucket(leader)))


def _value_range(numbers: Sequence[int], traced: Range) -> Range:
    if len(numbers) != len(traced.min):
        return traced
    return Range.of(map(_around, numbers, traced.spans()))
