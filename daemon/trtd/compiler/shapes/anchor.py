"""Finds one set of sizes at which a graph runs, to explore from."""

from collections.abc import Iterator

from trtd.compiler.shapes.evidence import Evidence
from trtd.compiler.shapes.prover import Prover
from trtd.compiler.shapes.roles import SIDES, Role
from trtd.compiler.shapes.space import Sizes, Space, Variable
from trtd.compiler.shapes.tracing import Fault

# Small, so that runs are quick, and unequal, so that no two axes agree by chance.
_SHORT = {Role.BATCH: 1, Role.TOKENS: 16, Role.PAST: 10, Role.ENCODED: 12, Role.LENGTH: 20}
_SHORT |= {Role.POINTS: 24, Role.VIDEO: 8}
# Counts rather than times, so that every host gives the same answer.
_MOST_TRACES, _MOST_RUNS = 4000, 120
_MOST_CHANGES = 12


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
    before, after = (prover.trace(space.shapes(sizes)).values for sizes in (old, new))
    pairs = (
        zip(before[name].shape or (), after[name].shape or (), strict=False)
        for name in fault.operands
        if name in before and name in after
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
