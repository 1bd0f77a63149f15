"""Runs a loaded engine: at its profile's bounds, or on the accuracy gate's samples."""

from __future__ import annotations

import statistics
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from trtd.runtime import parent_link, protocol
from trtd.runtime.protocol import index_in_use, profiles_of

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Arrays = dict[str, NDArray[Any]]
_Bound = Literal["min", "opt", "max"]
_BOUNDS: tuple[_Bound, ...] = ("min", "opt", "max")
_MOST_TIMED_RUNS = 20
_ENOUGH_SECONDS = 0.2


class CannotRunEngine(Exception):
    """NumPy cannot hold one of its tensors. That says nothing about the engine."""


class Engine(Protocol):
    def inputs(self) -> list[protocol.Binding]: ...

    def numpy_type(self, binding: protocol.Binding) -> Any:
        """Of an array that it takes for this input."""

    def prepare(self) -> None:
        """Get ready to run."""

    def select(self, profile: int) -> None:
        """Run in the profile with this index from now on. At first it is 0."""

    def run(self, inputs: Arrays, case: str) -> Arrays:
        """`case` says in a refusal what was being run."""

    def save_kernels(self, file: Path) -> bool:
        """Write its runtime cache, if it has one. Returns whether it began with a good one."""


class Backend(Protocol):
    def build(self, request: protocol.BuildRequest) -> protocol.BuildResult: ...

    def load(self, request: protocol.RunRequest) -> Engine: ...


def run_engine(engine: Engine, request: protocol.RunRequest) -> protocol.RunResult:
    if request["run"] == "nothing":
        return {"verified": "loaded", "notes": [], "milliseconds": [], "had_cache": False}
    milliseconds = []
    try:
        engine.prepare()
        if request["run"] == "samples":
            engine.select(index_in_use(request["recipe"]))
            _run_samples(engine)
        else:
            for index, profile in enumerate(profiles_of(request["recipe"])):
                engine.select(index)
                milliseconds.append(_run_bounds(engine, profile))
    except CannotRunEngine as obstacle:
        note = f"the engine was loaded but not run: {obstacle}"
        return {"verified": "loaded", "notes": [note], "milliseconds": [], "had_cache": False}
    had_cache = engine.save_kernels(Path(protocol.RUNTIME_CACHE))
    return {
        "verified": "outputs",
        "notes": [],
        "milliseconds": milliseconds,
        "had_cache": had_cache,
    }


def _run_bounds(engine: Engine, profile: protocol.ProfileRanges) -> float:
    """Returns the latency at the opt shapes."""
    where = profile["name"] and f' in the profile "{profile["name"]}"'
    for bound in _BOUNDS if profile["shapes"] or profile["values"] else _BOUNDS[1:2]:
        parent_link.report(f"running at the {bound} shapes")
        _run(engine, _zeros(engine, profile, bound), f"its {bound} shapes{where}")
    return _latency(engine, _zeros(engine, profile, "opt"), f"its opt shapes{where}")


def _zeros(engine: Engine, profile: protocol.ProfileRanges, bound: _Bound) -> Arrays:
    """Zero is a valid index into any table."""
    import numpy as np

    shapes, values, inputs = profile["shapes"], profile["values"], {}
    for binding in engine.inputs():
        name = binding["name"]
        shape = shapes[name][bound] if name in shapes else binding["shape"]
        try:
            inputs[name] = np.zeros(shape, engine.numpy_type(binding))
        except TypeError as error:
            raise CannotRunEngine(f'NumPy cannot make the input "{name}": {error}') from None
        if name in values:
            inputs[name].flat[:] = values[name][bound]
    return inputs


def _latency(engine: Engine, inputs: Arrays, case: str) -> float:
    _run(engine, inputs, case)  # The first run after a change of shape is slower.
    seconds: list[float] = []
    while len(seconds) < _MOST_TIMED_RUNS and sum(seconds) < _ENOUGH_SECONDS:
        began = time.perf_counter()
        _run(engine, inputs, case)
        seconds.append(time.perf_counter() - began)
    return round(1000 * statistics.median(seconds), 4)


def _run_samples(engine: Engine) -> None:
    from trtd.runtime.arrays import load_arrays, save_arrays

    for case in sorted(Path(protocol.SAMPLES).glob("*.inputs.npz")):
        outputs = _run(engine, load_arrays(case), "the sample inputs")
        save_arrays(case.with_name(case.name.replace("inputs", "actual")), outputs)


def _run(engine: Engine, inputs: Arrays, case: str) -> Arrays:
    with parent_link.limited_run(sum(array.nbytes for array in inputs.values())):
        return engine.run(inputs, case)
