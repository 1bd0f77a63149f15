"""Loads engines and graphs as they are needed, with the code that checks them before publishing."""

import contextlib
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtd.base.errors import TrtdError, quoted
from trtd.base.modes import Values
from trtd.client._engines import Engine, PublishedEngines, Shapes, fixed_inputs_of

if TYPE_CHECKING:
    from trtd.runtime.checks import Arrays
    from trtd.runtime.checks import Engine as Loaded
    from trtd.runtime.protocol import RunRequest

_MOST_AXES = 8  # TensorRT's limit, and so the length of the longest shape tensor.
_CASE = "these inputs"
_FLOATS = ("float16", "float32")


class CannotLoad(TrtdError):
    """As opposed to an engine that loads, and fails on some inputs."""


class Runners:
    def __init__(self, device: int | str) -> None:
        self._device = device
        # By file, so that the profiles of a combined plan share its weights.
        self._engines: dict[Path, tuple[PublishedEngines, Loaded]] = {}
        self._graphs: dict[Path, tuple[str, Loaded]] = {}
        self._unloadable: set[Engine] = set()

    def has_given_up_on(self, engine: Engine) -> bool:
        return engine in self._unloadable

    def run_engine(self, published: PublishedEngines, engine: Engine, arrays: "Arrays") -> "Arrays":
        if engine.path not in self._engines:
            self._drop_unpublished()  # First, to make room on the GPU.
            try:
                with _reported_as(CannotLoad, engine.path):
                    self._engines[engine.path] = (published, _load(engine, self._device))
            except CannotLoad:
                self._unloadable.add(engine)
                raise
        with _reported_as(TrtdError, engine.path):
            _, loaded = self._engines[engine.path]
            loaded.select(engine.profile_index)
            return loaded.run(_in_floats_of(engine.manifest["inputs"], arrays), _CASE)

    def run_graph(self, path: Path, arrays: "Arrays", version: str = "") -> "Arrays":
        """`version` tells apart the contents of a file that can change."""
        from trtd.runtime import onnx_runtime

        with _reported_as(TrtdError, path):
            if path not in self._graphs or self._graphs[path][0] != version:
                self._graphs[path] = (version, onnx_runtime.load_graph(path))
            _, loaded = self._graphs[path]
            return loaded.run(_in_floats_of(loaded.inputs(), arrays), _CASE)

    def keep_graphs_in(self, folders: Container[Path]) -> None:
        self._graphs = {path: held for path, held in self._graphs.items() if path.parent in folders}

    def _drop_unpublished(self) -> None:
        self._engines = {
            path: (published, loaded)
            for path, (published, loaded) in self._engines.items()
            if any(candidate.engine.path == path for candidate in published.candidates())
        }


def as_arrays(inputs: Mapping[str, object]) -> "Arrays":
    """NumPy's arithmetic gives scalars where a model's input of rank 0 needs an array."""
    import numpy as np

    if not isinstance(inputs, Mapping):
        raise TrtdError('Pass the inputs by name, like {"pixels": array}.')
    arrays = {}
    for name, given in inputs.items():
        if not isinstance(given, np.ndarray | np.generic):
            raise TrtdError(f'The input "{name}" is a {type(given).__name__}. Pass a NumPy array.')
        arrays[name] = np.asarray(given)
    return arrays


def as_halves(arrays: "Arrays") -> "Arrays":
    """The outputs of a model's own graph, as its engines give them under `io_precision`."""
    return {
        name: array.astype("float16") if getattr(array, "dtype", None) == "float32" else array
        for name, array in arrays.items()
    }


def _in_floats_of(inputs: Iterable[Mapping[str, Any]], arrays: "Arrays") -> "Arrays":
    """With `io_precision`, an engine takes fp16 and its model fp32, and a call may meet either."""
    wanted = {each["name"]: each["dtype"] for each in inputs if each["dtype"] in _FLOATS}
    return {
        name: array.astype(wanted[name], copy=False)
        if name in wanted and array.dtype in _FLOATS
        else array
        for name, array in arrays.items()
    }


def measure(arrays: "Arrays", published: PublishedEngines) -> tuple[Shapes, Values]:
    """Every shape, and the values of whatever could be a shape tensor or is fixed in an engine."""
    candidates = published.candidates()
    deciding = {name for each in candidates for name in (*each.fixed.read, *each.values)}
    values = {
        name: array.ravel().tolist()
        for name, array in arrays.items()
        if (name in deciding and array.dtype.kind in "biuf")
        or (array.dtype.kind in "ib" and array.ndim <= 1 and array.size <= _MOST_AXES)
    }
    return {name: array.shape for name, array in arrays.items()}, values


def inputs_for(model: str, engine: Engine, arrays: "Arrays") -> "Arrays":
    """Without those that the engine has as constants, and with its sizes as integers."""
    names = [binding["name"] for binding in engine.manifest["inputs"]]
    if arrays.keys() - fixed_inputs_of(engine).constants.keys() != set(names):
        raise TrtdError(f'"{model}" takes {quoted(names)}, but was given {quoted(arrays)}.')
    taken = {name: arrays[name] for name in names}
    for name in engine.manifest["recipe"]["settings"].get("integer_inputs", ()):
        if (taken[name] % 1).any():
            raise TrtdError(f'"{name}" holds sizes, and is {taken[name]}. Give whole numbers.')
        taken[name] = taken[name].astype("int64")
    return taken


def _load(engine: Engine, device: int | str) -> "Loaded":
    from trtd.runtime import libraries

    recipe = engine.manifest["recipe"]
    request: RunRequest = {
        "recipe": recipe,
        "library": libraries.version_of(recipe["backend"]),
        "engine": str(engine.path),
        "plugins": [],  # An entry names no paths, so these are the caller's to load.
        "run": "samples",
        "runtime_cache": str(cache) if (cache := engine.runtime_cache) else None,
    }
    if engine.manifest["kind"] == "plan":
        from trtd.runtime.bindings import trt
        from trtd.runtime.device import Device
        from trtd.runtime.loaded_plan import LoadedPlan
        from trtd.runtime.messages import LOGGER

        LOGGER.prints_down_to = trt.ILogger.Severity.WARNING  # Standard error is the caller's.
        loaded: Loaded = LoadedPlan(request, Device(device))
    else:
        loaded = libraries.backend(recipe["backend"]).load(request)
    loaded.prepare()
    return loaded


@contextlib.contextmanager
def _reported_as(kind: type[TrtdError], path: Path) -> Iterator[None]:
    from trtd.runtime.checks import CannotRunEngine
    from trtd.runtime.failures import Refused, Unavailable

    try:
        yield
    except (CannotRunEngine, Refused, Unavailable, OSError) as error:
        raise kind(f"{path}: {str(error).rstrip('.')}.") from None
