"""Finds few parts of a graph to keep in the higher precision. Pure, and with no randomness.

The parts are numbers, in running order. They are ranked by the harm that each does alone. The
shortest passing run of that ranking is then thinned, so that no part is left that could be dropped.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence

Parts = frozenset[int]

_MOST_GROUPS = 48  # Beyond this, neighbours are ranked together.
_MOST_THINNINGS = 128


class Ranking:
    def __init__(self, count: int, harm: Callable[[Parts], float]) -> None:
        """`harm` measures the graph with the given parts kept."""
        groups, everything = min(count, _MOST_GROUPS), frozenset(range(count))
        runs = (range(count * n // groups, count * (n + 1) // groups) for n in range(groups))
        self._harms = {group: harm(everything.difference(group)) for group in runs}

    def by_harm(self) -> list[range]:
        return sorted(self._harms, key=lambda group: -self._harms[group])

    def by_harm_per_weight(self, weights: Sequence[int]) -> list[range]:
        def density(group: range) -> float:
            return self._harms[group] / (1 + sum(weights[part] for part in group))

        return sorted(self._harms, key=density, reverse=True)


def fewest(ranked: Sequence[range], passes: Callable[[Parts], bool]) -> Parts:
    """All of them, if no fewer pass."""

    def first(count: int) -> Parts:
        return frozenset(part for group in ranked[:count] for part in group)

    count = bisect_left(range(len(ranked)), True, key=lambda count: passes(first(count)))
    kept, doubtful = first(count), list(ranked[:count])
    for _ in range(_MOST_THINNINGS):
        if not doubtful:
            break
        group = doubtful.pop()
        if passes(fewer := kept.difference(group)):
            kept = fewer
        elif middle := len(group) // 2:
            doubtful += [group[:middle], group[middle:]]
    return kept
