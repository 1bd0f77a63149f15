"""Explains how the axes of a piece's inputs grow, so that their ranges agree with each other.

An axis follows the shapes of the model's inputs, or is free to follow data, or is worked out from
other axes. Sizes chosen through these rules keep every relation that the traces showed.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from operator import add, mul

from trtd.compiler.partition.traces import Corner, Sizes

Choice = Callable[[tuple[int, ...]], int]  # a size for a free axis, given those in the samples


@dataclass(frozen=True)
class Settled:
    """Follows the profile."""

    sizes: Sizes

    def size(self, corner: Corner, choose: Choice) -> int:
        return self.sizes.at(corner)


@dataclass(frozen=True)
class Free:
    sizes: Sizes

    def size(self, corner: Corner, choose: Choice) -> int:
        return choose(self.sizes.samples)


@dataclass(frozen=True)
class Combined:
    """What joining two axes gives, or flattening them."""

    combine: Callable[[int, int], int]
    left: "Rule"
    right: "Rule"

    def size(self, corner: Corner, choose: Choice) -> int:
        return self.combine(self.left.size(corner, choose), self.right.size(corner, choose))


@dataclass(frozen=True)
class Scaled:
    scale: int
    base: "Rule"
    offset: int

    def size(self, corner: Corner, choose: Choice) -> int:
        return max(self.scale * self.base.size(corner, choose) + self.offset, 0)


Rule = Settled | Free | Combined | Scaled


def explain(
    axes: Collection[Sizes], from_shapes: Collection[Sizes], counts: Collection[Sizes]
) -> dict[Sizes, Rule]:
    """Axes that were equal in every run share a rule, whether or not they must be equal.

    `from_shapes` are axes that data cannot reach. `counts` follow data even if they never changed.
    """
    settled = {sizes: Settled(sizes) for sizes in sorted(from_shapes) if sizes.varies}
    free: dict[Sizes, Rule] = {}
    rules: dict[Sizes, Rule] = {}
    # Smallest first, so that the others are whole multiples of those that are free.
    for sizes in sorted(axes, key=lambda each: (sum(each.runs), each)):
        if sizes in settled or not (sizes.varies or sizes in counts):
            rules[sizes] = Settled(sizes)
            continue
        fits = (_fit(sizes.runs, *term) for term in _terms(free, settled))
        rules[sizes] = next(filter(None, fits), None) or free.setdefault(sizes, Free(sizes))
    return rules


def _terms(
    free: Mapping[Sizes, Rule], settled: Mapping[Sizes, Rule]
) -> Iterator[tuple[tuple[int, ...], Rule]]:
    for sizes, rule in free.items():
        yield sizes.runs, rule
    for sizes, rule in free.items():
        for other, its_rule in {**settled, **free}.items():
            for combine in (mul, add):
                yield tuple(map(combine, sizes.runs, other.runs)), Combined(combine, rule, its_rule)


def _fit(runs: tuple[int, ...], term: tuple[int, ...], base: Rule) -> Scaled | None:
    pairs = sorted(zip(term, runs, strict=True))
    (low, at_low), (high, at_high) = pairs[0], pairs[-1]
    scale = (at_high - at_low) // (high - low) if high > low else 0
    offset = at_low - scale * low
    fits = scale > 0 and all(scale * x + offset == y for x, y in pairs)
    return Scaled(scale, base, offset) if fits else None
