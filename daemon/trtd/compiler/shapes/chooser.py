"""Chooses each axis's range: what the evidence asks for, within what the graph and memory allow."""

from dataclasses import dataclass, field

from trtd.base.patterns import NOT_A_BATCH
from trtd.compiler.graph.tracer import Fault
from trtd.compiler.shapes.batching import items_taken
from trtd.compiler.shapes.evidence import Evidence, Wanted
from trtd.compiler.shapes.limits import Limits
from trtd.compiler.shapes.prover import RUNTIME_STEP, Prover
from trtd.compiler.shapes.roles import SIDES, Role, is_cache, is_latent
from trtd.compiler.shapes.space import Sizes, Space, Variable
from trtd.compiler.shapes.usage import change_of_rank, uneven_strides

MOST_MEMORY = 2 << 30  # The same on every host, so that the choice is.
_FAR = 1 << 17  # Past any table of positions.
_COUNTED = (Role.TOKENS, Role.PAST, Role.LENGTH, Role.POINTS)
_OPEN_ENDED = (*_COUNTED, Role.FRAMES, Role.SAMPLES)
MIN, OPT, MAX = range(3)
_MOST_NARROWINGS = 40
_MOST_IN_A_WINDOW = 160  # Of the sizes that are traced.
_LEAST_LATENT, _USUAL_LATENT = 8, 64
_HIGHEST_LINE, _USUAL_LINE = 96, 320


@dataclass
class Choice:
    span: list[int]
    reasons: list[str]  # The first is that of the max.
    is_open: bool = False  # Nothing but a guess, or memory, holds its max down.


