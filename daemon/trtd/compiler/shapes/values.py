"""Chooses ranges for the inputs whose values are sizes, by what each value sizes."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtd.compiler.graph.operators import sizing_positions
from trtd.compiler.graph.session import CannotRunGraph
from trtd.compiler.graph.size_inputs import count_of, sizing_candidates
from trtd.compiler.graph.structure import name_of, walk
from trtd.compiler.graph.tracer import Trace, load_for_tracing
from trtd.compiler.samples.seeds import Shapes
from trtd.compiler.shapes.analysis import choose_shapes
from trtd.compiler.shapes.chooser import MOST_MEMORY
from trtd.compiler.shapes.findings import Found
from trtd.compiler.shapes.prover import Prover
from trtd.runtime.protocol import ChosenAxis, Range, ShapesRequest, ShapesResult

_PROBE = 16  # Large enough that a stride or a rounding does not hide a change of it.
_MOST_TOP_K = 3840  # TensorRT's limit.
_FACTORS = (("Resize", 2), ("Range", 2))
_MIN, _OPT, _MAX = range(3)

Element = tuple[str, int]  # An input, and a place in it.
Numbers = Mapping[Element, int]


class Purpose(NamedTuple):
    name: str
    span: tuple[int, int, int]
    # A node and an axis of its first input, if the size of that axis is the limit.
    within: tuple[ir.Node, int] | None = None


_SIDE = Purpose("the side of an image", (1, 1024, 4096))
_BATCH = Purpose("a batch", (1, 1, 8))
_LENGTH = Purpose("a length", (1, 128, 4096))
_REPEATS = Purpose("a factor", (1, 2, 16))
_FAR = 2**31 - 1
_START = Purpose("a start", (0, 0, _FAR))
_POSITION = Purpose("a position", (0, 0, 4095))
_END = Purpose("an end", (1, _FAR, _FAR))
_OFFSET = Purpose("an offset", (0, _FAR, _FAR))
_PADDING = Purpose("padding", (0, 1, 512))


def choose_values(request: ShapesRequest, integers: Collection[str]) -> Found:
    """The axes are chosen twice: to see what each value sizes, and then to suit the largest."""
    model, written = load_for_tracing(Path(request["model"]), request["fixed"]), request["values"]
    inputs = [each for each in sizing_candidates(model.graph, integers) if each.name not in written]
    elements = [(name_of(each), at) for each in inputs for at in range(count_of(each))]

    def with_values(numbers: Numbers) -> ShapesResult:
        if not request["axes"]:
            return ShapesResult(axes=[], notes=[], error=None, switches=[])
        given = {n: Range(min=v, opt=v, max=v) for n, v in _by_input(numbers).items()}
        return choose_shapes({**request, "values": written | given})

    if not elements or (first := with_values(dict.fromkeys(elements, 1)))["error"]:
        return Found()
    try:
        chooser = _Chooser(Prover(model, {}), written)
    except CannotRunGraph:  # The analysis of its axes reports this.
        return Found()
    usual = _corners(model.graph, first["axes"])[_OPT]
    if not chooser.find_purposes(elements, usual):
        return Found()
    chooser.fit_memory(usual)
    last = with_values(chooser.largest())
    axes = [] if last["error"] else _from_the_least(first["axes"], last["axes"])
    if last["error"] or not chooser.fit_corners(_corners(model.graph, axes)):
        return Found()
    notes = [*chooser.notes(), *last["notes"]]
    return Found(values=chooser.ranges(), axes=axes, notes=notes)


def _from_the_least(first: list[ChosenAxis], last: list[ChosenAxis]) -> list[ChosenAxis]:
    """Large values may need long axes, but the min is that of the least values."""
    pairs = [(a["span"][_MIN], b) for a, b in zip(first, last, strict=True)]
    if any(least > axis["span"][_MIN] for least, axis in pairs):
        return last
    return [
        {**axis, "span": [least, *axis["span"][1:]], "reason": axis["reason"].partition(";")[0]}
        if least < axis["span"][_MIN]
        else axis
        for least, axis in pairs
    ]


def _corners(graph: ir.Graph, axes: list[ChosenAxis]) -> list[Shapes]:
    """Every input's shape at min, opt and max."""
    spans = {tuple(place): axis["span"] for axis in axes for place in axis["places"]}
    return [
        {
            name_of(value): tuple(
                size if isinstance(size, int) else spans[name_of(value), position][bound]
                for position, size in enumerate(value.shape or ())
            )
            for value in graph.inputs
        }
        for bound in range(3)
    ]


