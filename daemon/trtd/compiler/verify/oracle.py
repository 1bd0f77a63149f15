"""The original model as the judge of whatever is made from it.

The gate, the proof of a repair and the search all ask an `Oracle` for cases, for the original's
outputs, and for a verdict. A worker keeps it between tasks, so that equal cases are run once.
"""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import onnx_ir as ir

from trtd.base.patterns import NOT_A_BATCH
from trtd.compiler.graph.constants import bind_inputs
from trtd.compiler.graph.growth import Growth
from trtd.compiler.graph.normalisation import normalise
from trtd.compiler.graph.operators import COUNTING, RANDOM, RANKING
from trtd.compiler.graph.session import CannotRunGraph, Session
from trtd.compiler.graph.storage import read_model, stored_tensors
from trtd.compiler.graph.structure import downstream, name_of, walk
from trtd.compiler.samples.dataset import Case, Dataset, least_batches
from trtd.compiler.samples.seeds import InputMaker, Ranges
from trtd.compiler.verify.comparison import Comparison, Outputs, UnstableOutputs, compare
from trtd.compiler.verify.probes import Extremes, ProbedSession, float_tensors, overall
from trtd.runtime.protocol import Range

_MOST_CASES = 8
_FEWEST_HELD_OUT = 2  # One case says too little to overrule several.
_ENOUGH_BYTES = 64 << 20  # of inputs and outputs; large cases need fewer to say as much
_ENOUGH_NOISE = 1_000_000  # input values
_SHORTEST_AXIS = 8  # Over a single token, attention is the identity and hides every fault in it.

# What a worker keeps between tasks.
_KEPT_ORACLES = 2  # A model, and its repair.
_KEPT_WEIGHT_BYTES = 128 << 20  # in a session, or in a graph that could not leave them on disk
_KEPT_OUTPUT_BYTES = 32 << 20
_KEPT_CASES = 64
_kept: dict[object, "Oracle"] = {}
_T = TypeVar("_T")


class Reference(NamedTuple):
    inputs: Case
    expected: Outputs


class CaseSpec(NamedTuple):
    """What cases are made from: the user's samples, if any, and a profile's ranges."""

    data: Path | None
    shapes: Ranges
    values: Ranges

    def samples(self, maker: InputMaker, batches: Mapping[str, int] = {}) -> Iterator[Case]:
        """In the smallest batches that the profile allows, unless others are given."""
        if self.data:
            dataset = Dataset.open(self.data, maker.inputs, "the sample data")
            yield from dataset.cases(batches or least_batches(self.shapes), self.shapes)

    def fits(self, case: Case) -> bool:
        sizes = [(list(case[name].shape), each) for name, each in self.shapes.items()]
        sizes += [(case[name].ravel().tolist(), each) for name, each in self.values.items()]
        return all(_within(*each) for each in sizes)


@dataclass(frozen=True)
class References:
    for_graph: list[Reference]
    for_engine: list[Reference]  # these fit the profile
    notes: list[str] = field(default_factory=list)
    are_seeded: bool = False


