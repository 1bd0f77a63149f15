"""A profile as written: every way to give a range of shapes."""

import math
import re
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

from msgspec import Struct

from trtd.base.errors import did_you_mean
from trtd.base.precisions import Precision
from trtd.config.decoder import Parse

BOUNDS = ("min", "opt", "max")
LARGEST_AXIS = 2**31 - 1

Constant = bool | int | float | tuple[bool | int | float, ...]


class Span(NamedTuple):
    """The range of one axis."""

    min: int
    opt: int
    max: int

    def __str__(self) -> str:
        return str(list(self))


class Range(Struct, frozen=True):
    """The range of a whole input's shape, or of a shape tensor's values."""

    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]

    @classmethod
    def of(cls, spans: Iterable[Span]) -> "Range":
        return cls(*zip(*spans, strict=True))

    def spans(self) -> list[Span]:
        return [Span(*axis) for axis in zip(self.min, self.opt, self.max, strict=True)]

    def __str__(self) -> str:
        bounds = ["x".join(map(str, bound)) for bound in (self.min, self.opt, self.max)]
        return bounds[0] if self.min == self.max else " / ".join(bounds)


class InputRanges(Struct, frozen=True):
    shape: Range | None = None
    values: Range | None = None


def parse_numbers(value: object) -> tuple[int, ...]:
    if isinstance(value, str) and re.match(r"[^:]*[A-Za-z_][^:]*:", value[:500]):
        raise ValueError(
            f'"{value}" is trtexec\'s form, which names the inputs. '
            'Give each input a line of its own, like inputs.x = "1x3"'
        )
    items = value if isinstance(value, list) else re.split(r"[xX,\u00d7]", str(value).strip("[]()"))
    words = [str(item).strip() for item in items]
    if not all(re.fullmatch(r"-?\d{1,19}", word) for word in words):
        raise ValueError(f'"{value}" is not a list of whole numbers, like "1x3x224x224" or [1, 3]')
    return tuple(map(int, words))


def parse_span(value: object) -> Span:
    numbers = parse_numbers(_bounds(value) if isinstance(value, dict) else value)
    if len(numbers) not in (1, 3):
        raise ValueError(f"{value} is neither one number nor [min, opt, max]")
    return Span(*numbers * (3 // len(numbers)))


def parse_dim(value: object) -> Span | str:
    """A range, or a sum of other axes such as "past + sequence"."""
    is_sum = isinstance(value, str) and re.search(r"[^\W\dxX]|\+", value)
    return str(value) if is_sum else parse_span(value)


def parse_input(value: object) -> InputRanges:
    if not isinstance(value, dict) or "values" not in value:
        return InputRanges(shape=parse_range(value))
    shape = {key: item for key, item in value.items() if key != "values"}
    return InputRanges(parse_range(shape) if shape else None, parse_range(value["values"]))


def parse_range(value: object) -> Range:
    written = _bounds(value) if isinstance(value, dict) else [value] * 3
    bounds = [parse_numbers(bound) for bound in written]
    if len({len(bound) for bound in bounds}) > 1:
        ranks = ", ".join(str(len(bound)) for bound in bounds)
        raise ValueError(f"min, opt and max have different ranks ({ranks}). Give each every axis")
    return Range(*bounds)


def _bounds(table: dict[str, object]) -> list[object]:
    for key in table:
        if key not in BOUNDS:
            hint = did_you_mean(key, [*BOUNDS, "values"]) or " Quote a name that has dots in it"
            raise ValueError(f'unknown key "{key}".{hint}')
    if missing := [key for key in BOUNDS if key not in table]:
        raise ValueError(f'"{missing[0]}" is missing. Give min, opt and max')
    return [table[key] for key in BOUNDS]


def parse_constant(value: object) -> Constant:
    items: list[Any] = value if isinstance(value, list) else [value]
    if not items or not all(isinstance(n, int | float) and math.isfinite(n) for n in items):
        raise ValueError("it must be true, false, a number or a list of them, without quotes")
    return tuple(items) if isinstance(value, list) else items[0]


Fixed = dict[str, Annotated[Constant, Parse(parse_constant)]]


class Profile(Struct, frozen=True):
    batch: Annotated[Span, Parse(parse_span)] | None = None
    """The range of every dynamic first axis."""
    dims: dict[str, Annotated[Span | str, Parse(parse_dim)]] = {}
    """Ranges or sums, by axis name or glob. They override `batch`."""
    inputs: dict[str, Annotated[InputRanges, Parse(parse_input)]] = {}
    """One shape, `{ min, opt, max }` or `values`, by input name or glob. They override `dims`."""
    fixed: Fixed = {}
    """It overrides that of `[build]`."""
    precision: Precision | None = None
    """Only `[[overrides]]` and `--precision` override it."""
