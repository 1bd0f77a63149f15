"""Finds one set of sizes at which a graph runs, the anchor, and how far each axis may leave it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from trtd.compiler.graph.tracer import Fault
from trtd.compiler.shapes.evidence import Evidence
from trtd.compiler.shapes.prover import Prover
from trtd.compiler.shapes.roles import SIDES, Role
from trtd.compiler.shapes.space import Sizes, Space, Variable

# Small, so that runs are quick, and unequal, so that no two axes agree by chance.
_SHORT = {Role.BATCH: 1, Role.TOKENS: 16, Role.PAST: 10, Role.ENCODED: 12, Role.LENGTH: 20}
_SHORT |= {Role.POINTS: 24, Role.VIDEO: 8}
# Counts rather than times, so that every host gives the same answer.
_MOST_TRACES, _MOST_RUNS = 4000, 120
_MOST_CHANGES = 12
_STEPS = (1, 2, 4, 8, 16, 32, 64, 128, 7, 14, 28, 56, 3, 5)
# Irregular, so that sizes which only round to a valid one do not all pass.
_PROBES = (1, 3, 6, 13)
_WIDEST_WINDOW = 64


def first_sizes(space: Space, evidence: Evidence) -> dict[str, int]:
    def start(variable: Variable) -> int:
        low, usual, high = evidence.wanted(variable).span
        if variable.written or evidence.sampled(variable) is not None:
            return usual
        return min(max(_SHORT.get(variable.role, usual), low), high)

    return {variable.name: start(variable) for variable in space.free}


def find_anchor(space: Space, prover: Prover, sizes: Sizes) -> tuple[dict[str, int], Fault | None]:
    """Change one size at a time, each time so that the graph gets further before it fails."""
    sizes, fault = dict(sizes), prover.fault(space.shapes(sizes))
    trials = iter(range(_MOST_RUNS if prover.uses_runtime else _MOST_TRACES))
    for _ in range(_MOST_CHANGES):
        if not fault:
            break
        fallback = None
        for change, _ in zip(_changes(space, sizes, fault), trials, strict=False):
            after = prover.fault(space.shapes(moved := sizes | change))
            if after and after.step <= fault.step:
                continue
            if not _only_broadcasts(space, prover, fault, sizes, moved):
                sizes, fault = moved, after
                break
            fallback = fallback or (moved, after)
        else:
            if not fallback:
                break
            sizes, fault = fallback
    return sizes, fault


def _only_broadcasts(space: Space, prover: Prover, fault: Fault, old: Sizes, new: Sizes) -> bool:
    """An operand that has shrunk to 1 fits anything: one patch runs with any table of positions."""
    before, after = (prover.trace(space.shapes(sizes)) for sizes in (old, new))
    pairs = (
        zip(before.of(tensor).shape or (), after.of(tensor).shape or (), strict=False)
        for tensor in fault.operands
    )
    return any(was != 1 and now == 1 for pair in pairs for was, now in pair)


def _changes(space: Space, sizes: Sizes, fault: Fault) -> Iterator[dict[str, int]]:
    """The likeliest first. A size of 1 is last, since it broadcasts, and so hides a mismatch."""
    free = [variable for variable in space.free if not variable.written]
    sides = [variable for variable in free if variable.role in SIDES]
    # Later axes first: a mask should follow its tokens. The batch is seldom at fault.
    alone = sorted(free, key=lambda variable: variable.role is not Role.BATCH)[::-1]
    groups = [[variable] for variable in alone if variable not in sides] + [sides] * bool(sides)
    if len(images := dict.fromkeys(side.places[0][0] for side in sides)) > 1:
        groups += [[side for side in sides if side.places[0][0] == name] for name in images][::-1]
    for role in (Role.BATCH, Role.TOKENS, Role.LENGTH, Role.POINTS):
        if len(alike := [variable for variable in free if variable.role is role]) > 1:
            groups.append(alike)
    met = [size for size in fault.sizes if size > 1]
    others = list(dict.fromkeys(sizes.values()))
    strided = [size * stride for stride in (2, 4, 8, 16, 32) for size in met]
    common = [n for step in (32, 16, 14, 8) for n in range(step, 1537, step)]
    rounds = (
        (groups, [*met, *others, *(a + b for a in others for b in others)]),
        ([sides] * bool(sides), common),
        (groups, [*strided, *(2**power for power in range(1, 16)), *range(3, 16)]),
        ([[side] for side in sides], [*met, *strided, *common]),
        (groups, [1]),
    )
    for candidates, numbers in rounds:
        for group in candidates:
            for number in dict.fromkeys(numbers):
                if any(sizes[variable.name] != number for variable in group):
                    yield {variable.name: number for variable in group}


@dataclass(frozen=True)
class Bound:
    size: int
    beyond: Fault | None  # Why the next size fails. None if no limit was met.


@dataclass
class Limits:
    """Of one variable, while the others stay at the anchor."""

    fault_at: Callable[[int], Fault | None]
    anchor: int
    step: int | None  # Sizes that run are this far apart. None if only one runs.

    def snap(self, size: int, up: bool = False) -> int:
        step = self.step or 1
        return size + (self.anchor - size) % step if up else size - (size - self.anchor) % step

    def furthest(self, goal: int) -> Bound:
        """The size nearest to `goal` that runs."""
        if not self.step:
            return Bound(self.anchor, self.fault_at(goal) if goal != self.anchor else None)
        good, bad = self.anchor, self.snap(goal, up=goal < self.anchor)
        if not (fault := self.fault_at(bad)):
            return Bound(bad, None)
        # A table's limit is its rows, less at most a small offset.
        clues = [fault.rows + offset for offset in (1, 0, -1, -2)] if fault.rows else []
        while abs(bad - good) > self.step:
            middle = good + (bad - good) // self.step // 2 * self.step
            inside = (n for n in clues if min(good, bad) < n < max(good, bad) and n == self.snap(n))
            size = next(inside, middle)
            if found := self.fault_at(size):
                bad, fault = size, found
            else:
                good = size
        return Bound(good, fault)


def explore(space: Space, prover: Prover, anchor: dict[str, int]) -> dict[str, Limits]:
    """Ties the variables that must move together, and may move `anchor` to rounder sizes."""
    limits: dict[str, Limits] = {}
    _tie_first_axes(space, prover, anchor)
    for variable in sorted(space.free, key=lambda v: (not v.written, anchor[v.name])):
        if variable.terms:  # It has just been tied to an earlier one.
            continue

        def fault_at(size: int, name: str = variable.name) -> Fault | None:
            return prover.fault(space.shapes(anchor | {name: size}))

        size, step = anchor[variable.name], None
        if _moves(fault_at, size) or _tie_followers(space, prover, anchor, variable, limits):
            step = _step(fault_at, size, variable.role)
        if not step and not variable.written:
            size = anchor[variable.name] = _exact(fault_at, size)
        elif variable.role is Role.BATCH and not variable.written:
            size = anchor[variable.name] = Limits(fault_at, size, step).furthest(1).size
        limits[variable.name] = Limits(fault_at, size, step)
    return {name: each for name, each in limits.items() if not space.variables[name].terms}


def _tie_first_axes(space: Space, prover: Prover, anchor: dict[str, int]) -> None:
    """One that broadcasts against the batch runs at any size while the batch is 1, and is it."""
    firsts = [v for v in space.free if not any(position for _, position in v.places)]
    batch = next((v for v in firsts if v.role is Role.BATCH and not v.written), None)
    if not batch or anchor[batch.name] != 1:
        return

    def runs(other: Variable, size: int) -> bool:
        sizes = anchor | {v.name: 1 for v in firsts} | {batch.name: 3, other.name: size}
        return not prover.trace(space.shapes(sizes)).fault

    for other in (v for v in firsts if v is not batch and not v.written):
        if runs(other, 1) and runs(other, 3) and not runs(other, 5) and not runs(other, 6):
            anchor[other.name] = 1
            space.tie(other, batch, 1, anchor)


def _moves(fault_at: Callable[[int], object], size: int) -> bool:
    """Far enough to leave the window of sizes that a stride rounds to one."""
    others = (2 * size, size + max(size // 4, 1), size // 2, size - size // 4)
    return any(other > 1 and other != size and not fault_at(other) for other in others)


def _step(fault_at: Callable[[int], object], size: int, role: Role) -> int | None:
    if role is Role.BATCH and size == 1:
        return 1
    # Upward first: a stride rounds sizes just below a valid one up to it.
    for direction in (1, -1):
        for step in (*_STEPS, size):
            probes = [n for times in _PROBES if (n := size + direction * times * step) > 0]
            if probes and not any(map(fault_at, probes)):
                return step
    return None


def _exact(fault_at: Callable[[int], Fault | None], size: int) -> int:
    """Of the sizes that a stride rounds to one, the end that it divides most evenly."""
    window = Limits(fault_at, size, 1)
    ends = (max(size - _WIDEST_WINDOW, size // 2 + 1), size + _WIDEST_WINDOW)
    low, high = (window.furthest(end).size for end in ends)
    return max(low, high, key=lambda end: end & -end)


def _tie_followers(
    space: Space, prover: Prover, anchor: Sizes, leader: Variable, explored: dict[str, Limits]
) -> bool:
    """Look for variables that must grow with `leader`: its equals, multiples and sums."""
    size = anchor[leader.name]
    sizes = {name: space.size(name, anchor, {}) for name in space.variables}
    others = [
        variable
        for name, variable in space.variables.items()
        if variable is not leader and not variable.written and size and sizes[name] >= size
        if name not in explored or not explored[name].step
    ]

    def runs(factors: dict[Variable, int]) -> bool:
        def fault_at(other: int) -> Fault | None:
            shifts = {v.name: factor * (other - size) for v, factor in factors.items()}
            return prover.fault(space.shapes({**anchor, leader.name: other}, shifts))

        return _moves(fault_at, size)

    if not (factors := next(filter(runs, _followings(leader, others, sizes)), None)):
        return False
    for variable in list(factors):
        rest = {other: factor for other, factor in factors.items() if other is not variable}
        factors = rest if rest and runs(rest) else factors
    for variable, factor in factors.items():
        space.tie(variable, leader, factor, anchor)
    return True


def _followings(
    leader: Variable, others: list[Variable], sizes: Sizes
) -> Iterator[dict[Variable, int]]:
    size = sizes[leader.name]
    equals = {variable: 1 for variable in others if sizes[variable.name] == size}
    multiples = {v: sizes[v.name] // size for v in others if sizes[v.name] % size == 0}
    if leader.role in SIDES:  # Square images would otherwise tie a height to a width.
        yield from filter(None, [{v: n for v, n in multiples.items() if v.role is leader.role}])
    yield from filter(None, [equals])
    yield from (equals | {variable: 1} for variable in others if variable not in equals)
    yield from filter(lambda found: found != equals, [multiples])