class Oracle:
    """Run the original inside `with oracle`, whose end frees the session of a large model.

    `model` is shared between tasks, so change only a clone of it.
    """

    def __init__(self, model: ir.Model, keep_fp32: set[str] | None = None) -> None:
        """`keep_fp32` is what the model's functions were inlined with, if it has any."""
        self.model, self._keep_fp32 = model, keep_fp32
        # A session's random numbers differ from run to run, even with a seed.
        self._is_repeatable = not seed_random_nodes(model.graph)
        tensors = stored_tensors(model)
        self._weight_bytes = sum(each.nbytes for each in tensors)
        self._held_bytes = sum(t.nbytes for t in tensors if not isinstance(t, ir.ExternalTensor))
        self._plain: Session | None = None
        self._probed: ProbedSession | None = None
        self._outputs: dict[bytes, Outputs] = {}
        self._extremes: dict[bytes, dict[str, Extremes]] = {}

    @classmethod
    def of(cls, path: Path, fixed: Mapping[str, object], keep_fp32: Collection[str]) -> "Oracle":
        """The one that is kept for this file with these inputs fixed, or else a new one."""
        stamp = (path := path.resolve()).stat()
        key = path, stamp.st_ino, stamp.st_size, stamp.st_mtime_ns, repr(fixed)
        oracle = _kept.pop(key, None)
        for other in _kept.values():
            other.close()
        if not oracle or oracle._keep_fp32 not in (None, set(keep_fp32)):
            model = read_model(path)
            inlined_with = set(keep_fp32) if model.functions else None
            bind_inputs(model.graph, fixed)
            normalise(model, keep_fp32)
            oracle = cls(model, inlined_with)
        if oracle._is_repeatable and oracle._held_bytes <= _KEPT_WEIGHT_BYTES:
            _remember(_kept, key, oracle, _KEPT_ORACLES)
        return oracle

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._weight_bytes > _KEPT_WEIGHT_BYTES:
            self.close()

    @cached_property
    def maker(self) -> InputMaker:
        return InputMaker(self.model.graph)

    @cached_property
    def _growth(self) -> Growth:
        return Growth(self.model)

    @cached_property
    def unstable(self) -> UnstableOutputs:
        return unstable_outputs(self.model.graph)

    @cached_property
    def floats(self) -> set[str]:
        """The tensors that `extremes` measures."""
        return float_tensors(self.model.graph)

    def references(self, spec: CaseSpec, engine_runs: bool, measures: bool = False) -> References:
        """The gate's cases. Raises `CannotRunGraph` if there are none to be had.

        With `measures`, their `extremes` are found in the same runs.
        """
        samples = spec.samples(self.maker)

        def seeded() -> list[Reference]:
            # A second item of a batch says no more of a graph than a second case does. An engine's
            # kernels may differ with the batch.
            least = spec.shapes if engine_runs else _with_least_batch(self.model.graph, spec.shapes)
            # Axes may depend on each other in ways that only opt is known to suit.
            with suppress(CannotRunGraph):
                return seeded_at(lengthened(least))
            return seeded_at(spec.shapes)

        def seeded_at(shapes: Ranges) -> list[Reference]:
            cases = self.maker.seeded(shapes, spec.values)
            # The second is the first with padding.
            return self._first_references(enough_of(cases, fewest=2), measures)

        note = "accuracy was checked on seeded inputs only; set verify.data to use real ones"
        try:
            real = self._first_references(samples, measures)
        except CannotRunGraph as error:
            real = []
            note = f"the model does not run on the sample data, so seeded inputs were used: {error}"
        if not real:
            made_up = seeded()
            return References(made_up, made_up, [note], are_seeded=True)
        if fitting := [each for each in real if spec.fits(each.inputs)]:
            return References(real, fitting)
        misfit = "the sample data fits no shape of this profile, so the engine"
        try:
            return References(real, seeded(), [f"{misfit} is checked on seeded inputs"])
        except CannotRunGraph as error:
            note = f"{misfit} is not checked; seeded inputs fail too: {error}"
            return References(real, [], [note])

    def held_out(self, spec: CaseSpec, used: References) -> list[Reference]:
        """The cases after the gate's: as many as it used, if there are that many more."""
        if used.are_seeded:
            sizes = {name: list(array.shape) for name, array in used.for_graph[0].inputs.items()}
            cases = self.maker.seeded(exactly(sizes), spec.values)
        else:
            cases = spec.samples(self.maker)
        count = len(used.for_graph)
        others = list(islice(cases, count, count + max(count, _FEWEST_HELD_OUT)))
        return [Reference(x, self.run(x)) for x in others if len(others) >= _FEWEST_HELD_OUT]

    def judge(
        self,
        references: Sequence[Reference],
        candidate: Callable[[Case], Outputs] | Sequence[Outputs],
        min_cosine: float,
        unstable: UnstableOutputs | None = None,
    ) -> Comparison:
        """`candidate` runs a case, or is the outputs of each. `unstable` is the original's."""
        if callable(candidate):
            candidate = [candidate(each.inputs) for each in references]
        expected = [each.expected for each in references]
        return compare(expected, candidate, min_cosine, unstable or self.unstable)

    def open(self) -> None:
        """Raises `CannotRunGraph` if ONNX Runtime cannot load the original at all."""
        if not self._plain and not self._probed:
            self._plain = Session(self.model)

    def close(self) -> None:
        """Each session holds a copy of the weights."""
        self._plain = self._probed = None

    def run(self, case: Case, measures: bool = False) -> Outputs:
        """The original's outputs, which must not be changed."""
        key = _digest(case)
        if key in self._outputs:
            return self._outputs[key]
        if measures or self._probed:
            with suppress(CannotRunGraph):  # It may still run without probes.
                return self._measure(case, key)
        self._growth.check(case)
        self._plain = self._plain or Session(self.model)
        return self._keep(key, self._plain.run(case))

    def extremes(self, case: Case) -> dict[str, Extremes]:
        """Of each of the original's fp32 tensors, in running order."""
        if (key := _digest(case)) not in self._extremes:
            self._measure(case, key)
        return self._extremes[key]

    def _measure(self, case: Case, key: bytes) -> Outputs:
        self._growth.check(case)
        if not self._probed:
            self.close()
            self._probed = ProbedSession(self.model, self.floats, sizes=True)
        records, outputs = self._probed.run(case)
        _remember(self._extremes, key, overall(records), _KEPT_CASES)
        return self._keep(key, outputs)

    def _keep(self, key: bytes, outputs: Outputs) -> Outputs:
        if self._is_repeatable and all(isinstance(each, np.ndarray) for each in outputs.values()):
            _remember(self._outputs, key, outputs, _KEPT_CASES)
            while sum(map(_bytes, self._outputs.values())) > _KEPT_OUTPUT_BYTES:
                del self._outputs[next(iter(self._outputs))]
        return outputs

    def _first_references(self, cases: Iterable[Case], measures: bool) -> list[Reference]:
        references, size = [], 0
        for case in islice(cases, _MOST_CASES):
            expected = self.run(case, measures)
            for name, value in expected.items():
                if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
                    raise CannotRunGraph(f'output "{name}" is not a numeric tensor')
            references.append(Reference(case, expected))
            if (size := size + _bytes(case) + _bytes(expected)) >= _ENOUGH_BYTES:
                break
        return references