@dataclass
class _Chooser:
    prover: Prover
    written: Mapping[str, Range]

    def __post_init__(self) -> None:
        self.purposes: dict[Element, Purpose] = {}
        self.bounds: list[dict[Element, int]] = [{}, {}, {}]

    def find_purposes(self, elements: list[Element], shapes: Shapes) -> bool:
        """A value that moves a size only together with other data makes no shape tensor."""
        # A trace stops at a fault, and so may not reach what a later value sizes.
        probes = (dict.fromkeys(elements, _PROBE), dict.fromkeys(elements, 1))
        found = {
            element: next(filter(None, (self._purpose(element, p, shapes) for p in probes)), None)
            for element in elements
        }
        names = {name for (name, _), purpose in found.items() if purpose}
        self.purposes = {e: purpose or _LENGTH for e, purpose in found.items() if e[0] in names}
        self.bounds = [{e: p.span[n] for e, p in self.purposes.items()} for n in range(3)]
        return bool(names)

    def fit_memory(self, shapes: Shapes) -> None:
        """One item gets half of what a run may need, so that the axes have room to grow."""
        growing = self._narrowed(self.largest(), shapes, MOST_MEMORY // 2)
        self.bounds[_MAX] |= {e: n for e, n in growing.items() if not self.purposes[e].within}

    def largest(self) -> dict[Element, int]:
        """The values that cost most, and that ask nothing of an axis."""
        return {e: self.bounds[_MIN if p.within else _MAX][e] for e, p in self.purposes.items()}

    def fit_corners(self, corners: list[Shapes]) -> bool:
        """Whether there are ranges, of more than one value, that run at all three."""
        if self._trace(least := self.bounds[_MIN], corners[_MIN]).fault:
            return False
        for bound in (_MAX, _OPT):
            shapes, wanted = corners[bound], dict(self.bounds[bound])
            trace = self._trace(least, shapes)
            for element, purpose in self.purposes.items():
                most = min(self.bounds[_MAX][element], _limit(purpose, trace))
                wanted[element] = max(min(wanted[element], most), least[element])
            self.bounds[bound] = self._narrowed(wanted, shapes, MOST_MEMORY)
        return self.bounds[_MAX] != least

    def ranges(self) -> dict[str, Range]:
        least, usual, most = map(_by_input, self.bounds)
        return {n: Range(min=least[n], opt=usual[n], max=most[n]) for n in least}

    def notes(self) -> Iterator[str]:
        for name, given in self.ranges().items():
            purposes = dict.fromkeys(p.name for e, p in self.purposes.items() if e[0] == name)
            bounds = ", ".join(f"{bound} = {numbers}" for bound, numbers in given.items())
            yield f"inputs.{name}.values = {{ {bounds} }}: a guess for {' and '.join(purposes)}"

    def _narrowed(self, wanted: Numbers, shapes: Shapes, more_memory: int) -> dict[Element, int]:
        """The furthest point from the least values towards `wanted` that runs, and fits."""
        least, steps = self.bounds[_MIN], max(wanted.values())
        self._trace(least, shapes)
        most_memory = self.prover.memory(shapes) + more_memory

        def holds(numbers: Numbers) -> bool:
            runs = not self._trace(numbers, shapes).fault
            return runs and self.prover.memory(shapes) <= most_memory

        def at(step: int) -> dict[Element, int]:
            return {e: least[e] + (n - least[e]) * step // (steps or 1) for e, n in wanted.items()}

        if holds(wanted):
            return dict(wanted)
        good, bad = 0, steps
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (middle, bad) if holds(at(middle)) else (good, middle)
        return at(good)

    def _trace(self, numbers: Numbers, shapes: Shapes) -> Trace:
        """The prover keeps these values."""
        own = {name: each["opt"] for name, each in self.written.items()}
        self.prover.values = own | _by_input(numbers)
        return self.prover.trace(shapes)

    def _purpose(self, element: Element, base: Numbers, shapes: Shapes) -> Purpose | None:
        moved = {**base, element: 2 * base[element]}
        before, after = self._trace(base, shapes), self._trace(moved, shapes)
        found = []
        for node in walk(self.prover.model.graph):
            for operand in sizing_positions(node.op_type, len(node.inputs), len(node.outputs)):
                value = node.inputs[operand] if operand < len(node.inputs) else None
                one, other = before.of(value).data, after.of(value).data
                if one is None or other is None or one.shape != other.shape:
                    continue
                for place in np.flatnonzero(one != other)[:1].tolist():
                    slope = (other.flat[place] - one.flat[place]) / base[element]
                    purpose = _purpose_at(node, operand, place, one.size, before)
                    if purpose is _PADDING and one.flat[place] < slope * base[element]:
                        purpose = _SIDE if one.size >= 8 else _LENGTH  # The size to pad to.
                    found.append((slope != 1, purpose is not _SIDE, _scaled(purpose, slope)))
        starts, ends = ({p.within for *_, p in found if p.name == k.name} for k in (_START, _END))
        if starts and (others := [p for *_, p in found if p.within in ends - starts]):
            return _OFFSET._replace(within=others[0].within)  # One part ends where another starts.
        if any(w and before.of(w[0].inputs[0]).is_weight for w in starts & ends):
            return _POSITION  # In a table, whose rows it shares with the length that is read.
        # What takes the value as it is says most of it.
        return min(found, key=lambda each: each[:2])[2] if found else None


def _purpose_at(node: ir.Node, operand: int, place: int, count: int, trace: Trace) -> Purpose:
    operator = node.op_type
    if operator == "TopK":
        axis = node.attributes.get_int("axis", -1)
        return Purpose("a count of the largest", (1, 10, _MOST_TOP_K), (node, axis))
    if operator == "Slice" and operand in (1, 2):
        axes = trace.of(node.inputs[3]).data if len(node.inputs) > 3 and node.inputs[3] else None
        within = node, place if axes is None else int(axes.flat[place])
        return (_START if operand == 1 else _END)._replace(within=within)
    if operator == "Pad":
        return _PADDING
    if operator in ("Slice", "Tile", "Upsample") or (operator, operand) in _FACTORS:
        return _REPEATS
    if operator in ("AffineGrid", "Col2Im", "Resize") or (count >= 4 and place >= count - 2):
        return _BATCH if count >= 4 and place == 0 else _SIDE
    if operator == "Range" and operand == 0:
        return _POSITION
    return _BATCH if count > 2 and place == 0 else _LENGTH


def _scaled(purpose: Purpose, slope: float) -> Purpose:
    """For a value that is multiplied on its way."""
    if slope <= 1 or purpose.within:
        return purpose
    least, usual, most = (max(int(size / slope), purpose.span[_MIN]) for size in purpose.span)
    return purpose._replace(span=(least, usual, most))


def _limit(purpose: Purpose, trace: Trace) -> int:
    if purpose.within:
        node, axis = purpose.within
        if sizes := trace.of(node.inputs[0]).sizes:
            return sizes[axis] - (purpose.name == _START.name)
    return min(purpose.span[_MAX], _LENGTH.span[_MAX])


def _by_input(numbers: Numbers) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for (name, _), number in numbers.items():
        found.setdefault(name, []).append(number)
    return found
