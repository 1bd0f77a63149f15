"""Finds where fp16 overflows inside a graph, or nearly does, and the nodes to keep in fp32."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from trtd.compiler.graph.dataset import Case
from trtd.compiler.graph.exemptions import label
from trtd.compiler.graph.model import OnnxModel
from trtd.compiler.graph.session import CannotRunGraph
from trtd.compiler.graph.traversal import constants, walk
from trtd.compiler.passes.fp16 import SUFFIX, to_fp16
from trtd.compiler.passes.fp16_norms import norm_outputs
from trtd.compiler.passes.fp16_range import FP16_MAX, MASK_BELOW
from trtd.compiler.passes.masks import find_masks
from trtd.compiler.verify.probes import Extremes, MeasuredModel, ProbedSession
from trtd.compiler.verify.rounding import round_every_node
from trtd.runtime.arrays import Array

_TRIALS = 5
# Real inputs reach higher than any few samples. A graph is left alone below the first size. One
# that passes it is known to have outliers, and gets more headroom.
_NEAR_THE_LIMIT, _SAFE = FP16_MAX / 16, FP16_MAX / 32
_HUGE = 1e30  # a sum of such values is infinite in fp32 too
_SMALL_MASK = -1e4  # what older exports add to padding


@dataclass(frozen=True)
class Overflow:
    cause: str
    cure: list[str] | None  # more nodes for `keep_fp32`, which were seen to be enough


class OverflowCheck:
    def __init__(
        self, measured: MeasuredModel, cases: Sequence[Case], harder: Iterable[Case]
    ) -> None:
        """Those of `harder` that the model is not made for, such as a negative Log, are dropped."""
        self._original = original = measured.model
        self._cases = list(cases)
        self.outputs: list[dict[str, Array]] = []  # Of a graph in which nothing was found.
        self._nodes = list(walk(original.graph.node))
        self._makers = {name: node for node in self._nodes for name in node.output if name}
        self._constants = constants(original.graph)
        self._fp32_anyway = norm_outputs(original)
        self._floats = measured.floats
        self._normal = list(map(measured.extremes, cases))
        for case in harder:
            with suppress(CannotRunGraph):
                normal = measured.extremes(case)
                if _count_nan(normal) <= _count_nan(self._normal[0]):
                    self._cases.append(case)
                    self._normal.append(normal)
        measured.free_sessions()  # Each holds a copy of the weights.
        self._masked = self._find_masked()

    def find(self, rounded: OnnxModel, keep_fp32: Sequence[str], headroom: bool) -> Overflow | None:
        """What overflows first in the converted graph; with `headroom`, also what comes near."""
        halved = {name for node in walk(rounded.graph.node) for name in node.output}
        near = [name for name in self._larger_than(_NEAR_THE_LIMIT) if name + SUFFIX in halved]
        past = [name for name in near if self._peak(name) > FP16_MAX]
        broken = past if past and headroom else self._broken(rounded)
        if broken:
            return Overflow(self._cause(broken[0]), self._find_exemptions(broken, keep_fp32))
        outputs = self.outputs
        if near and headroom and (cure := self._find_exemptions([], keep_fp32)):
            return Overflow(self._cause(max(near, key=self._peak), nearly=True), cure)
        self.outputs = outputs
        return None

    def _cause(self, name: str, nearly: bool = False) -> str:
        readers = (each for each in self._nodes if name in each.input)
        node = self._makers.get(name) or next(readers, None)
        place = f'node "{label(node)}" ({node.op_type})' if node else f'tensor "{name}"'
        seen = "it gives infinity or NaN where the original does not"
        if (peak := self._peak(name)) > FP16_MAX or nearly:
            seen = f"the original reaches {peak:.3g} there, and fp16 ends at {FP16_MAX:.0f}"
        return f"fp16 {'nearly ' * nearly}overflows at {place}: {seen}"

    def _larger_than(self, size: float) -> list[str]:
        """In running order. A constant does not grow with the inputs, so it needs no headroom."""
        seen = dict.fromkeys(name for normal in self._normal for name in normal)
        return [name for name in seen if name not in self._constants and self._peak(name) > size]

    def _broken(self, rounded: OnnxModel) -> list[str]:
        """The tensors, in running order, that have an infinity or NaN only in fp16."""
        # fp32 tensors too: an exempt node may divide by what fp16 rounded to zero.
        tensors = self._floats | {name + SUFFIX for name in self._floats}
        session, broken = ProbedSession(rounded, tensors, sizes=False), []
        self.outputs = []
        for case, normal in zip(self._cases, self._normal, strict=True):
            records, outputs = session.run(case)
            self.outputs.append(outputs)
            for tensor, extremes in records:
                name = tensor.removesuffix(SUFFIX)
                if name in normal and _is_worse(extremes, normal[name], name in self._masked):
                    broken.append(name)
        return list(dict.fromkeys(broken))

    def _find_exemptions(self, broken: list[str], keep_fp32: Sequence[str]) -> list[str] | None:
        """Exempt both ends of every large tensor, then convert again to see that it is enough."""
        wide = set(self._larger_than(_SAFE))
        for trial in range(_TRIALS):
            # What no large value explains is a small one rounded to zero, somewhere upstream.
            if trial or (broken and broken[0] not in wide):
                spoilt = set(broken)
                origins = {name for name in spoilt if spoilt.isdisjoint(self._sources({name}))}
                wide |= self._ancestors(origins, depth=2**trial)
            touching = (n for n in self._nodes if not wide.isdisjoint([*n.input, *n.output]))
            labels = (label(node) for node in touching if node.output[0] not in self._fp32_anyway)
            exemptions = [each for each in dict.fromkeys(labels) if each not in keep_fp32]
            attempt = self._original.copy()
            to_fp16(attempt, [*keep_fp32, *exemptions])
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
        return {name for node in makers for name in node.input if name}

    def _ancestors(self, names: set[str], depth: int) -> set[str]:
        for _ in range(depth):
            names = names | self._sources(names)
        return names

    def _peak(self, name: str) -> float:
        """The largest finite magnitude in the original, a mask's stand-in for infinity aside."""
        found = [normal[name] for normal in self._normal if name in normal]
        ends = [each.high for each in found]
        lows = (each.low for each in found if not math.isclose(each.low, _SMALL_MASK, rel_tol=0.02))
        ends += [] if name in self._masked else [-low for low in lows]
        return max(filter(math.isfinite, ends), default=0.0)

    def _find_masked(self) -> set[str]:
        """The tensors that carry a mask's stand-in, where a true -inf does no harm."""
        masked = set(find_masks(self._original))
        for node in self._nodes:
            if not masked.isdisjoint(node.input):
                masked.update(
                    name
                    for name in node.output
                    for normal in self._normal
                    if normal.get(name, Extremes()).low < MASK_BELOW / 2
                )
        return masked


def _count_nan(tensors: dict[str, Extremes]) -> int:
    return sum(each.nan for each in tensors.values())


def _is_worse(half: Extremes, normal: Extremes, masked: bool) -> bool:
    return not normal.nan and (
        half.nan
        or (half.high == math.inf and normal.high < _HUGE)
        or (half.low == -math.inf and normal.low > -_HUGE and not masked)
    )