def unstable_outputs(graph: ir.Graph) -> UnstableOutputs:
    def after(operators: frozenset[str]) -> tuple[str, ...]:
        reached = downstream(graph, lambda node: node.op_type in operators)
        return tuple(name_of(output) for output in graph.outputs if output in reached)

    return UnstableOutputs(random=after(RANDOM), ranked=after(RANKING), counted=after(COUNTING))


def seed_random_nodes(graph: ir.Graph) -> list[ir.Node]:
    """With one seed, two graphs draw the same numbers. Returns the nodes that may draw any."""
    # Dropout draws only in training, which its third input switches on.
    nodes = [
        n for n in walk(graph) if n.op_type in RANDOM or (n.op_type == "Dropout" and n.inputs[2:])
    ]
    for node in nodes:
        if node.op_type in RANDOM and "seed" not in node.attributes:
            node.attributes.add(ir.AttrFloat32("seed", 1.0))
    return nodes


def enough_of(cases: Iterable[Case], fewest: int) -> Iterator[Case]:
    """Of made-up cases. One large image holds as much noise as many small ones."""
    size = 0
    for count, case in enumerate(cases):
        if count >= fewest and size >= _ENOUGH_NOISE:
            return
        size += sum(array.size for array in case.values())
        yield case


def exactly(sizes: Mapping[str, list[int]]) -> Ranges:
    return {name: Range(min=each, opt=each, max=each) for name, each in sizes.items()}


def lengthened(shapes: Ranges) -> Ranges:
    """Axes of size 1 at opt grow, as far as the profile allows."""

    def sizes(given: Range) -> list[int]:
        ends = enumerate(zip(given["opt"], given["max"], strict=True))
        return [
            opt if opt > 1 else min(most, _SHORTEST_AXIS if axis else 1)
            for axis, (opt, most) in ends
        ]

    return exactly({name: sizes(given) for name, given in shapes.items()})


def _with_least_batch(graph: ir.Graph, shapes: Ranges) -> Ranges:
    """A first axis may also count steps or points, and a sum over those grows with it."""
    firsts = {value.name: _first_axis(value) for value in graph.inputs}
    kept = set(map(_first_axis, graph.outputs))

    def least(name: str, given: Range) -> Range:
        axis = firsts.get(name, "")
        is_batch = "batch" in axis.lower() or (
            len(given["opt"]) > 3 and not NOT_A_BATCH.search(axis)
        )
        if not axis or not is_batch or kept != {axis}:
            return given
        return {**given, "opt": [max(given["min"][0], 1), *given["opt"][1:]]}

    return {name: least(name, given) for name, given in shapes.items()}


def _first_axis(value: ir.Value) -> str:
    """Its name, if it has one."""
    size = next(iter(value.shape or ()), None)
    return size.value or "" if isinstance(size, ir.SymbolicDim) else ""


def _within(sizes: list[int], allowed: Range) -> bool:
    return len(sizes) == len(allowed["min"]) and all(
        least <= size <= most
        for least, size, most in zip(allowed["min"], sizes, allowed["max"], strict=True)
    )


def _digest(case: Case) -> bytes:
    digest = hashlib.sha256()
    for name, array in sorted(case.items()):
        digest.update(repr((name, array.dtype, array.shape)).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()


def _bytes(arrays: Outputs) -> int:
    return sum(array.nbytes for array in arrays.values())


def _remember(kept: dict[Any, _T], key: object, value: _T, most: int) -> None:
    kept[key] = value
    if len(kept) > most:
        del kept[next(iter(kept))]
