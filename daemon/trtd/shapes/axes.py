"""A model's dynamic axes, and the range that a profile gives each one.

TensorRT accepts most mistakes here in silence, so they are all caught before it sees them.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from trtd.base.errors import ModelError, ProfileError
from trtd.base.patterns import matches
from trtd.config.profiles import LARGEST_AXIS, Profile, Range, Span
from trtd.models.info import Axis, Tensor

T = TypeVar("T")


class DynamicAxis(NamedTuple):
    """One dynamic axis of one input."""

    input: str
    position: int
    name: str | None

    def __str__(self) -> str:
        axis = f'"{self.name}"' if self.name else self.position
        return f'axis {axis} of input "{self.input}"'


def dynamic_axes(inputs: Iterable[Tensor]) -> list[DynamicAxis]:
    return [
        DynamicAxis(tensor.name, position, axis)
        for tensor in inputs
        for position, axis in enumerate(tensor.shape or ())
        if not isinstance(axis, int)
    ]


def terms(name: str | None) -> list[str]:
    """The parts of an axis named by a sum; none for any other name."""
    return [term.strip() for term in name.split("+")] if name and "+" in name else []


def plain_names(names: Iterable[str | None]) -> list[str]:
    """The names, with each sum replaced by its parts, and without numbers."""
    parts = (part for name in names if name for part in terms(name) or [name])
    return list(dict.fromkeys(part for part in parts if not part.isdecimal()))


def total(spans: Iterable[Span]) -> Span:
    return Span(*map(sum, zip(*spans, strict=True)))


def lookup(table: Mapping[str, T], name: str) -> T | None:
    """An exact name beats a glob, and a longer glob beats a shorter, whatever their order."""
    if name in table:
        return table[name]
    globs = [key for key in table if matches(name, key)]
    return table[max(globs, key=lambda glob: (len(glob), glob))] if globs else None


def describe(shape: tuple[Axis, ...] | None) -> str:
    axes = ("?" if axis is None else str(axis) for axis in shape or ())
    return "unknown" if shape is None else f"[{', '.join(axes)}]"


class Axes:
    """TensorRT takes axes that share a name to be equal, so each name gets one range."""

    def __init__(self, profile: Profile, inputs: tuple[Tensor, ...]) -> None:
        self._profile = profile
        self._explicit: dict[str, Range] = {}
        for tensor in inputs:
            if (given := lookup(profile.inputs, tensor.name)) and given.shape:
                _check_fit(tensor, given.shape)
                self._explicit[tensor.name] = given.shape
        places = dynamic_axes(inputs)
        self._leading = {place.name for place in places if place.position == 0}
        self._set_by: dict[str, DynamicAxis] = {}
        self._worked_out: dict[str, Span | None] = {}  # Sums of sums would take exponential time.
        for place in places:
            if place.name and place.input in self._explicit:
                first = self._set_by.setdefault(place.name, place)
                if self.at(first) != self.at(place):
                    raise ProfileError(
                        f"{first} is {self.at(first)}, but {place} is {self.at(place)}. "
                        "Give an axis the same range wherever it appears."
                    )

    def at(self, place: DynamicAxis) -> Span | None:
        if place.input in self._explicit:
            return self._explicit[place.input].spans()[place.position]
        if place.name:
            return self.named(place.name)
        return self._profile.batch if place.position == 0 else None

    def named(self, name: str, trail: tuple[str, ...] = ()) -> Span | None:
        if name not in self._worked_out:
            self._worked_out[name] = self._work_out(name, trail)
        return self._worked_out[name]

    def _work_out(self, name: str, trail: tuple[str, ...]) -> Span | None:
        if name.isdecimal() and len(name) < 20:
            return Span(*[int(name)] * 3)
        if name in trail or len(trail) > 16:
            raise ProfileError(
                f'the sum that dims gives for "{name}" leads back to itself. '
                "Give one of its parts a range."
            )
        if name in self._set_by:
            return self.at(self._set_by[name])
        dims = self._profile.dims
        dim = dims.get(name, name) if terms(name) else lookup(dims, name)
        if isinstance(dim, str):
            parts = [self.named(term, (*trail, name)) for term in terms(dim) or [dim.strip()]]
            known = [part for part in parts if part]
            return total(known) if known == parts else None
        return dim or (self._profile.batch if name in self._leading else None)


def _check_fit(tensor: Tensor, given: Range) -> None:
    shape = tensor.shape or ()
    if len(given.min) != len(shape):
        raise ProfileError(
            f'input "{tensor.name}" has rank {len(shape)}, {describe(shape)}, but the profile '
            f"gives it rank {len(given.min)} ({given}). Give it {len(shape)} numbers."
        )
    for position, (axis, span) in enumerate(zip(shape, given.spans(), strict=True)):
        if isinstance(axis, int) and set(span) != {axis}:
            raise ProfileError(
                f'axis {position} of input "{tensor.name}" is fixed at {axis}, but the profile '
                f"gives it {span}. Use {axis}, or export the model with that axis dynamic."
            )


@dataclass(frozen=True)
class Resolved:
    shapes: dict[str, Range]
    values: dict[str, Range]


class Uncovered(ProfileError):
    def __init__(self, place: DynamicAxis) -> None:
        super().__init__(f"{place} is dynamic, and no profile covers it.")
        self.place = place


def resolve(
    profile: Profile, inputs: tuple[Tensor, ...], chosen: Mapping[tuple[str, int], Span] = {}
) -> Resolved:
    """`chosen` has ranges, by input and position, for axes that the profile leaves out."""
    spans = written_spans(profile, inputs)
    for place, span in spans.items():
        if not span and place[:2] not in chosen:
            raise Uncovered(place)
    by_position = {place[:2]: span or chosen[place[:2]] for place, span in spans.items()}
    return Resolved(shape_ranges(inputs, by_position), written_values(profile, inputs))


def shape_ranges(
    inputs: tuple[Tensor, ...], spans: Mapping[tuple[str, int], Span]
) -> dict[str, Range]:
    """Of the dynamic inputs. `spans` has each dynamic axis, by input and position."""
    return {
        t.name: Range.of(
            Span(axis, axis, axis) if isinstance(axis, int) else spans[t.name, position]
            for position, axis in enumerate(t.shape or ())
        )
        for t in inputs
        if dynamic_axes([t])
    }


def written_spans(profile: Profile, inputs: tuple[Tensor, ...]) -> dict[DynamicAxis, Span | None]:
    for tensor in inputs:
        if tensor.shape is None:
            raise ModelError(
                f'input "{tensor.name}" has no rank, which TensorRT needs. '
                "Export the model with a shape for every input."
            )
    axes = Axes(profile, inputs)
    spans = {place: axes.at(place) for place in dynamic_axes(inputs)}
    return {place: span and _checked(span, str(place)) for place, span in spans.items()}


def written_values(profile: Profile, inputs: tuple[Tensor, ...]) -> dict[str, Range]:
    return {
        tensor.name: _values(tensor, given.values)
        for tensor in inputs
        if (given := lookup(profile.inputs, tensor.name)) and given.values
    }


def _checked(span: Span, subject: str, lowest: int = 0) -> Span:
    if not span.min <= span.opt <= span.max:
        fault = "min above max" if span.min > span.max else "opt outside min and max"
        raise ProfileError(f"{subject} has {fault}: {span}. Order them so that min <= opt <= max.")
    if span.min < lowest or span.max > LARGEST_AXIS:
        raise ProfileError(f"{subject} is {span}. Keep it between {lowest} and {LARGEST_AXIS}.")
    return span


def _values(tensor: Tensor, values: Range) -> Range:
    shape = tensor.shape or (1,)
    if not tensor.dtype.startswith(("int", "bool")) or shape != (len(values.min),):
        raise ProfileError(
            f'input "{tensor.name}" is {tensor.dtype} {describe(tensor.shape)}, but is given '
            f"{len(values.min)} values. Give values to shape tensors only, one for each element."
        )
    for position, span in enumerate(values.spans()):
        _checked(span, f'value {position} of input "{tensor.name}"', -LARGEST_AXIS)
    return values
