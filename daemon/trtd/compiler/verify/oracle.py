"""The original model as the judge of whatever is made from it.

The gate, the proof of a repair and the search all ask an `Oracle` for cases, for the original's
outputs, and for a verdict. A worker keeps it between tasks, so that equal cases are run once.
"""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import onnx_ir as ir

from trtd.base.accuracy import Limits
from trtd.compiler.graph.constants import bind_inputs
from trtd.compiler.graph.growth import Growth
from trtd.compiler.graph.normalisation import normalise
from trtd.compiler.graph.session import CannotRunGraph, Session
from trtd.compiler.graph.storage import read_model, stored_tensors
from trtd.compiler.samples.dataset import Case, Dataset, least_batches
from trtd.compiler.samples.seeds import InputMaker, Ranges
from trtd.compiler.verify.comparison import (
    LEAST_VARIATION,
    NO_SCORES,
    Answers,
    Comparison,
    Outputs,
    compare,
    size_of,
)
from trtd.compiler.verify.measures import Purpose
from trtd.compiler.verify.probes import Extremes, ProbedSession, float_tensors, overall
from trtd.compiler.verify.purposes import purposes_of
from trtd.runtime import parent_link
from trtd.runtime.protocol import Range

_ENOUGH_NOISE = 1_000_000  # input values
_SHORTEST_AXIS = 8  # Over a single token, attention is the identity and hides every fault in it.

# What a worker keeps between tasks.
_KEPT_ORACLES = 2  # A model, and its repair.
_KEPT_WEIGHT_BYTES = 128 << 20  # in a session, or in a graph that could not leave them on disk
_KEPT_OUTPUT_BYTES = 32 << 20
_KEPT_CASES = 128
_kept: dict[object, "Oracle"] = {}
parent_link.forgetting.append(_kept.clear)
_T = TypeVar("_T")


class Reference(NamedTuple):
    inputs: Case
    expected: Outputs
    scores: Outputs = NO_SCORES  # That the labels among the outputs were chosen from.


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


class Oracle:
    """Run the original inside `with oracle`, whose end frees the session of a large model.

    `model` is shared between tasks, so change only a clone of it.
    """

    def __init__(self, model: ir.Model, keep_fp32: set[str] | None = None) -> None:
        """`keep_fp32` is what the model's functions were inlined with, if it has any."""
        self.model, self._keep_fp32 = model, keep_fp32
        tensors = stored_tensors(model)
        self.weight_bytes = sum(each.nbytes for each in tensors)
        self._held_bytes = sum(t.nbytes for t in tensors if not isinstance(t, ir.ExternalTensor))
        self._plain: Session | None = None
        self._probed: ProbedSession | None = None
        self._purposes: dict[frozenset[int], dict[str, Purpose]] = {}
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
        if oracle._held_bytes <= _KEPT_WEIGHT_BYTES:
            _remember(_kept, key, oracle, _KEPT_ORACLES)
        return oracle

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.weight_bytes > _KEPT_WEIGHT_BYTES:
            self.close()

    @cached_property
    def maker(self) -> InputMaker:
        return InputMaker(self.model.graph)

    @cached_property
    def _growth(self) -> Growth:
        return Growth(self.model)

    @cached_property
    def _observed(self) -> ir.Model:
        """With more outputs: the scores that its labels are chosen from."""
        names = {each.chosen_by for each in self.purposes().values()} - {"", *self.purposes()}
        if not names:
            return self.model
        model = self.model.clone()
        values = ir.convenience.create_value_mapping(model.graph)
        model.graph.outputs.extend(values[name] for name in sorted(names))
        return model

    @cached_property
    def floats(self) -> set[str]:
        """The tensors that `extremes` measures."""
        return float_tensors(self.model.graph)

    def judge(
        self,
        references: Iterable[Reference],
        candidate: Callable[[Case], Outputs] | Sequence[Outputs],
        limits: Limits,
        classes: Collection[int] = (),
        least_variation: float = LEAST_VARIATION,
    ) -> Comparison:
        """`candidate` runs a case, or is the outputs of each. `classes` is as in `Criteria`."""
        if callable(candidate):
            cases = (Answers(x.expected, candidate(x.inputs), x.scores) for x in references)
        else:
            pairs = zip(references, candidate, strict=True)
            cases = (Answers(x.expected, actual, x.scores) for x, actual in pairs)
        return compare(cases, limits, self.purposes(classes), least_variation)

    def purposes(self, classes: Collection[int] = ()) -> dict[str, Purpose]:
        if (key := frozenset(classes)) not in self._purposes:
            self._purposes[key] = purposes_of(self.model.graph, key)
        return self._purposes[key]

    def open(self) -> None:
        """Raises `CannotRunGraph` if ONNX Runtime cannot load the original at all."""
        if not self._plain and not self._probed:
            self._plain = Session(self._observed)

    def close(self) -> None:
        """Each session holds a copy of the weights."""
        self._plain = self._probed = None

    def run(self, case: Case) -> Outputs:
        """The original's outputs, which must not be changed."""
        found = self._run(case, measures=False)
        return {name: found[name] for name in self.purposes()}

    def reference(self, case: Case, measures: bool = False) -> Reference:
        """With `measures`, its `extremes` are found in the same run."""
        found, purposes = self._run(case, measures), self.purposes()
        for name in purposes:
            if not isinstance(found[name], np.ndarray) or found[name].dtype.kind not in "biuf":
                raise CannotRunGraph(f'output "{name}" is not a numeric tensor')
        scores = {x.chosen_by: found[x.chosen_by] for x in purposes.values() if x.chosen_by}
        return Reference(case, {name: found[name] for name in purposes}, scores)

    def _run(self, case: Case, measures: bool) -> Outputs:
        key = _digest(case)
        if key in self._outputs:
            return self._outputs[key]
        if measures or self._probed:
            with suppress(CannotRunGraph):  # It may still run without probes.
                return self._measure(case, key)
        self._growth.check(case)
        self._plain = self._plain or Session(self._observed)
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
            self._probed = ProbedSession(self._observed, self.floats, sizes=True)
        records, outputs = self._probed.run(case)
        _remember(self._extremes, key, overall(records), _KEPT_CASES)
        return self._keep(key, outputs)

    def _keep(self, key: bytes, outputs: Outputs) -> Outputs:
        if all(isinstance(each, np.ndarray) for each in outputs.values()):
            _remember(self._outputs, key, outputs, _KEPT_CASES)
            while size_of(*self._outputs.values()) > _KEPT_OUTPUT_BYTES:
                del self._outputs[next(iter(self._outputs))]
        return outputs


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


def _remember(kept: dict[Any, _T], key: object, value: _T, most: int) -> None:
    kept[key] = value
    if len(kept) > most:
        del kept[next(iter(kept))]
