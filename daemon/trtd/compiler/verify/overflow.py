"""Finds where fp16 overflows inside a graph, nearly does, or may on inputs that no case shows.

It gives the nodes to keep in fp32.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import onnx_ir as ir

from trtd.base.precisions import FP16_MAX, MASK_BELOW
from trtd.compiler.graph.flow import LAYERS, MOVING
from trtd.compiler.graph.labels import label
from trtd.compiler.graph.norms import find_norms
from trtd.compiler.graph.session import CannotRunGraph
from trtd.compiler.graph.structure import constants, name_of, operands, results, walk
from trtd.compiler.precision.halves import FP16, HALVES, Half
from trtd.compiler.precision.halving import to_half
from trtd.compiler.precision.masks import find_masks
from trtd.compiler.samples.dataset import Case
from trtd.compiler.samples.peaks import Loud
from trtd.compiler.verify.comparison import Outputs
from trtd.compiler.verify.emulation import round_every_node
from trtd.compiler.verify.oracle import Oracle
from trtd.compiler.verify.probes import Extremes, ProbedSession

_TRIALS = 5
# Real inputs reach higher than any few samples. A graph is left alone below the first size. One
# that passes it is known to have outliers, and gets more headroom.
_NEAR_THE_LIMIT, _SAFE = FP16_MAX / 16, FP16_MAX / 32
_SAFE_WHEN_LOUD = FP16_MAX / 4  # Inputs at their largest need less headroom.
_FEW_WEIGHTS = 1 << 19  # So small a model loses little in fp32.
_FEW_LAYERS, _MODEST = 7, 256.0
_MOST_WEIGHTS = 0.5
_HUGE = 1e30  # a sum of such values is infinite in fp32 too
_SMALL_MASK = -1e4  # what older exports add to padding
_COARSE = (ir.DataType.INT4, ir.DataType.FLOAT8E4M3FN)

_Run = dict[str, Extremes]
_LoudRuns = list[tuple[_Run, Loud]]


@dataclass(frozen=True)
class Overflow:
    cause: str
    cure: list[str] | None  # more nodes for `keep_fp32`, which were seen to be enough
    needs_samples: bool = False  # only generated inputs speak against fp16


class OverflowCheck:
    """Tensors go by their names, which pair those of the original and of a conversion."""

    def __init__(self, oracle: Oracle, cases: Sequence[Case], harder: Iterable[Case]) -> None:
        """`harder` is empty if the cases are the user's samples, which show how large inputs are.

        Those that the model is not made for, such as one with a negative Log, are dropped.
        """
        harder = list(harder)
        self._original, self._floats = oracle.model, oracle.floats
        self._cases = list(cases)
        self.outputs: list[Outputs] = []  # Of a graph in which nothing was found.
        self._nodes = list(walk(oracle.model.graph))
        self._makers = {name_of(value): node for node in self._nodes for value in results(node)}
        self._normal = list(map(oracle.extremes, cases))
        self._never_measured = self._floats.difference(*self._normal)
        self._loud = _runs(oracle, oracle.maker.loudest(cases[0]) if harder else ())
        self._unbounded = _runs(oracle, oracle.maker.unbounded(cases[0]) if harder else ())
        for case in harder:
            with suppress(CannotRunGraph):
                normal = oracle.extremes(case)
                if _count_nan(normal) <= _count_nan(self._normal[0]):
                    self._cases.append(case)
                    self._normal.append(normal)
        self._tensors = constants(oracle.model.graph)
        self._constants = _names(self._tensors)
        self._masked = self._find_masked()

    def find(self, rounded: ir.Model, keep_fp32: Sequence[str], headroom: bool) -> Overflow | None:
        """What overflows first in the converted graph; with `headroom`, also what might."""
        halved = self._halved_nodes(rounded)
        in_fp16 = [node for node, half in halved.items() if half is FP16]
        found = [self._seen(rounded, keep_fp32, headroom) if in_fp16 else None]
        if headroom:
            found += [self._when_loud(in_fp16, rounded), self._never_ran(list(halved))]
        faults = [each for each in found if each]
        if hopeless := next((each for each in faults if not each.cure), None):
            return hopeless
        cure = list(dict.fromkeys(name for each in faults for name in each.cure or ()))
        return Overflow(", and ".join(each.cause for each in faults), cure) if faults else None

    def _halved_nodes(self, rounded: ir.Model) -> dict[ir.Node, Half]:
        """The original's nodes that compute in 16 bits."""
        made = [name_of(x) for n in walk(rounded.graph) if n.op_type != "Cast" for x in n.outputs]
        return {
            self._makers[name]: half
            for half in HALVES.values()
            for name, is_halved, _ in (each.partition(half.suffix) for each in made)
            if is_halved and name in self._makers
        }

    def _seen(self, rounded: ir.Model, keep_fp32: Sequence[str], headroom: bool) -> Overflow | None:
        halved = _names(value for node in walk(rounded.graph) for value in node.outputs)
        near = [name for name in self._larger_than(_NEAR_THE_LIMIT) if name + FP16.suffix in halved]
        past = [name for name in near if self._peak(name) > FP16_MAX]
        broken = past if past and headroom else self._broken(rounded)
        if broken:
            return Overflow(self._cause(broken[0]), self._find_exemptions(broken, keep_fp32))
        outputs = self.outputs
        if near and headroom and (cure := self._find_exemptions([], keep_fp32)):
            return Overflow(self._cause(max(near, key=self._peak), nearly=True), cure)
        self.outputs = outputs
        return None

    def _when_loud(self, halved: list[ir.Node], rounded: ir.Model) -> Overflow | None:
        """Only the original is run, since what it answers to such inputs may be of no use."""
        runs = [
            (run, loud)
            for run, loud in self._loud
            if not (loud.is_doubtful and self._takes_normalised_pixels(run))
        ]
        causes = self._overflowing(halved, runs)
        most = max(_FEW_WEIGHTS, _MOST_WEIGHTS * self._weights(halved))
        needs_samples = self._weights(causes) > most
        # These inputs may as well be normalised, so they cost a model its fp16 but not its engine.
        coarse = self._with_coarse_weights(rounded)
        for node, words in self._overflowing(halved + coarse, self._unbounded).items():
            causes.setdefault(node, words)
        if not causes:
            return None
        first, words = next(iter(causes.items()))
        cause = f"fp16 may overflow at {_place(first)} if {words}, and there are no samples"
        return Overflow(cause, None if needs_samples else list(map(label, causes)), needs_samples)

    def _with_coarse_weights(self, rounded: ir.Model) -> list[ir.Node]:
        """The layers that were given int4 or fp8 weights. Large offsets magnify their errors."""
        stored = constants(rounded.graph)
        added = (
            node.outputs[0]
            for node in walk(rounded.graph)
            if node.op_type == "DequantizeLinear" and node.outputs[0].name not in self._makers
            if node.inputs[0] in stored and stored[node.inputs[0]].dtype in _COARSE
        )
        names = _names(layer.outputs[0] for value in added for layer in value.consumers())
        return [n for n in self._nodes if n.op_type in LAYERS and n.outputs[0].name in names]

    def _overflowing(self, nodes: list[ir.Node], runs: _LoudRuns) -> dict[ir.Node, str]:
        """Each with the words of the first case that it overflows on."""
        causes: dict[ir.Node, str] = {}
        for run, loud in runs:
            wide = {
                x for x in run.keys() - self._constants if self._peak(x, [run]) > _SAFE_WHEN_LOUD
            }
            for node in nodes:
                if wide & _names([*node.inputs, *node.outputs]):
                    causes.setdefault(node, loud.words)
        return causes

    def _takes_normalised_pixels(self, loud: _Run) -> bool:
        """Training leaves a first layer's results modest on the inputs that a model is made for.

        A small or shallow model is not given the benefit of the doubt.
        """
        layers = [node for node in self._nodes if node.op_type in LAYERS]
        is_large = len(layers) > _FEW_LAYERS and self._weights(self._nodes) > _FEW_WEIGHTS
        return is_large and self._peak(name_of(layers[0].outputs[0]), [loud]) > _MODEST

    def _never_ran(self, halved: list[ir.Node]) -> Overflow | None:
        """Nothing is known of a branch that no case took, unless it only moves values."""
        idle = [node for node in halved if _names(node.outputs) & self._never_measured]
        if not (first := next((node for node in idle if node.op_type not in MOVING), None)):
            return None
        return Overflow(f"no input reached {_place(first)}", list(map(label, idle)))

    def _weights(self, nodes: Iterable[ir.Node]) -> int:
        read = {value for node in nodes for value in node.inputs}
        return sum(tensor.size for value, tensor in self._tensors.items() if value in read)

    def _cause(self, name: str, nearly: bool = False) -> str:
        readers = (each for each in self._nodes if name in _names(each.inputs))
        node = self._makers.get(name) or next(readers, None)
        place = _place(node) if node else f'tensor "{name}"'
        seen = "it gives infinity or NaN where the original does not"
        if (peak := self._peak(name)) > FP16_MAX or nearly:
            seen = f"the original reaches {peak:.3g} there, and fp16 ends at {FP16_MAX:.0f}"
        return f"fp16 {'nearly ' * nearly}overflows at {place}: {seen}"

    def _larger_than(self, size: float) -> list[str]:
        """In running order. A constant does not grow with the inputs, so it needs no headroom."""
        seen = dict.fromkeys(name for normal in self._normal for name in normal)
        return [name for name in seen if name not in self._constants and self._peak(name) > size]

    def _broken(self, rounded: ir.Model) -> list[str]:
        """The tensors, in running order, that have an infinity or NaN only in fp16."""
        # fp32 tensors too: an exempt node may divide by what fp16 rounded to zero.
        tensors = self._floats | {name + FP16.suffix for name in self._floats}
        session, broken = ProbedSession(rounded, tensors, sizes=False), []
        self.outputs = []
        for case, normal in zip(self._cases, self._normal, strict=True):
            records, outputs = session.run(case)
            self.outputs.append(outputs)
            for tensor, extremes in records:
                name = tensor.removesuffix(FP16.suffix)
                if name in normal and _is_worse(extremes, normal[name], name in self._masked):
                    broken.append(name)
        return list(dict.fromkeys(broken))

    def _find_exemptions(self, broken: list[str], keep_fp32: Sequence[str]) -> list[str] | None:
        """Exempt both ends of every large tensor, then convert again to see that it is enough."""
        wide, fp32_anyway = set(self._larger_than(_SAFE)), find_norms(self._original.graph).outputs
        for trial in range(_TRIALS):
            # What no large value explains is a small one rounded to zero, somewhere upstream.
            if trial or (broken and broken[0] not in wide):
                spoilt = set(broken)
                origins = {name for name in spoilt if spoilt.isdisjoint(self._sources({name}))}
                wide |= self._ancestors(origins, depth=2**trial)
            touching = (n for n in self._nodes if wide & _names([*n.inputs, *n.outputs]))
            labels = (label(node) for node in touching if node.outputs[0] not in fp32_anyway)
            exemptions = [each for each in dict.fromkeys(labels) if each not in keep_fp32]
            attempt = self._original.clone()
            to_half(attempt, [*keep_fp32, *exemptions], FP16)
            round_every_node(attempt.graph)
            try:
                broken = self._broken(attempt)
            except CannotRunGraph:
                return None
            if not broken:
                return exemptions
        return None

    def _sources(self, names: set[str]) -> set[str]:
        makers = (self._makers[name] for name in names if name in self._makers)
        return _names(value for node in makers for value in operands(node))

    def _ancestors(self, names: set[str], depth: int) -> set[str]:
        for _ in range(depth):
            names = names | self._sources(names)
        return names

    def _peak(self, name: str, runs: Sequence[_Run] = ()) -> float:
        """The largest finite magnitude in the original, a mask's stand-in for infinity aside."""
        found = [normal[name] for normal in runs or self._normal if name in normal]
        ends = [each.high for each in found]
        lows = (each.low for each in found if not math.isclose(each.low, _SMALL_MASK, rel_tol=0.02))
        ends += [] if name in self._masked else [-low for low in lows]
        return max(filter(math.isfinite, ends), default=0.0)

    def _find_masked(self) -> set[str]:
        """The tensors that carry a mask's stand-in, where a true -inf does no harm."""
        masked = _names(find_masks(self._original))
        for node in self._nodes:
            if not masked.isdisjoint(_names(node.inputs)):
                masked.update(
                    name
                    for name in _names(node.outputs)
                    for normal in self._normal
                    if normal.get(name, Extremes()).low < MASK_BELOW / 2
                )
        return masked


def _runs(oracle: Oracle, cases: Iterable[Loud]) -> _LoudRuns:
    runs = []
    for loud in cases:
        with suppress(CannotRunGraph):
            runs.append((oracle.extremes(loud.case), loud))
    return runs


def _place(node: ir.Node) -> str:
    return f'node "{label(node)}" ({node.op_type})'


def _names(values: Iterable[ir.Value | None]) -> set[str]:
    return set(map(name_of, values))


def _count_nan(tensors: _Run) -> int:
    return sum(each.nan for each in tensors.values())


def _is_worse(half: Extremes, normal: Extremes, masked: bool) -> bool:
    return not normal.nan and (
        half.nan
        or (half.high == math.inf and normal.high < _HUGE)
        or (half.low == -math.inf and normal.low > -_HUGE and not masked)
    )
