"""Widens the maxima that are only guesses, as far as a budget of memory goes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from trtd.compiler.graph.tracer import Fault, Trace
from trtd.compiler.shapes.chooser import MAX, MIN, MOST_MEMORY, OPT, Chooser, prove_corner
from trtd.compiler.shapes.evidence import DEFAULT_BATCH
from trtd.compiler.shapes.limits import Limits
from trtd.compiler.shapes.memory import Activations
from trtd.compiler.shapes.roles import SIDES, Role
from trtd.compiler.shapes.space import Sizes, Variable
from trtd.compiler.shapes.usage import reader_in_order

Served = Mapping[str, list[int]]  # The max of each input.

BUDGET = 512 << 20
# Lengths first grow to these, then the batch grows, and then the lengths again.
_AMPLE = {Role.FRAMES: 8192, Role.SAMPLES: 1 << 21, Role.POINTS: 1 << 16, Role.VIDEO: 128}
_AMPLE_LENGTH = 2048
_FURTHER = 8
_PAGE = 4096  # Of text, in characters. It is more often sent than a batch of over 8.
_MOST_ITEMS, _MOST_ROWS, _MOST_IN_TIME = 1024, 16_384, 1 << 22  # The last is of input values.
_WIDEST_ROW = 4096
_USUAL_SHARE = 32  # Of its max, that an axis of time is usually sent.


@dataclass
class Budget:
    """No max ever shrinks here, and no graph is run at a size that a trace has not weighed."""

    chooser: Chooser

    def spend(self) -> None:
        chooser, batches = self.chooser, self._open(is_batch=True)
        trace = self._trace(self._top)
        if not self._activations.are_known(trace):
            self._widen_rows(batches)
            return
        # What a trace leaves unchecked has run at the guess. Only a table fails for size alone.
        lengths = self._open(is_batch=False)
        ample = {v: _AMPLE.get(v.role, _AMPLE_LENGTH) for v in lengths}
        self._grow(ample)
        self._grow({v: _PAGE for v in lengths if v.role is Role.TOKENS and not self._has_past})
        self._fit_a_screen([v for v in lengths if v.role in SIDES])
        self._grow({v: self._most_of_batch(v) for v in batches})
        self._grow({v: _FURTHER * size for v, size in ample.items()})
        for variable in filter(self._is_time, batches):
            span = chooser.choices[variable.name].span
            span[OPT] = min(max(span[MAX] // _USUAL_SHARE, DEFAULT_BATCH[MAX]), span[MAX])

    def cover(self, served: Served) -> None:
        """A guess is no reason to refuse a size that the engine in service takes."""
        chooser, top = self.chooser, self._top
        sizes = {
            v: served[name][position]
            for v in chooser.space.free
            for name, position in v.places[:1]
            if position < len(served.get(name, ())) and not v.written
        }
        decoding = [v for v in sizes if v.role in (Role.PAST, Role.TOKENS)]
        # The same positions may be shared out in another way.
        is_reshared = len(decoding) > 1 and sum(sizes[v] - top[v.name] for v in decoding) <= 0
        moved = {
            v.name: size
            for v, size in sizes.items()
            if chooser.choices[v.name].is_open or (is_reshared and v in decoding)
            if size >= chooser.choices[v.name].span[MIN]
        }
        if all(size <= top[name] for name, size in moved.items()):
            return
        needs = chooser.prover.memory(chooser.space.shapes(top | moved))
        is_affordable = min(needs, self._needs(top | moved)) <= MOST_MEMORY
        if is_affordable and self._is_proved(top | moved):
            self._take(moved, "what the version before it took")

    @property
    def _top(self) -> dict[str, int]:
        return self.chooser.corner(MAX)

    @property
    def _has_past(self) -> bool:
        return any(variable.role is Role.PAST for variable in self.chooser.space.free)

    @cached_property
    def _activations(self) -> Activations:
        return Activations(self.chooser.prover.model.graph)

    def _open(self, is_batch: bool) -> list[Variable]:
        free = (v for v in self.chooser.space.free if self.chooser.choices[v.name].is_open)
        return [variable for variable in free if (variable.role is Role.BATCH) == is_batch]

    def _trace(self, sizes: Sizes) -> Trace:
        return self.chooser.prover.trace(self.chooser.space.shapes(sizes))

    def _needs(self, sizes: Sizes) -> float:
        trace = self._trace(sizes)
        is_weighed = not trace.fault and self._activations.are_known(trace)
        return self._activations.peak(trace) if is_weighed else math.inf

    def _is_proved(self, sizes: Sizes) -> bool:
        chooser = self.chooser
        return not prove_corner(chooser.space, chooser.prover, sizes, chooser.corner(MIN))

    def _take(self, sizes: Sizes, reason: str) -> None:
        for name, size in sizes.items():
            choice = self.chooser.choices[name]
            sampled = self.chooser.evidence.sampled(self.chooser.space.variables[name])
            if size != choice.span[MAX]:
                choice.span[OPT], choice.span[MAX] = min(choice.span[OPT], size), size
                choice.reasons[0] = f"{sampled.reason}; the rest is {reason}" if sampled else reason

    def _grow(self, ceilings: dict[Variable, int]) -> None:
        """All together, by powers of two, so that a small change of the graph changes no range."""
        while True:
            top = self._top
            goals = {v: min(1 << top[v.name].bit_length(), most) for v, most in ceilings.items()}
            sizes = {v.name: self._towards(v, goal) for v, goal in goals.items()}
            sizes = {name: size for name, size in sizes.items() if size > top[name]}
            if not sizes or self._needs(top | sizes) > BUDGET:
                return
            self._take(sizes, f"a guess, grown within {BUDGET >> 20} MiB of activations")

    def _towards(self, variable: Variable, goal: int) -> int:
        """As far as a trace of one item allows. A stride may take it just past the goal."""
        chooser, name = self.chooser, variable.name
        now, limits = self._top[name], chooser.limits[name]
        if goal <= now:
            return now

        def fault_at(size: int) -> Fault | None:
            trace = self._trace(chooser.anchor | {name: size})
            is_seen = trace.is_followed or variable.role is Role.BATCH
            return trace.fault or (None if is_seen else Fault("it may pass a table unseen"))

        return Limits(fault_at, now, limits.step).furthest(limits.snap(goal, up=True)).size

    def _fit_a_screen(self, sides: list[Variable]) -> None:
        """Pages and screens are too common to refuse, so their sides may pass the budget."""
        top, space = self._top, self.chooser.space
        tied = {term for variable in space.variables.values() for term in variable.terms}
        sides = [v for v in sides if v.name not in tied]
        sizes = {v.name: self._towards(v, _AMPLE_LENGTH) for v in sides}
        if sizes and self._needs(top | sizes) <= MOST_MEMORY:
            self._take(sizes, "a guess: enough for a full-HD screen")

    def _widen_rows(self, batches: list[Variable]) -> None:
        """Their memory is not known, but a table of numbers is small, and quick to run."""
        sizes = {v.name: _MOST_ITEMS for v in batches if self._top[v.name] < _MOST_ITEMS}
        is_alone = len(batches) == len(self.chooser.space.free)
        if sizes and is_alone and self._takes_rows and self._is_proved(self._top | sizes):
            self._take(sizes, "a guess, for rows of features")

    @cached_property
    def _takes_rows(self) -> bool:
        """Each item is one number, or a short row of floats."""
        inputs = self.chooser.prover.inputs
        rows = [(each.dtype.kind, each.dims[1:]) for each in inputs if each.dims]
        return all(
            not row or (kind == "f" and len(row) == 1 and (row[0] or math.inf) <= _WIDEST_ROW)
            for kind, row in rows
        )

    def _most_of_batch(self, variable: Variable) -> int:
        if self._is_time(variable):
            shapes = self.chooser.space.shapes(self.chooser.anchor | {variable.name: 1})
            row = max(math.prod(shapes[name]) for name, _ in variable.places)
            return max(_MOST_ROWS, _MOST_IN_TIME >> (row - 1).bit_length())
        return _MOST_ROWS if self._takes_rows else _MOST_ITEMS

    def _is_time(self, variable: Variable) -> bool:
        if "batch" in variable.name.lower():
            return False
        anchor, step = self.chooser.anchor, self.chooser.limits[variable.name].step or 1
        sizes = (anchor[variable.name] + step * times for times in (2, 1001))
        traces = (self._trace(anchor | {variable.name: size}) for size in sizes)
        return bool(reader_in_order(self.chooser.prover.model.graph, *traces))