@dataclass
class Chooser:
    space: Space
    prover: Prover
    evidence: Evidence
    anchor: dict[str, int]
    limits: dict[str, Limits]
    choices: dict[str, Choice] = field(default_factory=dict)

    def choose(self, narrows_by_runs: bool) -> Fault | None:
        """Fills in `choices`, and returns a fault that no narrowing has cured."""
        self.choices = {variable.name: self._for_one(variable) for variable in self.space.free}
        self._share_positions()
        self._fit_memory()
        self._keep_ranks()
        if not narrows_by_runs:  # Halving would only guess at a limit that runs can find.
            fault = next(filter(None, map(self._fault_at, (OPT, MIN, MAX))), None)
            if not fault or fault.step == RUNTIME_STEP:
                return fault
        return self.narrow_until_it_runs()

    def corner(self, bound: int) -> dict[str, int]:
        return {name: choice.span[bound] for name, choice in self.choices.items()}

    def _for_one(self, variable: Variable) -> Choice:
        wanted, limits = self._wanted(variable), self.limits[variable.name]
        if variable.written:
            return Choice(list(variable.written), [])
        if not limits.step:
            fault = limits.fault_at(2 * limits.anchor) or limits.fault_at(limits.anchor + 1)
            cause = f", since otherwise {fault.message}" if fault else ""
            return Choice([limits.anchor] * 3, [f"the graph fixes it{cause}"])
        choice = self._within_the_graph(variable, wanted, limits)
        least, usual, most = choice.span
        if limits.step > 1 and least < most:
            choice.reasons.append(f"only sizes {limits.step} apart run")
        choice.span[OPT] = min(max(limits.snap(usual), least), most)
        return choice

    def _wanted(self, variable: Variable) -> Wanted:
        """What is known of an image's size is of the largest one, if several are tied."""
        wanted = self.evidence.wanted(variable)
        tied = [v for v in self.space.variables.values() if v.terms.keys() == {variable.name}]
        largest = max(tied, key=lambda v: v.terms[variable.name], default=None)
        if variable.role not in SIDES or self.evidence.sampled(variable):
            return wanted
        if not largest:
            return self._for_a_side(variable, wanted)
        least, usual, most = (max(n // largest.terms[variable.name], 1) for n in wanted.span)
        return wanted._replace(span=(least, usual, most))

    def _for_a_side(self, side: Variable, wanted: Wanted) -> Wanted:
        """Neither a latent nor a line of text has the usual size of a photograph."""
        (least, usual, most), (name, position) = wanted.span, side.places[0]
        shape = self.space.shapes(self.anchor)[name]
        sides = {
            place for v in self.space.variables.values() if v.role in SIDES for place in v.places
        }
        channels = shape[1] if len(shape) == 4 and position > 1 and (name, 1) not in sides else 0
        if is_latent(name, channels) and least < most and (wanted.is_guess or usual > 128):
            least, usual = min(least, _LEAST_LATENT), _USUAL_LATENT
        elif wanted.is_guess and side.role is Role.WIDTH and shape[position - 1] <= _HIGHEST_LINE:
            usual = _USUAL_LINE
        return wanted._replace(span=(least, usual, most))

    def _within_the_graph(self, variable: Variable, wanted: Wanted, limits: Limits) -> Choice:
        least, usual, most = wanted.span
        if least == most and not limits.fault_at(least):
            return Choice(list(wanted.span), [wanted.reason])
        reasons, is_open = [wanted.reason], self.evidence.is_open(variable)
        # A table outranks every other evidence, so look for one beyond what is wanted.
        far = limits.furthest(_FAR) if variable.role in _COUNTED else None
        high = far if far and far.beyond else limits.furthest(max(most, limits.anchor))
        if high.beyond:
            reasons = [
                high.beyond.reason if high.beyond.rows else f"past that, {high.beyond.message}"
            ]
            if (sampled := self.evidence.sampled(variable)) and sampled.span[MIN] <= high.size:
                reasons.append(sampled.reason)
        elif variable.role is Role.BATCH and (items := self._items_taken(variable)):
            high = limits.furthest(max(items, limits.anchor))
            reasons = [f"the graph takes just {items} of a batch, one by one"]
            is_open = False
        low = limits.furthest(min(least, limits.anchor))
        if low.beyond and low.size > 1:
            reasons.append(f"below {low.size}, {low.beyond.message}")
        if wanted.is_guess and variable.role in _OPEN_ENDED and 2 * low.size > most:
            # The guess was for a graph that takes short inputs.
            usual = 4 * low.size
            high = high if high.beyond else limits.furthest(16 * low.size)
        if wanted.is_guess and low.size > 1 and high.beyond and not high.beyond.rows:
            usual = self._evenest(variable, low.size, high.size) or usual
        elif wanted.is_guess and usual < low.size:
            usual = self._evenest(variable, low.size, 4 * low.size) or usual
        return Choice([low.size, usual, high.size], reasons, is_open and not high.beyond)

    def _evenest(self, variable: Variable, least: int, most: int) -> int | None:
        """A graph that runs only in a window was made for one size, which its strides round to."""
        sizes = [size for size in range(least, most + 1) if size == least or not size % 8]
        if len(sizes) > _MOST_IN_A_WINDOW:
            return None
        traces = (
            (self.prover.trace(self.space.shapes(self.anchor | {variable.name: n})), n)
            for n in sizes
        )
        scores = ((uneven_strides(self.prover.model.graph, t), n) for t, n in traces if not t.fault)
        return min(scores, default=(0, None))[1]

    def _items_taken(self, batch: Variable) -> int | None:
        """An exporter unrolls a loop over its example's batch. A larger one runs, and is wrong."""
        if NOT_A_BATCH.search(name := batch.name.lower()) and "batch" not in name:
            return None
        one, other = (self.space.shapes(self.anchor | {batch.name: size}) for size in (67, 71))
        return items_taken(
            self.prover.model.graph, self.prover.trace(one), self.prover.trace(other)
        )

    def _share_positions(self) -> None:
        """A decoder's past and its new tokens take positions from the same table."""
        free = [v for v in self.space.free if v.written or self.limits[v.name].step]
        past = next((v for v in free if v.role is Role.PAST), None)
        if not past or not self._is_used(past):
            return
        new = next((v for v in self.space.free if v.role is Role.TOKENS), None)
        of_past, of_new = self.choices[past.name], self.choices[new.name] if new else None
        far, at_anchor = self.limits[past.name].furthest(_FAR), self.anchor[new.name] if new else 1
        total = far.size + at_anchor if far.beyond else self.evidence.positions().span[MAX]
        if new and of_new and new in free and not new.written:
            # A long prompt can be fed in parts, but nothing makes up for too short a past.
            share = total - past.written[MAX] if past.written else total // 4
            if is_step := self._is_cached_step() and not past.written:
                share = of_new.span[MIN]
            if not past.written and (sampled := self.evidence.sampled(new)):
                share = max(share, min(sampled.span[MAX], total - of_past.span[MIN]))
            _cap(of_new, share, f"{total} positions are shared with the past")
            if is_step:
                of_new.reasons, of_new.is_open = ["a cached step takes the next token"], False
            of_new.span[OPT] = of_new.span[MIN]  # Most steps decode one token.
        if not past.written:
            rest = total - (of_new.span[MAX] if of_new else 1)
            _cap(of_past, rest, f"{total} positions are shared with the new tokens")

    def _is_cached_step(self) -> bool:
        """Only an earlier run can have cached what the encoder gave."""
        encoded = (v for v in self.space.variables.values() if v.role is Role.ENCODED)
        inputs = {each.name: each for each in self.prover.model.graph.inputs}
        caches = (name for v in encoded for name, _ in v.places if is_cache(name))
        return self.evidence.is_cached_step or (
            not self._has_branches and any(inputs[name].uses() for name in caches)
        )

    def _is_used(self, variable: Variable) -> bool:
        """An input may be read only by the branch that a fixed input has turned off."""
        doubled = self.anchor | {variable.name: 2 * self.anchor[variable.name] + 1}
        one, other = (self.prover.trace(self.space.shapes(each)) for each in (self.anchor, doubled))
        inner = one.values.keys() - set(self.prover.model.graph.inputs)
        changed = (one.of(tensor).shape != other.of(tensor).shape for tensor in inner)
        return bool(other.fault) or not one.is_complete or any(changed)

    def _fit_memory(self) -> None:
        """Shrinks the batch first, and then the longest of the other axes."""
        if all(variable.role is Role.BATCH for variable in self.space.free):
            return  # The user fixed the size of an item, and has the default batch of them.
        while self.prover.memory(self.space.shapes(self.corner(MAX))) > MOST_MEMORY:
            if not self._halve(MAX, f"more would need over {MOST_MEMORY >> 30} GiB to run"):
                return

    def _keep_ranks(self) -> None:
        """Leaves out the sizes at which an If gives another number of axes than it does at opt."""
        usual = self.corner(OPT)
        if not self._has_branches:
            return
        at_opt = self.prover.trace(self.space.shapes(usual))
        for name, choice in self.choices.items():

            def fault_at(size: int, name: str = name) -> Fault | None:
                shapes = self.space.shapes(usual | {name: size})
                return change_of_rank(at_opt, self.prover.trace(shapes))

            limits = Limits(fault_at, usual[name], self.limits[name].step)
            for bound in () if self.space.variables[name].written else (MIN, MAX):
                if (found := limits.furthest(choice.span[bound])).beyond:
                    choice.span[bound] = found.size
                    choice.is_open &= bound == MIN
                    side = "below" if bound == MIN else "past"
                    choice.reasons.append(f"{side} {found.size}, {found.beyond.message}")

    @property
    def _has_branches(self) -> bool:
        return any(node.op_type == "If" for node in self.prover.model.graph)

    def narrow_until_it_runs(self) -> Fault | None:
        for bound in (OPT, MIN, MAX):
            for _ in range(_MOST_NARROWINGS):
                fault = self._fault_at(bound)
                if not fault or not self._narrow(bound, fault):
                    break
            if fault:
                return fault
        return None

    def _narrow(self, bound: int, fault: Fault) -> bool:
        """The batch is left alone if the graph fails with the least one too."""
        batches = {v.name: self.anchor[v.name] for v in self.space.free if v.role is Role.BATCH}
        spares_batch = self.prover.trace(self.space.shapes(self.corner(bound) | batches)).fault
        before = self.corner(MAX)
        has_moved = self._halve(bound, f"it was narrowed, since {fault.reason}", bool(spares_batch))
        for name, choice in self.choices.items():
            choice.is_open &= choice.span[MAX] == before[name]
        return has_moved

    def _fault_at(self, bound: int) -> Fault | None:
        return prove_corner(self.space, self.prover, self.corner(bound), self.corner(MIN))

    def _halve(self, bound: int, reason: str, spares_batch: bool = False) -> bool:
        """Move one bound half-way to the anchor. False if every one is there already."""
        movable = [
            variable
            for variable in self.space.free
            if not variable.written
            and self.choices[variable.name].span[bound] != self.anchor[variable.name]
        ]
        if not movable:
            return False
        batches = [variable for variable in movable if variable.role is Role.BATCH]
        if spares_batch and len(batches) < len(movable):
            movable, batches = [variable for variable in movable if variable not in batches], []
        growth = {v: self.choices[v.name].span[bound] / (self.anchor[v.name] or 1) for v in movable}
        most = max(growth.values())
        for variable in batches or [v for v in movable if growth[v] == most]:
            choice, limits = self.choices[variable.name], self.limits[variable.name]
            size, anchor = choice.span[bound], limits.anchor
            halved = max(size // 2, anchor) if size > anchor else (size + anchor + 1) // 2
            choice.span[bound] = size = limits.snap(halved, up=size < anchor)
            choice.span[:bound] = [min(other, size) for other in choice.span[:bound]]
            choice.span[bound + 1 :] = [max(other, size) for other in choice.span[bound + 1 :]]
            if reason.partition(",")[0] not in " ".join(choice.reasons):
                choice.reasons.append(reason)
        return True


def prove_corner(space: Space, prover: Prover, sizes: Sizes, least: Sizes) -> Fault | None:
    """A real run takes the batch and the other axes in turn, since both at once cost too much."""
    trace = prover.trace(space.shapes(sizes))
    if trace.fault or trace.is_complete:
        return trace.fault
    batches = {v.name for v in space.free if v.role is Role.BATCH}
    turns = [
        {**sizes, **{n: least[n] for n in names}} for names in (batches, sizes.keys() - batches)
    ]
    faults = (prover.prove(space.shapes(turn)) for turn in turns[: 1 + (turns[0] != sizes)])
    return next(filter(None, faults), None)


def _cap(choice: Choice, most: int, reason: str) -> None:
    if choice.span[MIN] <= most:
        choice.span[OPT], choice.span[MAX] = min(choice.span[OPT], most), most
        choice.reasons.append(reason)
